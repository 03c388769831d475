// Moving a chunk of raw elements between memory and registers. Registers cannot be indexed at run
// time, so every subscript here is constant once loops are unrolled.
#pragma once

#include "cuda/kernels/grid.h"

namespace elemwise::cuda {

template <int kSize>
using Raw = typename Integers<kSize>::Unsigned;

// A chunk is 16 bytes of the narrowest operand, and no more than 32 of the widest.
constexpr int chunk_length(int size_a, int size_b) {
  const int narrow = size_a < size_b ? size_a : size_b, wide = size_a + size_b - narrow;
  const int length = 16 / narrow < 32 / wide ? 16 / narrow : 32 / wide;
  return length < 4 ? 4 : length;
}

// What one instruction moves.
template <int kWords>
struct alignas(4 * kWords) Packet {
  uint32_t words[kWords];
};

// `kCount`, a multiple of 4, elements of `kSize` bytes.
template <int kSize, int kCount>
struct Chunk {
  static constexpr int kWords = kSize * kCount / 4;
  static constexpr int kPacketWords = kWords < 4 ? kWords : 4;
  using Unit = Packet<kPacketWords>;

  uint32_t words[kWords];

  ELEMWISE_INLINE Raw<kSize> get(int i) const {
    if constexpr (kSize == 8) {
      return words[2 * i] | uint64_t{words[2 * i + 1]} << 32;
    } else {
      return Raw<kSize>(words[i * kSize / 4] >> (i * kSize % 4 * 8));
    }
  }

  // The element must still be zero.
  ELEMWISE_INLINE void set(int i, Raw<kSize> value) {
    words[i * kSize / 4] |= uint32_t(value) << (i * kSize % 4 * 8);
    if constexpr (kSize == 8) words[2 * i + 1] = uint32_t(value >> 32);
  }

  // Drops the first `kDropped` words; the last ones keep their old contents.
  template <int kDropped>
  ELEMWISE_INLINE void shift_down() {
    ELEMWISE_UNROLLED
    for (int i = kDropped; i < kWords; ++i) words[i - kDropped] = words[i];
  }

  // Drops the first element and appends `value`.
  ELEMWISE_INLINE void push(Raw<kSize> value) {
    Chunk<4, kWords + 2> longer = Chunk<4, kWords + 2>::from_words(*this);
    longer.words[kWords] = uint32_t(value);
    longer.words[kWords + 1] = uint32_t(uint64_t{value} >> 32);
    ELEMWISE_UNROLLED
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSize < 4) {
        words[i] = longer.words[i] >> 8 * kSize | longer.words[i + 1] << (32 - 8 * kSize);
      } else {
        words[i] = longer.words[i + kSize / 4];
      }
    }
  }

  // The words of a chunk of another length, cut short or padded with zeros.
  template <class Other>
  static ELEMWISE_INLINE Chunk from_words(const Other& other) {
    Chunk chunk{};
    ELEMWISE_UNROLLED
    for (int i = 0; i < lesser(kWords, Other::kWords); ++i) chunk.words[i] = other.words[i];
    return chunk;
  }

  static ELEMWISE_INLINE Chunk from_aligned(const char* at) {
    Chunk chunk;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kWords; i += kPacketWords) {
      const Unit unit = *reinterpret_cast<const Unit*>(at + 4 * i);
      ELEMWISE_UNROLLED
      for (int j = 0; j < kPacketWords; ++j) chunk.words[i + j] = unit.words[j];
    }
    return chunk;
  }

  ELEMWISE_INLINE void to_aligned(char* at) const {
    ELEMWISE_UNROLLED
    for (int i = 0; i < kWords; i += kPacketWords) {
      Unit unit;
      ELEMWISE_UNROLLED
      for (int j = 0; j < kPacketWords; ++j) unit.words[j] = words[i + j];
      *reinterpret_cast<Unit*>(at + 4 * i) = unit;
    }
  }

  // Reads the aligned packets that cover the chunk, which must all lie inside the operand.
  static ELEMWISE_INLINE Chunk from_misaligned(const char* at) {
    const int skipped = int(reinterpret_cast<uintptr_t>(at) % sizeof(Unit));
    const char* const aligned = at - skipped;
    const Chunk head = from_aligned(aligned);
    const Unit tail = *reinterpret_cast<const Unit*>(aligned + sizeof(Chunk));
    Chunk<4, kWords + kPacketWords> both;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kWords; ++i) both.words[i] = head.words[i];
    ELEMWISE_UNROLLED
    for (int i = 0; i < kPacketWords; ++i) both.words[kWords + i] = tail.words[i];
    if (skipped & 8) both.template shift_down<2>();
    if (skipped & 4) both.template shift_down<1>();
    Chunk chunk;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kWords; ++i) {
      chunk.words[i] =
          uint32_t((both.words[i] | uint64_t{both.words[i + 1]} << 32) >> (skipped % 4 * 8));
    }
    return chunk;
  }
};

template <int kSize>
ELEMWISE_INLINE Raw<kSize> load_raw(const char* at) {
  return *reinterpret_cast<const Raw<kSize>*>(at);
}

// Steps through a chunk's elements four at a time, from one row into the next.
template <class Index>
class Cursor {
 public:
  struct Offsets {
    Index of[4];  // meaningless for elements that do not exist
  };

  ELEMWISE_INLINE Cursor(const Site<Index>& site, const GridOperand<Index>& operand)
      : shape_(site.shape), operand_(operand), next_row_(site.row), next_col_(site.col) {}

  // Loops over rows rather than elements, so that there is one copy of row_offset to compile.
  ELEMWISE_INLINE Offsets next() {
    const Index stride = operand_.strides[0];
    Offsets offsets{};
    ELEMWISE_ROLLED
    for (int found = 0; found < 4;) {
      if (left_in_row_ == 0) {
        offset_ = shape_.row_offset(operand_, next_row_++) + next_col_ * stride;
        left_in_row_ = shape_.sizes[0].value - next_col_;
        next_col_ = 0;
      }
      ELEMWISE_UNROLLED
      for (int i = 0; i < 4; ++i)
        offsets.of[i] = i < found ? offsets.of[i] : offset_ + (i - found) * stride;
      const int taken = int(lesser<Index>(left_in_row_, 4 - found));
      offset_ += taken * stride;
      left_in_row_ -= taken;
      found += taken;
    }
    return offsets;
  }

 private:
  const Shape<Index>& shape_;
  const GridOperand<Index>& operand_;
  Index next_row_, next_col_, left_in_row_ = 0, offset_ = 0;
};

// Four elements, of which `count` exist. The others are zero.
template <int kSize, class Offsets>
ELEMWISE_INLINE Chunk<kSize, 4> gather(const char* data, const Offsets& offsets, int count) {
  Chunk<kSize, 4> group{};
  ELEMWISE_UNROLLED
  for (int i = 0; i < 4; ++i) group.set(i, i < count ? load_raw<kSize>(data + offsets.of[i]) : 0);
  return group;
}

template <class Index>
ELEMWISE_INLINE char* address(const Site<Index>& site, const GridOperand<Index>& operand,
                              int size) {
  return operand.data +
         (operand.flat ? site.first * size
                       : site.shape.row_offset(operand, site.row) + site.col * operand.strides[0]);
}

template <class Index>
ELEMWISE_INLINE const char* staged_address(const Site<Index>& site, int size) {
  return site.staged_tile + site.tile_row * site.shape.tile_pitch + site.tile_col * size;
}

// The values of a repeated operand in a chunk's first and last rows.
template <int kSize, class Index>
ELEMWISE_INLINE void load_repeated(const Site<Index>& site, const GridOperand<Index>& operand,
                                   Raw<kSize>& first, Raw<kSize>& last) {
  first = last = load_raw<kSize>(operand.data + site.shape.row_offset(operand, site.row));
  if (site.in_first_row(site.count) < site.count) {
    last = load_raw<kSize>(operand.data + site.shape.row_offset(operand, site.row + 1));
  }
}

// Elements that do not exist, and those of a constant, are zero.
template <int kSize, int kCount, class Index>
ELEMWISE_INLINE Chunk<kSize, kCount> load_chunk(const Site<Index>& site,
                                                const GridOperand<Index>& operand) {
  using Result = Chunk<kSize, kCount>;
  const bool whole = site.count == kCount;
  if (operand.access == Access::kVector && whole)
    return Result::from_aligned(address(site, operand, kSize));
  Result chunk{};
  if (operand.access == Access::kConstant || site.count == 0) return chunk;
  if (operand.access == Access::kRepeated) {
    Raw<kSize> first, last;
    load_repeated<kSize>(site, operand, first, last);
    const int split = site.in_first_row(kCount);
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) chunk.set(i, i < split ? first : last);
    return chunk;
  }
  if (operand.access == Access::kStaged) return Result::from_aligned(staged_address(site, kSize));
  const bool interior = site.first >= kCount && site.first + 2 * kCount <= site.shape.count;
  if (operand.access == Access::kShifted && interior)
    return Result::from_misaligned(operand.data + site.first * kSize);

  // Four elements at a time enter at the top, which keeps this loop rolled and the kernel small.
  Cursor<Index> cursor(site, operand);
  ELEMWISE_ROLLED
  for (int done = 0; done < kCount; done += 4) {
    const auto group = gather<kSize>(operand.data, cursor.next(), site.count - done);
    chunk.template shift_down<kSize>();
    ELEMWISE_UNROLLED
    for (int i = 0; i < kSize; ++i) chunk.words[Result::kWords - kSize + i] = group.words[i];
  }
  return chunk;
}

template <int kSize, int kCount, class Index>
ELEMWISE_INLINE void store_chunk(const Site<Index>& site, const GridOperand<Index>& operand,
                                 Chunk<kSize, kCount> chunk) {
  if (operand.access == Access::kVector && site.count == kCount)
    return chunk.to_aligned(address(site, operand, kSize));
  Cursor<Index> cursor(site, operand);
  ELEMWISE_ROLLED
  for (int done = 0; done < site.count; done += 4) {
    const auto offsets = cursor.next();
    ELEMWISE_UNROLLED
    for (int i = 0; i < 4; ++i) {
      if (done + i < site.count)
        *reinterpret_cast<Raw<kSize>*>(operand.data + offsets.of[i]) = chunk.get(i);
    }
    chunk.template shift_down<kSize>();
  }
}

}  // namespace elemwise::cuda
