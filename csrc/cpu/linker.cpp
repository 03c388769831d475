// Picks the stages of a chain for the views at hand.
#include "cpu/linked_chain.h"

namespace elemwise::cpu {

class Linker {
 public:
  Linker(LinkedChain& linked, const View* views)
      : linked_(linked), chain_(linked.chain_), set_(*chain_.stages), views_(views) {}

  void link() {
    const int count = chain_.links.size();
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
    } else if (link.product == kProductAlone) {
      for (int arg = 1; arg < link.arity(); ++arg) held = merit(arg) > merit(held) ? arg : held;
    }
    values_[Chain::kFirstLink + index].held = held;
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
    const View& result = views_[chain_.input_count + chain_.links[index].result];
    linked_.is_repeatable_ &= result.dtype != DType::kFloat64;
    for (int input = 0; input < chain_.input_count; ++input) {
      if (views_[input].data != result.data) continue;
      linked_.is_repeatable_ = false;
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
        return multiply(kProductAlone, first, place_of(link, 1 - held));
      load(first);
    }
    if (link.product != kProductAlone) {
      multiply(link.product, place_of(link, 1), place_of(link, 2));
    } else if (link.gate != kNoGate) {
      add(set_.gate[int(link.op)][link.gate], {place_of(link, 1), constant(link, 0)});
    } else if (link.op != Op::cast) {
      apply(link, held);
    }
  }

  void apply(const Link& link, int held) {
    const StageFunction* const forms = set_.apply[int(link.op)][held];
    if (link.arity() == 1) return add(forms[0], {});
    const Place first = place_of(link, held == 0);
    if (link.arity() == 2) return add(forms[first.form()], {first});
    const Place second = place_of(link, held == 2 ? 1 : 2);
    add(forms[first.is_single | second.is_single << 1], {first, second});
  }

  void multiply(ProductUse use, const Place& a, const Place& b) {
    if (a.form() > b.form()) return multiply(use, b, a);
    add(set_.product[use][a.form()][b.form()], {a, b});
  }

  // Stores a link's value where it is wanted.
  void keep(int index, bool is_last) {
    const Link& link = chain_.links[index];
    Value& value = values_[accumulated_ = Chain::kFirstLink + index];
    if (is_half(link.dtype) && value.last_use != 0) add(set_.round[int(link.dtype)], {});
    if (link.result >= 0) {
      const Place result = in_view(chain_.input_count + link.result);
      add(set_.store[int(result.dtype)][is_last], {result});
      value.copy = ~result.view;
      if (result.dtype == DType::kFloat32) return;
    }
    if (value.is_spilled) spill(accumulated_);
  }

  void load(const Place& from) { add(set_.load[int(from.dtype)][from.is_single], {from}); }

  void spill(int value) {
    values_[value].copy = slot_count_++;
    add(set_.spill, {copy_of(value)});
  }

  void add(StageFunction function, std::initializer_list<Place> places) {
    const int16_t index = linked_.stages_.size();
    Stage& stage = linked_.stages_.emplace_back(function);
    int8_t operand = 0;
    for (const Place& place : places) {
      if (place.view >= 0) {
        linked_.bindings_.emplace_back(index, operand, int8_t(place.view));
      } else {
        const int64_t second = place.is_single ? 0 : set_.half * sizeof(float);
        stage.operands[operand] = {static_cast<char*>(const_cast<void*>(place.data)), 0, 0, second};
      }
      ++operand;
    }
  }

  LinkedChain& linked_;
  const Chain& chain_;
  const StageSet& set_;
  const View* views_;
  Value values_[Chain::kFirstLink + Chain::kMaxLinks] = {};
  int accumulated_ = kNone, slot_count_ = 0;
  static_assert(Chain::kFirstLink + Chain::kMaxLinks <= Scratch::kSlots);
};

LinkedChain::LinkedChain(const Chain& chain, const View* views, Scratch& scratch)
    : chain_(chain), scratch_(scratch) {
  Linker(*this, views).link();
}

}  // namespace elemwise::cpu
