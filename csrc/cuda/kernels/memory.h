// Moves runs between memory and registers. Positions that do not exist are read as zero.
#pragma once

#include "cuda/kernels/thread.h"

namespace elemwise::cuda {

// What one instruction moves.
template <int kBytes>
struct alignas(kBytes) Packet {
  static constexpr int kWords = (kBytes + 3) / 4;

  Conditional<kBytes == 2, uint16_t, uint32_t> words[kWords];
};

template <int kPacket, class T, int kCount>
ELEMWISE_INLINE void read_packets(const Raw<T>* from, Packed<T, kCount>& run) {
  using Unit = Packet<kPacket * sizeof(T)>;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount / kPacket; ++i) {
    const Unit unit = reinterpret_cast<const Unit*>(from)[i];
    ELEMWISE_UNROLLED
    for (int j = 0; j < Unit::kWords; ++j) run.words[i * Unit::kWords + j] = unit.words[j];
  }
}

template <int kPacket, class T, int kCount>
ELEMWISE_INLINE void write_packets(Raw<T>* to, const Packed<T, kCount>& run) {
  using Unit = Packet<kPacket * sizeof(T)>;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount / kPacket; ++i) {
    Unit* const at = reinterpret_cast<Unit*>(to) + i;
    const uint32_t* const words = run.words + i * Unit::kWords;
    // Left to itself, NVRTC splits some of these into words.
    if constexpr (Unit::kWords == 4) {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    } else if constexpr (Unit::kWords == 2) {
      asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(at), "r"(words[0]), "r"(words[1])
                   : "memory");
    } else {
      at->words[0] = words[0];
    }
  }
}

// An operand's elements at one site.
template <int kOperand, class T, class Thread>
struct Elements {
  using Index = typename Thread::Index;
  static constexpr Form kForm = Thread::template kForm<kOperand>;
  static constexpr int kUnit = kForm.unit, kPacket = kForm.packet, kCount = Thread::kRun / kUnit;
  static constexpr bool kIsReversed = kForm.is_reversed();

  const Thread& thread;
  typename Thread::Site site;

  ELEMWISE_INLINE bool has(int i) const { return site.has(i * kUnit); }
  ELEMWISE_INLINE bool is_whole() const { return has(kCount - 1); }

  ELEMWISE_INLINE Index offset(int i) const {
    if constexpr (kForm.role == Role::kColumnSums) {
      return thread.band * thread.given.length + site.position + i;
    } else if constexpr (kPacket != 0) {
      return thread.template offset<kOperand>(site.row, site.position) + (kIsReversed ? -i : i);
    } else {
      return thread.template offset<kOperand>(site.row, site.position + i * kUnit);
    }
  }

  ELEMWISE_INLINE Raw<T>* address(int i) const {
    return reinterpret_cast<Raw<T>*>(thread.given.data[kOperand]) + offset(i);
  }

  // These two move a whole run in packets.
  ELEMWISE_INLINE Packed<T, kCount> read() const {
    Packed<T, kCount> run;
    read_packets<kPacket>(address(kIsReversed ? kCount - 1 : 0), run);
    return kIsReversed ? reversed(run) : run;
  }
  ELEMWISE_INLINE void write(const Packed<T, kCount>& run) const {
    write_packets<kPacket>(address(kIsReversed ? kCount - 1 : 0),
                           kIsReversed ? reversed(run) : run);
  }
};

template <int kOperand, class T, class Thread>
ELEMWISE_INLINE auto load(const Thread& thread, typename Thread::Site site) {
  using Own = Elements<kOperand, T, Thread>;
  constexpr int kCount = Own::kCount;
  constexpr Role kRole = Own::kForm.role;
  const Own own{thread, site};
  if constexpr (kRole == Role::kIota || kRole == Role::kIotaFromZero) {
    const typename Thread::Index first =
        kRole == Role::kIota ? reinterpret_cast<int64_t>(thread.given.data[kOperand]) : 0;
    Values<T, kCount> run;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) run.at[i] = T(first + own.offset(i));
    return run;
  } else if constexpr (Own::kPacket > 1) {
    Packed<T, kCount> run{};
    if (own.is_whole()) {
      run = own.read();
    } else if constexpr (Thread::kTiling.is_ragged) {
      ELEMWISE_UNROLLED
      for (int i = 0; i < kCount - 1; ++i) run.set(i, own.has(i) ? *own.address(i) : 0);
    }
    return run;
  } else {
    Loaded<T, kCount> run{};
    if (own.is_whole()) {
      ELEMWISE_UNROLLED
      for (int i = 0; i < kCount; ++i) run.at[i] = *own.address(i);
    } else if constexpr (Thread::kTiling.is_ragged) {
      keep_branch();
      ELEMWISE_UNROLLED
      for (int i = 0; i < kCount - 1; ++i) run.at[i] = own.has(i) ? *own.address(i) : 0;
    }
    return run;
  }
}

template <class T, int kRows>
inline constexpr int kPacketOfColumn =
    kRows * sizeof(T) < kPacketBytes ? kRows : kPacketBytes / sizeof(T);

// Loads a transposed operand's elements in all of a thread's rows, a column at a time.
template <int kOperand, class T, class Thread>
ELEMWISE_INLINE auto load_columns(const Thread& thread) {
  constexpr int kRows = Thread::kTiling.rows, kPacket = kPacketOfColumn<T, kRows>;
  const Elements<kOperand, T, Thread> own{thread, thread.site(0, 0)};
  Values<Packed<T, kRows>, Thread::kRun> columns{};
  ELEMWISE_UNROLLED
  for (int i = 0; i < Thread::kRun; ++i) {
    if (own.has(i)) read_packets<kPacket>(own.address(i), columns.at[i]);
  }
  return columns;
}

// Stores a run of each of a thread's rows in a transposed operand of type `T`.
template <int kOperand, class T, class Thread, class Run, int kRows>
ELEMWISE_INLINE void store_columns(const Thread& thread, const Run (&rows)[kRows]) {
  const Elements<kOperand, T, Thread> own{thread, thread.site(0, 0)};
  ELEMWISE_UNROLLED
  for (int i = 0; i < Thread::kRun; ++i) {
    Values<typename Run::Element, kRows> column;
    ELEMWISE_UNROLLED
    for (int r = 0; r < kRows; ++r) column.at[r] = rows[r][i];
    if (own.has(i))
      write_packets<kPacketOfColumn<T, kRows>>(own.address(i),
                                               packed<T, kRows>(converted_run<T>(column)));
  }
}

template <class T, int kRows, int kCount>
ELEMWISE_INLINE Values<T, kCount> row_of(const Values<Packed<T, kRows>, kCount>& columns, int row) {
  Values<T, kCount> run;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount; ++i) run.at[i] = columns.at[i][row];
  return run;
}

// Gives the first or the second element of each pair.
template <class T, int kWhich, class Pairs>
ELEMWISE_INLINE Loaded<T, Pairs::kCount> of_pairs(const Pairs& pairs) {
  Loaded<T, Pairs::kCount> run;
  ELEMWISE_UNROLLED
  for (int i = 0; i < Pairs::kCount; ++i) run.at[i] = pairs[i] >> kWhich * 8 * sizeof(T);
  return run;
}

template <class Pair, int kCount, class First, class Second>
ELEMWISE_INLINE Values<Pair, kCount> paired(const First& first, const Second& second) {
  using Bits = Raw<typename First::Element>;
  Values<Pair, kCount> pairs;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount; ++i) {
    pairs.at[i] = bit_cast<Bits>(element<kCount>(first, i)) |
                  Raw<Pair>{bit_cast<Bits>(element<kCount>(second, i))} << 8 * sizeof(Bits);
  }
  return pairs;
}

// Gives a site that has no positions if `wanted` is false at all of them.
template <class Site, class Run>
ELEMWISE_INLINE Site only_if_any(Site site, const Run& wanted) {
  bool is_wanted = false;
  ELEMWISE_UNROLLED
  for (int i = 0; i < Run::kCount; ++i) is_wanted |= wanted[i];
  if (!is_wanted) site.count = 0;
  return site;
}

// An element that several positions share is written from the first of them.
template <int kOperand, class Thread, class Run>
ELEMWISE_INLINE void store(const Thread& thread, typename Thread::Site site, const Run& run) {
  using T = typename Run::Element;
  using Own = Elements<kOperand, T, Thread>;
  constexpr int kCount = Own::kCount;
  const Own own{thread, site};
  if constexpr (Own::kPacket != 0) {
    if (!thread.template is_first_at<kOperand>(site.position)) return;
  }
  if constexpr (Own::kPacket > 1) {
    if (own.is_whole()) return own.write(packed<T, kCount>(run));
    if constexpr (!Thread::kTiling.is_ragged) return;
  }
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount; ++i) {
    if (own.has(i) && (Own::kPacket != 0 ||
                       thread.template is_first_at<kOperand>(site.position + i * Own::kUnit)))
      *own.address(i) = bit_cast<Raw<T>>(element<kCount>(run, i));
  }
}

template <int kOperand, class Thread, class T>
ELEMWISE_INLINE void store_of_part(const Thread& thread, typename Thread::Site site,
                                   Values<T, 1> value) {
  if (thread.lane != 0 || thread.slot != 0 || site.count == 0) return;
  reinterpret_cast<T*>(
      thread.given.data[kOperand])[thread.template row_offset<kOperand>(site.row) +
                                   thread.part * thread.given.strides[kOperand][0]] = value[0];
}

}  // namespace elemwise::cuda
