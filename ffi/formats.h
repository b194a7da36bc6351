// The table of element types, with the bit layout of each float.
#pragma once

#include <cstdint>
#include <utility>

// Helpers that files built for different instruction sets share must never exist out of line: the
// linker could hand the AVX-512 copy to a baseline caller.
#define JAX_FP8_INLINE inline __attribute__((always_inline))

namespace jax_fp8 {

enum class DType : uint8_t {
  kE4M3FN,
  kE5M2,
  kE4M3FNUZ,
  kE5M2FNUZ,
  kE3M4,
  kBF16,
  kF16,
  kF32,
  kE8M0,
  kBool,
  kS32,
  kOther,
};

enum class Kind : uint8_t {
  kFp8,
  kWide,      // A float of 16 or 32 bits.
  kExponent,  // A power of two, which serves only as a scale.
  kBool,
  kInteger,
  kUnknown,
};

// The layout of an FP8 or a wide float.
struct Format {
  int mantissa_bits;
  int bias;
  int largest_code;
  float largest;
  int nan_code;       // The NaN that a cast gives.
  bool has_infinity;  // At largest_code + 1. Magnitudes above that are NaN.
  bool fnuz;          // No negative zero: 0x80 is the only NaN.
};

struct ElementType {
  DType dtype;
  const char* name;
  Kind kind;
  int bytes;
  Format format = {};
};

// Every predicate, and each CPU kernel's list of formats, follows from this table.
inline constexpr ElementType kElementTypes[] = {
    {DType::kE4M3FN, "e4m3fn", Kind::kFp8, 1, {3, 7, 0x7E, 448.f, 0x7F, false, false}},
    {DType::kE5M2, "e5m2", Kind::kFp8, 1, {2, 15, 0x7B, 57344.f, 0x7E, true, false}},
    {DType::kE4M3FNUZ, "e4m3fnuz", Kind::kFp8, 1, {3, 8, 0x7F, 240.f, 0x80, false, true}},
    {DType::kE5M2FNUZ, "e5m2fnuz", Kind::kFp8, 1, {2, 16, 0x7F, 57344.f, 0x80, false, true}},
    {DType::kE3M4, "e3m4", Kind::kFp8, 1, {4, 3, 0x6F, 15.5f, 0x78, true, false}},
    {DType::kBF16, "bf16", Kind::kWide, 2, {7, 127, 0x7F7F, 0x1.fep127f, 0x7FC0, true, false}},
    {DType::kF16, "f16", Kind::kWide, 2, {10, 15, 0x7BFF, 65504.f, 0x7E00, true, false}},
    {DType::kF32,
     "f32",
     Kind::kWide,
     4,
     {23, 127, 0x7F7FFFFF, 0x1.fffffep127f, 0x7FC00000, true, false}},
    {DType::kE8M0, "e8m0", Kind::kExponent, 1},
    {DType::kBool, "bool", Kind::kBool, 1},
    {DType::kS32, "int32", Kind::kInteger, 4},
    {DType::kOther, "another dtype", Kind::kUnknown, 0},
};
inline constexpr int kElementTypeCount = sizeof kElementTypes / sizeof(ElementType);

static_assert(
    [] {
      for (int i = 0; i < kElementTypeCount; ++i) {
        if (kElementTypes[i].dtype != DType(i)) return false;
      }
      return kElementTypes[kElementTypeCount - 1].dtype == DType::kOther;
    }(),
    "Each DType needs a row, at its own position.");

JAX_FP8_INLINE constexpr const ElementType& type_of(DType t) {
  return kElementTypes[static_cast<int>(t)];
}
JAX_FP8_INLINE constexpr const char* name_of(DType t) { return type_of(t).name; }
JAX_FP8_INLINE constexpr int64_t size_of(DType t) { return type_of(t).bytes; }

JAX_FP8_INLINE constexpr bool is_fp8(DType t) { return type_of(t).kind == Kind::kFp8; }
JAX_FP8_INLINE constexpr bool is_wide(DType t) { return type_of(t).kind == Kind::kWide; }
JAX_FP8_INLINE constexpr bool is_float(DType t) { return is_fp8(t) || is_wide(t); }
JAX_FP8_INLINE constexpr bool is_scale(DType t) {
  return is_wide(t) || type_of(t).kind == Kind::kExponent;
}

// Validation lets no other type get here. In a constant expression, one fails the build.
JAX_FP8_INLINE constexpr Format format_of(DType t) {
  if (!is_float(t)) __builtin_trap();
  return type_of(t).format;
}

JAX_FP8_INLINE constexpr float float_from_bits(uint32_t bits) {
  return __builtin_bit_cast(float, bits);
}
JAX_FP8_INLINE constexpr uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
JAX_FP8_INLINE constexpr float power_of_two(int n) { return float_from_bits((n + 127) << 23); }

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kNaN = __builtin_nanf("");

// The value of the bits of an FP8 or an f16, all of whose steps are normal in f32.
JAX_FP8_INLINE constexpr float decode_small_float(DType t, uint32_t code) {
  const Format f = format_of(t);
  const uint32_t sign = size_of(t) == 1 ? 0x80 : 0x8000;
  const int magnitude = code & (sign - 1);
  if (f.fnuz && code == sign) return kNaN;
  if (magnitude > f.largest_code + f.has_infinity) return kNaN;
  const int exponent = magnitude >> f.mantissa_bits;
  const int fraction = magnitude & ((1 << f.mantissa_bits) - 1);
  const int significand = exponent ? fraction + (1 << f.mantissa_bits) : fraction;
  const float unit = power_of_two((exponent ? exponent : 1) - f.bias - f.mantissa_bits);
  const float value = magnitude > f.largest_code ? kInfinity : significand * unit;
  return code & sign ? -value : value;
}

// The value of an element's bits. Kernels decode whole vectors; this serves tables and strays.
JAX_FP8_INLINE constexpr float decode(DType t, uint32_t code) {
  switch (type_of(t).kind) {
    case Kind::kFp8:
      return decode_small_float(t, code);
    case Kind::kWide:
      if (t == DType::kF16) return decode_small_float(t, code);
      return float_from_bits(t == DType::kBF16 ? code << 16 : code);
    case Kind::kExponent:
      return code == 255 ? kNaN : float_from_bits(code ? code << 23 : 1 << 22);
    case Kind::kBool:
      return code != 0;
    case Kind::kInteger:
    case Kind::kUnknown:
      break;
  }
  __builtin_trap();
}

JAX_FP8_INLINE const void* advance(const void* data, DType t, int64_t elements) {
  return static_cast<const char*>(data) + elements * size_of(t);
}
JAX_FP8_INLINE void* advance(void* data, DType t, int64_t elements) {
  return static_cast<char*>(data) + elements * size_of(t);
}

JAX_FP8_INLINE float read_element(const void* data, DType t, int64_t index) {
  if (size_of(t) == 1) return decode(t, static_cast<const uint8_t*>(data)[index]);
  if (size_of(t) == 2) return decode(t, static_cast<const uint16_t*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

// Calls body.operator()<t>(), which turns a run-time type into a template argument. The type must
// be one that kIsChoice holds for, or one of kMore.
template <bool (*kIsChoice)(DType), DType... kMore, typename Body>
JAX_FP8_INLINE void with_dtype(DType t, Body&& body) {
  const auto call_if = [&]<DType kType>() __attribute__((always_inline)) {
    if constexpr (kIsChoice(kType) || ((kType == kMore) || ...)) {
      if (t == kType) return body.template operator()<kType>(), true;
    }
    return false;
  };
  [&]<int... kRow>(std::integer_sequence<int, kRow...>) __attribute__((always_inline)) {
    if (!(call_if.template operator()<DType(kRow)>() || ...)) __builtin_trap();
  }(std::make_integer_sequence<int, kElementTypeCount>());
}

template <DType... kMore, typename Body>
JAX_FP8_INLINE void with_fp8_or(DType t, Body&& body) {
  with_dtype<is_fp8, kMore...>(t, body);
}

template <DType... kMore, typename Body>
JAX_FP8_INLINE void with_float_or(DType t, Body&& body) {
  with_dtype<is_float, kMore...>(t, body);
}

JAX_FP8_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
JAX_FP8_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace jax_fp8
