// Picks the stages of a chain for the views at hand.
#include "cpu/linked_chain.h"

namespace elemwise::cpu {

class Linker {
 public:
  Linker(LinkedChain& linked, const View* views)
      : linked_(linked), chain_(linked.chain_), set_(*chain_.stages), views_(views) {}

  void link() {
    const int count = chain_.links.size();
    std::fill_n(values_, chain_.input_count, Value{});
    for (int i = 0; i < count; ++i) choose_held(i);
    for (int i = 0; i < count; ++i) {
      if (chain_.links[i].result >= 0) protect_inputs(i);
    }
    for (int input = 0; input < chain_.input_count; ++input) {
      if (!values_[input].is_spilled) continue;
      load(in_view(input));
      spill(accumulated_ = input);
    }
    for (int i = 0; i < count; ++i) {
      compute(i);
      keep(i, /*is_last=*/i + 1 == count);
    }
  }

 private:
  using Link = Chain::Link;
  static constexpr int kNone = -2;

  struct Value {
    bool is_spilled;  // it is read from a float32 copy
    int8_t last_use;  // a link plus one, or 0
    int8_t copy;      // a slot, or the complement of a view
    int8_t held;      // of a link: the argument that is in the accumulator
  };

  // Where a stage finds an operand.
  struct Place {
    int view = -1;
    const void* data = nullptr;  // if it is in no view
    DType dtype = DType::kFloat32;
    bool is_single = false;

    int form() const {
      return dtype == DType::kFloat16    ? kFloat16s
             : dtype == DType::kBFloat16 ? kBFloat16s
             : is_single                 ? kSingle
                                         : kFloat32s;
    }
  };

  static bool is_input(int value) { return value >= 0 && value < Chain::kFirstLink; }
  bool converts(int value) const {
    return is_input(value) && views_[value].dtype != DType::kFloat32;
  }
  // Whether the stage of `op` can take it as it lies.
  bool is_readable(Op op, int value) const {
    if (!converts(value)) return value < Chain::kFirstLink;
    return reads_halves(op) && is_half(views_[value].dtype) && !views_[value].repeated;
  }

  // One argument of a link is held in the accumulator, and the others are read from memory.
  void choose_held(int index) {
    const Link& link = chain_.links[index];
    const int previous = index == 0 ? kNone : Chain::kFirstLink + index - 1;
    const auto merit = [&](int arg) {
      const int value = link.args[arg];
      if (value == previous) return 4;
      if (value == Chain::kConstant) return 0;
      if (!converts(value) || values_[value].is_spilled) return 1;
      return is_readable(link.op, value) ? 2 : 3;
    };
    int held = 0;
    if (link.gate != kNoGate) {
      const int compared = link.args[1];
      values_[compared].is_spilled |= is_input(compared) && views_[compared].repeated;
    } else if (link.product == kNoMove) {
      for (int arg = 1; arg < link.arity(); ++arg) held = merit(arg) > merit(held) ? arg : held;
    }
    values_[Chain::kFirstLink + index] = {false, 0, 0, int8_t(held)};
    for (int arg = 0; arg < link.arity(); ++arg) {
      const int value = link.args[arg];
      if (value == Chain::kConstant) continue;
      values_[value].last_use = index + 1;
      values_[value].is_spilled |=
          arg == held ? !is_input(value) && value != previous : !is_readable(link.op, value);
    }
  }

  // An input that is needed after a result has replaced it is set aside first.
  void protect_inputs(int index) {
    const int view = chain_.input_count + chain_.links[index].result;
    const View& result = views_[view];
    linked_.is_repeatable_ &= result.dtype != DType::kFloat64;
    for (int input = 0; input < chain_.input_count; ++input) {
      if (views_[input].data != result.data) continue;
      linked_.is_repeatable_ = false;
      linked_.streamed_ &= ~(uint64_t{1} << view);  // the input's stream serves both
      values_[input].is_spilled |= values_[input].last_use > index + 1;
    }
  }

  Place in_view(int view) const {
    return {view, nullptr, views_[view].dtype, views_[view].repeated};
  }
  Place copy_of(int value) const {
    const int copy = values_[value].copy;
    return copy < 0 ? Place{~copy} : Place{-1, linked_.scratch_.slots[copy]};
  }
  static Place constant(const Link& link, int arg) {
    return {-1, link.constants + arg, DType::kFloat32, true};
  }
  Place place_of(const Link& link, int arg) const {
    const int value = link.args[arg];
    if (value == Chain::kConstant) return constant(link, arg);
    return values_[value].is_spilled ? copy_of(value) : in_view(value);
  }

  void compute(int index) {
    const Link& link = chain_.links[index];
    const int held = values_[Chain::kFirstLink + index].held;
    if (link.args[held] != accumulated_) {
      const Place first = place_of(link, held);
      if (link.op == Op::mul &&
          (first.dtype == DType::kFloat32 || is_readable(link.op, link.args[held])))
        return multiply(kLoad, first, place_of(link, 1 - held));
      if (first.dtype == DType::kUInt8 && !first.is_single && set_.from_bytes[int(link.op)])
        return add(set_.from_bytes[int(link.op)], {first});
      load(first);
    }
    if (link.product != kNoMove) {
      multiply(link.product, place_of(link, 1), place_of(link, 2));
    } else if (link.gate != kNoGate) {
      add(set_.gate[int(link.op)][link.gate], {place_of(link, 1), constant(link, 0)});
    } else if (link.op != Op::cast && !link.ends_in_bytes()) {
      apply(link, held);
    }
  }

  void apply(const Link& link, int held) {
    const StageFunction* const forms = set_.apply[int(link.op)][held];
    if (link.arity() == 1) return add(forms[0], {});
    const Place first = place_of(link, held == 0);
    if (link.arity() == 2) return add_move(move_of(link.op, held), forms[first.form()], first);
    const Place second = place_of(link, held == 2 ? 1 : 2);
    add(forms[first.is_single | second.is_single << 1], {first, second});
  }

  void multiply(Move use, const Place& a, const Place& b) {
    if (a.form() > b.form()) return multiply(use, b, a);
    add(set_.product[use][a.form()][b.form()], {a, b});
  }

  // Stores a link's value where it is wanted.
  void keep(int index, bool is_last) {
    const Link& link = chain_.links[index];
    Value& value = values_[accumulated_ = Chain::kFirstLink + index];
    if (is_rounded(link.dtype) && value.last_use != 0) add(set_.round[int(link.dtype)], {});
    if (link.result >= 0) {
      const Place result = in_view(chain_.input_count + link.result);
      if (link.ends_in_bytes()) return add(set_.to_bytes[int(link.op)][is_last], {result});
      add_move(is_last ? kNoMove : kStore, set_.store[int(result.dtype)][is_last], result);
      value.copy = ~result.view;
      if (result.dtype == DType::kFloat32) return;
    }
    if (value.is_spilled) spill(accumulated_);
  }

  void load(const Place& from) {
    add_move(kLoad, set_.load[int(from.dtype)][from.is_single], from);
  }

  void spill(int value) {
    values_[value].copy = slot_count_++;
    add_move(kStore, set_.store[int(DType::kFloat32)][false], copy_of(value));
  }

  static Move move_of(Op op, int held) {
    if (op == Op::sub) return held == 0 ? kSubtract : kSubtractFrom;
    return op == Op::add ? kAdd : op == Op::mul ? kMultiply : kNoMove;
  }

  // Joins the last stage if that is a lone move, and otherwise adds the stage `alone`.
  void add_move(Move move, StageFunction alone, const Place& place) {
    if (place.dtype != DType::kFloat32) move = kNoMove;
    if (lone_move_ == nullptr || move == kNoMove || !lone_move_[move][place.is_single]) {
      add(alone, {place});
      if (move != kNoMove) lone_move_ = set_.moves[move][place.is_single];
      return;
    }
    linked_.stages_.end()[-1].function = lone_move_[move][place.is_single];
    lone_move_ = nullptr;
    set_operand(1, place);
  }

  void add(StageFunction function, std::initializer_list<Place> places) {
    linked_.stages_.emplace_back(function);
    lone_move_ = nullptr;
    for (const Place& place : places) set_operand(&place - places.begin(), place);
  }

  // Of the last stage.
  void set_operand(int8_t operand, const Place& place) {
    const int16_t stage = linked_.stages_.size() - 1;
    if (place.view >= 0)
      return void(linked_.bindings_.emplace_back(stage, operand, int8_t(place.view)));
    const int64_t second = place.is_single ? 0 : set_.half * sizeof(float);
    linked_.stages_[stage].operands[operand] = {static_cast<char*>(const_cast<void*>(place.data)),
                                                0, 0, second};
  }

  LinkedChain& linked_;
  const Chain& chain_;
  const StageSet& set_;
  const View* views_;
  Value values_[Chain::kFirstLink + Chain::kMaxLinks];
  const StageFunction (*lone_move_)[2] = nullptr;  // the pairs that the last stage could become
  int accumulated_ = kNone, slot_count_ = 0;
  static_assert(Chain::kFirstLink + Chain::kMaxLinks <= Scratch::kSlots);
};

LinkedChain::LinkedChain(const Chain& chain, const View* views, Scratch& scratch)
    : chain_(chain), scratch_(scratch) {
  for (int i = 0; i < chain.input_count + chain.result_count; ++i) {
    const bool is_wanted =
        i < chain.input_count ? chain.prefetches_inputs : chain.prefetches_results;
    streamed_ |= uint64_t{is_wanted && !views[i].repeated && !scratch.holds(views[i].data)} << i;
  }
  Linker(*this, views).link();
}

}  // namespace elemwise::cpu
