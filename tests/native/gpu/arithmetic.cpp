#include "arithmetic.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>

namespace gpu {
namespace {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using Name = const std::string&;

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
T from_register(u64 bits) {
  if constexpr (std::is_same_v<T, float>) return bit_cast<float>(u32(bits));
  if constexpr (std::is_same_v<T, double>) return bit_cast<double>(bits);
  return T(bits);
}

// A GPU's float32 arithmetic has one NaN, and keeps no payload.
u64 to_register(float x) { return x != x ? 0x7fffffff : bit_cast<u32>(x); }
u64 to_register(double x) { return bit_cast<u64>(x); }
template <class Integer>
u64 to_register(Integer x) {
  return u64(x);
}

template <class T>
std::string suffix() {
  return (std::is_floating_point_v<T> ? ".f"
          : std::is_signed_v<T>       ? ".s"
                                      : ".u") +
         std::to_string(kBits<T>);
}

// By opcode and number of operands.
std::map<std::pair<std::string, size_t>, Compute> table;

template <class... Arguments, class Function, size_t... kPositions>
void define(Name opcode, Function function, std::index_sequence<kPositions...>) {
  table[{opcode, 1 + sizeof...(Arguments)}] = [=](Register* registers, const int* at, Mask mask) {
    Register& result = registers[at[0]];
    const Register* const sources[] = {&registers[at[1 + kPositions]]...};
    for_lanes(mask, [&](int lane) {
      result[lane] =
          to_register(function(from_register<Arguments>((*sources[kPositions])[lane])...));
    });
  };
}

// An instruction with one result, which is a function of its other operands.
template <class... Arguments, class Function>
void define(Name opcode, Function function) {
  define<Arguments...>(opcode, function, std::index_sequence_for<Arguments...>());
}

void define_alias(Name alias, Name opcode, size_t operands) {
  table[{alias, operands}] = table.at({opcode, operands});
}

template <class T>
void define_comparisons(Name type) {
  define<T, T>("setp.eq" + type, std::equal_to<>());
  define<T, T>("setp.ne" + type, [](T a, T b) { return a < b || a > b; });
  define<T, T>("setp.lt" + type, std::less<>());
  define<T, T>("setp.le" + type, std::less_equal<>());
  define<T, T>("setp.gt" + type, std::greater<>());
  define<T, T>("setp.ge" + type, std::greater_equal<>());
}

// `Wide` has twice the bits of `T`. Sums and products wrap.
template <class T, class Wide>
void define_integer() {
  Name type = suffix<T>();
  define_comparisons<T>(type);
  define<u64, u64>("add" + type, [](u64 a, u64 b) { return T(a + b); });
  define<u64, u64>("sub" + type, [](u64 a, u64 b) { return T(a - b); });
  define<u64>("neg" + type, [](u64 a) { return T(-a); });
  define<T>("abs" + type, [](T a) { return T(a > 0 ? u64(a) : -u64(a)); });
  define<u64, u64>("mul.lo" + type, [](u64 a, u64 b) { return T(a * b); });
  define<u64, u64, u64>("mad.lo" + type, [](u64 a, u64 b, u64 c) { return T(a * b + c); });
  define<T, T>("mul.hi" + type, [](Wide a, Wide b) { return T(a * b >> kBits<T>); });
  if constexpr (sizeof(T) < 8) {
    define<T, T>("mul.wide" + type, [](Wide a, Wide b) { return a * b; });
    define<T, T, u64>("mad.wide" + type, [](Wide a, Wide b, u64 c) { return Wide(a * b + c); });
  }
  // Dividing by zero gives a value that is not specified, and does not trap.
  define<T, T>("div" + type, [](Wide a, Wide b) { return T(b == 0 ? -1 : a / b); });
  define<T, T>("rem" + type, [](Wide a, Wide b) { return T(b == 0 ? -1 : a % b); });
  define<T, T>("min" + type, [](T a, T b) { return std::min(a, b); });
  define<T, T>("max" + type, [](T a, T b) { return std::max(a, b); });
  define<T, u32>("shr" + type, [](Wide a, u32 by) { return T(a >> std::min(by, kBits<T>)); });
  if constexpr (sizeof(T) >= 4) {
    define<T, u8, u8>("bfe" + type, [](Wide a, u32 start, u32 length) {
      const u32 unused = kBits<Wide> - std::min(length, kBits<T>);
      return length == 0 ? T() : T(a >> std::min(start, kBits<T>) << unused >> unused);
    });
  }
}

template <class T>
void define_bitwise() {
  Name width = std::to_string(kBits<T>), type = ".b" + width;
  for (const std::string kind : {".b", ".u", ".s", ".f"}) {
    define<T>("mov" + kind + width, [](T a) { return a; });
    define<T, T, u64>("selp" + kind + width, [](T a, T b, u64 p) { return p & 1 ? a : b; });
  }
  for (const std::string name : {"setp.eq", "setp.ne", "shr"})
    define_alias(name + type, name + suffix<T>(), 3);
  define<T, T>("and" + type, std::bit_and<T>());
  define<T, T>("or" + type, std::bit_or<T>());
  define<T, T>("xor" + type, std::bit_xor<T>());
  define<T>("not" + type, std::bit_not<T>());
  define<T, u32>("shl" + type, [](u64 a, u32 by) { return T(by < kBits<T> ? a << by : 0); });
  define<T>("clz" + type, [](u64 a) { return kBits<T> - (a == 0 ? 0 : 64 - __builtin_clzll(a)); });
  define<T, T, u8, u8>("bfi" + type, [](u64 field, u64 into, u32 start, u32 length) {
    if (start >= kBits<T>) return T(into);
    const u64 mask = (length < 64 ? (u64{1} << length) - 1 : ~u64{0}) << start;
    return T((into & ~mask) | (field << start & mask));
  });
}

// Moves between one register and two of half its size.
template <class Half>
void define_packing() {
  Name opcode = "mov.b" + std::to_string(2 * kBits<Half>);
  define<Half, Half>(opcode + " from 2", [](u64 a, u64 b) { return a | b << kBits<Half>; });
  table[{opcode + " to 2", 3}] = [](Register* registers, const int* at, Mask mask) {
    for_lanes(mask, [&](int lane) {
      const u64 whole = registers[at[2]][lane];
      registers[at[0]][lane] = Half(whole);
      registers[at[1]][lane] = Half(whole >> kBits<Half>);
    });
  };
}

void define_byte_moves() {
  define<u32, u32, u32>("prmt.b32", [](u64 low, u64 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i, selectors >>= 4) {
      const int8_t byte = (low | high << 32) >> 8 * (selectors & 7);
      result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return result;
  });
  define<u32, u32, u32>("shf.l.wrap.b32",
                        [](u64 a, u64 b, u32 by) { return (a | b << 32) << (by & 31) >> 32; });
  define<u32, u32, u32>("shf.r.wrap.b32",
                        [](u64 a, u64 b, u32 by) { return u32((a | b << 32) >> (by & 31)); });
}

// Sums of products of the parts of two registers, where the second has bytes.
template <class Part, class Byte>
void define_dot_product(Name name, int first_byte) {
  const auto type = [](auto part) { return std::is_signed_v<decltype(part)> ? ".s32" : ".u32"; };
  define<u32, u32, u32>(name + type(Part()) + type(Byte()), [=](u32 a, u32 b, u32 sum) {
    for (u32 i = 0; i < 4 / sizeof(Part); ++i)
      sum += Part(a >> i * kBits<Part>) * Byte(b >> 8 * (first_byte + i));
    return sum;
  });
}

template <class Half, class Byte>
void define_dot_products() {
  using Quarter = std::conditional_t<std::is_signed_v<Half>, int8_t, u8>;
  define_dot_product<Half, Byte>("dp2a.lo", 0);
  define_dot_product<Half, Byte>("dp2a.hi", 2);
  define_dot_product<Quarter, Byte>("dp4a", 0);
}

// Long sums. A `c` after the name takes the carry flag in, and `.cc` sets it.
void define_carrying(Name name, Name half, size_t operands, u64 (*sum)(u64, u64, u64)) {
  const int sign = name == "sub" ? -1 : 1;
  for (const bool takes : {false, true}) {
    for (const bool sets : {false, true}) {
      const Compute compute = [=](Register* registers, const int* at, Mask mask) {
        for_lanes(mask, [&](int lane) {
          const auto source = [&](int i) { return u32(registers[at[i]][lane]); };
          u64& carry = registers[kCarry][lane];
          const u64 total = sum(source(1), source(2), source(operands - 1)) + takes * sign * carry;
          registers[at[0]][lane] = u32(total);
          if (sets) carry = total >> 32 & 1;
        });
      };
      if (takes || sets)
        table[{name + (takes ? "c" : "") + half + (sets ? ".cc.u32" : ".u32"), operands}] = compute;
    }
  }
}

// A sum or product with no rounding mode is left out, since ptxas would be free to contract it.
template <class T>
void define_float() {
  Name type = suffix<T>();
  define_comparisons<T>(type);
  define<T, T>("setp.equ" + type, [](T a, T b) { return !(a < b || a > b); });
  define<T, T>("setp.neu" + type, [](T a, T b) { return a != b; });
  define<T, T>("setp.ltu" + type, [](T a, T b) { return !(a >= b); });
  define<T, T>("setp.leu" + type, [](T a, T b) { return !(a > b); });
  define<T, T>("setp.gtu" + type, [](T a, T b) { return !(a <= b); });
  define<T, T>("setp.geu" + type, [](T a, T b) { return !(a < b); });
  define<T, T>("setp.num" + type, [](T a, T b) { return !std::isunordered(a, b); });
  define<T, T>("setp.nan" + type, [](T a, T b) { return std::isunordered(a, b); });
  define<T, T>("add.rn" + type, std::plus<>());
  define<T, T>("sub.rn" + type, std::minus<>());
  define<T, T>("mul.rn" + type, std::multiplies<>());
  define<T, T>("div.rn" + type, std::divides<>());
  define<T, T, T>("fma.rn" + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  define<T>("rcp.rn" + type, [](T a) { return 1 / a; });
  define<T>("sqrt.rn" + type, [](T a) { return std::sqrt(a); });
  define<T>("neg" + type, std::negate<>());
  define<T>("abs" + type, [](T a) { return std::abs(a); });
  define<T, T>("copysign" + type, [](T sign, T a) { return std::copysign(a, sign); });
  // NaN loses to a number, and -0 is less than 0.
  const auto least = [](T a, T b) {
    return a < b || b != b || (a == b && std::signbit(a)) ? a : b;
  };
  const auto most = [](T a, T b) { return a > b || b != b || (a == b && std::signbit(b)) ? a : b; };
  define<T, T>("min" + type, least);
  define<T, T>("max" + type, most);
  define<T, T>("min.NaN" + type,
               [=](T a, T b) { return std::isunordered(a, b) ? NAN : least(a, b); });
  define<T, T>("max.NaN" + type,
               [=](T a, T b) { return std::isunordered(a, b) ? NAN : most(a, b); });
}

// For CUDA's own fmodf and tan, which correct whatever error the approximate ones have.
void define_for_the_math_library() {
  define_alias("div.approx.f32", "div.rn.f32", 3);
  define<float>("rcp.approx.ftz.f32", [](float a) {
    const auto flushed = [](float x) { return std::abs(x) < 0x1p-126f ? x * 0 : x; };
    return flushed(1 / flushed(a));
  });
  define<double>("rcp.approx.ftz.f64", [](double a) { return double{1 / static_cast<float>(a)}; });
  define<float, float, float>("fma.rz.f32", [](volatile float a, float b, float c) {
    std::fesetround(FE_TOWARDZERO);
    const volatile float result = std::fma(a, b, c);
    std::fesetround(FE_TONEAREST);
    return result;
  });
}

// A float that has been rounded to a whole number, as `To`.
template <class To, class From>
To saturate(From x) {
  if constexpr (std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (x != x) return sizeof(To) == 8 || sizeof(From) == 8 ? To(u64{1} << (kBits<To> - 1)) : 0;
    if (x <= From(Limits::min())) return Limits::min();
    if (x >= From(Limits::max())) return Limits::max();
  }
  return To(x);
}

template <class To, class From>
void define_conversion() {
  Name types = suffix<To>() + suffix<From>();
  constexpr bool kFromFloat = std::is_floating_point_v<From>;
  if constexpr (kFromFloat && (std::is_integral_v<To> || std::is_same_v<To, From>)) {
    define<From>("cvt.rni" + types, [](From x) { return saturate<To>(std::nearbyint(x)); });
    define<From>("cvt.rzi" + types, [](From x) { return saturate<To>(std::trunc(x)); });
    define<From>("cvt.rmi" + types, [](From x) { return saturate<To>(std::floor(x)); });
    define<From>("cvt.rpi" + types, [](From x) { return saturate<To>(std::ceil(x)); });
  } else {
    const bool rounds = std::is_floating_point_v<To> && !(kFromFloat && sizeof(To) == 8);
    define<From>((rounds ? "cvt.rn" : "cvt") + types, [](From x) { return To(x); });
  }
}

template <class... Types>
void define_conversions() {
  const auto from_each = [](auto to) { (define_conversion<decltype(to), Types>(), ...); };
  (from_each(Types()), ...);
}

// A float of `kWidth` bits with `kFraction` after the point. Its exponents have this bias, and the
// codes from `kPastFinite` on are not finite.
template <int kWidth, int kFraction, int kBias, u32 kPastFinite = (2 * kBias + 1) << kFraction>
struct Narrow {
  static constexpr u32 kSign = 1 << (kWidth - 1);
  static constexpr bool kHasInfinity = kPastFinite != kSign - 1;

  static u32 from(float x, u32 largest = kPastFinite) {
    if (x != x) return kSign - 1;
    const int exponent = std::clamp(std::ilogb(x), 1 - kBias, kBias + 1);
    const double steps = std::nearbyint(std::ldexp(double(std::abs(x)), kFraction - exponent));
    const double bits = ((exponent + kBias - 1) << kFraction) + steps;
    return u32(std::min(bits, double(largest))) | (std::signbit(x) ? kSign : 0);
  }

  static u32 from_pair(float high, float low) { return from(high) << kWidth | from(low); }

  static u32 from_saturated_pair(float high, float low) {
    return from(high, kPastFinite - 1) << kWidth | from(low, kPastFinite - 1);
  }

  static float value(u32 bits) {
    const u32 magnitude = bits & (kSign - 1), exponent = std::max(magnitude >> kFraction, 1u);
    const float steps = magnitude - ((exponent - 1) << kFraction);
    const float value = magnitude < kPastFinite
                            ? std::ldexp(steps, int(exponent) - kBias - kFraction)
                        : magnitude == kPastFinite && kHasInfinity ? INFINITY
                                                                   : NAN;
    return bits & kSign ? -value : value;
  }
};

template <class Half>
void define_half(Name type) {
  define<float>("cvt.rn" + type + ".f32", [](float x) { return Half::from(x); });
  define<float, float>("cvt.rn" + type + "x2.f32", Half::from_pair);
  define<u16>("cvt.f32" + type, Half::value);
  for (const bool is_least : {false, true}) {
    define<u32, u32>((is_least ? "min.NaN" : "max.NaN") + type + "x2", [=](u32 a, u32 b) {
      const auto extreme = [&](int shift) {
        const float x = Half::value(u16(a >> shift)), y = Half::value(u16(b >> shift));
        const bool is_less = x < y || (x == y && std::signbit(x));
        return std::isunordered(x, y) ? NAN : is_less == is_least ? x : y;
      };
      return Half::from_pair(extreme(16), extreme(0));
    });
  }
}

void define_narrow_floats() {
  using Float16 = Narrow<16, 10, 15>;
  using E4M3 = Narrow<8, 3, 7, 0x7f>;
  define_half<Float16>(".f16");
  define_half<Narrow<16, 7, 127>>(".bf16");
  define<float, float>("cvt.rn.satfinite.e4m3x2.f32", E4M3::from_saturated_pair);
  define<float, float>("cvt.rn.satfinite.e5m2x2.f32", Narrow<8, 2, 15>::from_saturated_pair);
  define<u16>("cvt.rn.f16x2.e4m3x2", [](u32 both) {
    return Float16::from_pair(E4M3::value(both >> 8), E4M3::value(both));
  });
}

void define_address_conversion(Name name, Space space) {
  define<u64>("cvta." + name + ".u64", [=](u64 at) { return at + window_of(space); });
  define<u64>("cvta.to." + name + ".u64", [=](u64 at) { return at - window_of(space); });
}

void define_all() {
  define_integer<int16_t, int64_t>();
  define_integer<int32_t, int64_t>();
  define_integer<int64_t, __int128>();
  define_integer<u16, u64>();
  define_integer<u32, u64>();
  define_integer<u64, unsigned __int128>();
  define_bitwise<u16>();
  define_bitwise<u32>();
  define_bitwise<u64>();
  // A predicate is the lowest bit of its register.
  for (const std::string name : {"and", "or", "xor"})
    define_alias(name + ".pred", name + ".b16", 3);
  for (const std::string name : {"mov", "not"}) define_alias(name + ".pred", name + ".b16", 2);
  define_packing<u16>();
  define_packing<u32>();
  define_byte_moves();
  define_dot_products<u16, u8>();
  define_dot_products<int16_t, int8_t>();
  define_carrying("add", "", 3, [](u64 a, u64 b, u64) { return a + b; });
  define_carrying("sub", "", 3, [](u64 a, u64 b, u64) { return a - b; });
  define_carrying("mad", ".lo", 4, [](u64 a, u64 b, u64 c) { return u32(a * b) + c; });
  define_carrying("mad", ".hi", 4, [](u64 a, u64 b, u64 c) { return (a * b >> 32) + c; });
  define_float<float>();
  define_float<double>();
  define_for_the_math_library();
  define_conversions<int8_t, int16_t, int32_t, int64_t, u8, u16, u32, u64, float, double>();
  define_narrow_floats();
  define_address_conversion("global", Space::kGlobal);
  define_address_conversion("shared", Space::kShared);
  define_address_conversion("local", Space::kLocal);
  define_address_conversion("param", Space::kParam);
  define_address_conversion("const", Space::kConst);
}

}  // namespace

const Compute* find_arithmetic(const std::string& opcode, size_t operand_count) {
  [[maybe_unused]] static const bool is_filled = (define_all(), true);
  const auto found = table.find({opcode, operand_count});
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace gpu
