// The bodies of single ops.
#pragma once

#include "cuda/kernels/op_switch.h"

namespace elemwise::cuda {

template <Group kGroup, int kArity>
struct OpsOf {
  static constexpr bool has(Op op) {
    return op != Op::cast && group_of(op) == kGroup &&
           (info(op).arity == kArity || (op == Op::logical_not && kArity == 2));
  }
};

// An op whose inputs all have elements of `kSize` bytes, apart from the condition of `where`.
template <class T, int kSize, Group kGroup, int kArity>
struct UniformBody {
  static constexpr int kOperands = kArity + 1, kTableBytes = 0, kStagedSize = kSize;
  static constexpr int kElements = chunk_length(kSize, kSize);
  static constexpr int kUnroll = kSize == 8 || kGroup == Group::kLibrary ? 1 : 2;
  static constexpr int kFirstSize = kGroup == Group::kSelect ? 1 : kSize;

  Op op;

  struct Fetch {
    Fetched<kFirstSize, kElements> first;
    Fetched<kSize, kElements> rest[kArity > 1 ? kArity - 1 : 1];
  };

  template <class Index>
  ELEMWISE_INLINE Fetch fetch(const Site<Index>& site, const GridOperand<Index>* operands) const {
    Fetch fetched{Fetched<kFirstSize, kElements>::at(site, operands[1]), {}};
    ELEMWISE_UNROLLED
    for (int i = 1; i < kArity; ++i)
      fetched.rest[i - 1] = Fetched<kSize, kElements>::at(site, operands[i + 1]);
    return fetched;
  }

  template <class Index>
  ELEMWISE_INLINE void finish(const Site<Index>& site, const GridOperand<Index>* operands,
                              const Fetch& fetched, const char*) const {
    Values<T, kElements> in[kArity];
    in[0] = fetched.first.template values<T>(operands[1]);
    ELEMWISE_UNROLLED
    for (int i = 1; i < kArity; ++i)
      in[i] = fetched.rest[i - 1].template values<T>(operands[i + 1]);
    if constexpr (kGroup == Group::kPredicate) {
      store_values<1>(site, operands[0], apply_op<OpsOf<kGroup, kArity>, bool>(op, in));
    } else {
      store_values<kSize>(site, operands[0], apply_op<OpsOf<kGroup, kArity>, T>(op, in));
    }
  }
};

template <bool kPredicates, bool kLibrary>
struct MixedOps {
  static constexpr bool has(Op op) {
    return gives_bool(op) == kPredicates && (group_of(op) == Group::kLibrary) == kLibrary;
  }
};

// Any op on any mix of dtypes. Inputs past the op's arity are constants.
template <class T, bool kLibrary>
struct MixedBody {
  static constexpr int kOperands = 4, kTableBytes = 0, kStagedSize = kAnySize;
  static constexpr int kElements = 4, kUnroll = 1;

  Op op;
  bool is_predicate;
  DType type;  // of the step: a comparison of halves rounds to it first

  struct Fetch {
    Fetched<kAnySize, kElements> in[3];
  };

  template <class Index>
  ELEMWISE_INLINE Fetch fetch(const Site<Index>& site, const GridOperand<Index>* operands) const {
    Fetch fetched;
    ELEMWISE_UNROLLED
    for (int i = 0; i < 3; ++i)
      fetched.in[i] = Fetched<kAnySize, kElements>::at(site, operands[i + 1]);
    return fetched;
  }

  template <class Index>
  ELEMWISE_INLINE void finish(const Site<Index>& site, const GridOperand<Index>* operands,
                              const Fetch& fetched, const char*) const {
    Values<T, kElements> in[3];
    ELEMWISE_UNROLLED
    for (int i = 0; i < 3; ++i) {
      in[i] = fetched.in[i].template values<T>(operands[i + 1]);
      if constexpr (kIsSame<T, float>) {
        if (is_half(type)) in[i] = decode<float, kElements>(encode<2>(in[i], type), type);
      }
    }
    if (!kLibrary && is_predicate) {
      store_values<1>(site, operands[0], apply_op<MixedOps<true, kLibrary>, bool>(op, in));
    } else {
      store_values<kAnySize>(site, operands[0], apply_op<MixedOps<false, kLibrary>, T>(op, in));
    }
  }
};

template <int kFrom, int kTo>
struct CastBody {
  static constexpr int kOperands = 2, kTableBytes = 0, kStagedSize = kFrom;
  static constexpr int kElements = chunk_length(kFrom, kTo), kUnroll = 2;

  using Fetch = Fetched<kFrom, kElements>;

  template <class Index>
  ELEMWISE_INLINE Fetch fetch(const Site<Index>& site, const GridOperand<Index>* operands) const {
    return Fetch::at(site, operands[1]);
  }

  template <class Index>
  ELEMWISE_INLINE void finish(const Site<Index>& site, const GridOperand<Index>* operands,
                              const Fetch& fetched, const char*) const {
    const DType to = operands[0].dtype;
    Chunk<kTo, kElements> result{};
#define X(name, T, ...)                                                  \
  if constexpr (sizeof(T) == kTo || (kIsSame<T, float> && kTo == 2)) {   \
    if (compute_type(to) == DType::name)                                 \
      result = encode<kTo>(fetched.template values<T>(operands[1]), to); \
  }
    ELEMWISE_NATIVE_DTYPES(X)
#undef X
    store_chunk(site, operands[0], result);
  }
};

}  // namespace elemwise::cuda
