// Writes the arithmetic of a program's steps: its formulas, and conversions between dtypes.
//
// A value has the compute type of its dtype, and a bool is a mask.
#pragma once

#include "cpu/jit/builder.h"
#include "cpu/kernels.h"

namespace elemwise::cpu::jit {

// Applies the formula of `op` to arguments of the compute type `type`. Where one of the `active`
// lanes needs a rare path, the code calls the precompiled kernel. An empty mask stands for all.
Value apply(Builder& builder, const KernelSet& kernels, Op op, DType type, const Value* args,
            const Value& active);

// These two divide float32 by a value that stays the same for many blocks. The first is run once.
Value inverse_for_division(Builder& builder, const Value& divisor);
Value divide_by_inverse(Builder& builder, const Value& x, const Value& divisor,
                        const Value& inverse, bool to_the_last_bit);

// Quantizes float32 to bytes. The zero point is an int32 that float32 holds with room to spare.
Value quantize_by(Builder& builder, const Value& x, const Value& inverse_scale,
                  const Value& zero_point, QuantRange range);

// Converts between compute types, as `cast` does.
Value convert(Builder& builder, const Value& x, DType from, DType to);

// Each of these does two steps in fewer instructions than they take one by one. It gives an empty
// value for other ops and dtypes than it knows.
//
// This applies `op` to a float32, and casts the result to a narrow integer.
Value apply_and_cast(Builder& builder, Op op, const Value& x, DType to);
// This casts a float32 to int32, and that to a narrow integer.
Value cast_through_int32(Builder& builder, const Value& x, DType to);
// This casts bytes to float32, and decodes them.
Value decode_bytes(Builder& builder, Op op, const Value& bytes);

// These two go between a value and its elements in memory.
Value from_stored(Builder& builder, const Value& stored, DType dtype);
Value to_stored(Builder& builder, const Value& x, DType dtype);

// Rounds a float32 to what a half holds.
Value round_to(Builder& builder, const Value& x, DType half);

// Gives bfloat16 elements from the high and the low halves of floats that are no signalling NaN.
Value bfloat16_of_halves(Builder& builder, const Value& high, const Value& low);

}  // namespace elemwise::cpu::jit
