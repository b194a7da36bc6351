#include "support/codes.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace jax_fp8::test {
namespace {

struct Layout {
  int exponent_bits, fraction_bits, bias;
  double largest;
  bool has_infinity, has_negative_zero;

  uint32_t sign() const { return 1u << (exponent_bits + fraction_bits); }
  uint32_t infinity() const { return sign() - (1u << fraction_bits); }
  uint32_t nan() const { return has_negative_zero ? sign() - 1 : sign(); }
};

// In DType's order.
constexpr Layout kLayouts[] = {
    {4, 3, 7, 448, false, true},    {5, 2, 15, 57344, true, true},
    {4, 3, 8, 240, false, false},   {5, 2, 16, 57344, false, false},
    {3, 4, 3, 15.5, true, true},    {8, 7, 127, 0x1.fep127, true, true},
    {5, 10, 15, 65504, true, true}, {8, 23, 127, 0x1.fffffep127, true, true}};

double two_to(int exponent) { return std::bit_cast<double>(uint64_t(exponent + 1023) << 52); }

}  // namespace

double value_of(DType dtype, uint32_t code) {
  if (dtype == kBool || dtype == kS32) return static_cast<int32_t>(code);
  if (dtype == kE8M0) return code == 255 ? NAN : two_to(static_cast<int>(code) - 127);
  const Layout& f = kLayouts[static_cast<int>(dtype)];
  const uint32_t size = code & (f.sign() - 1), one = 1u << f.fraction_bits;
  const int exponent = size >> f.fraction_bits;
  double value = (size % one + (exponent ? one : 0)) *
                 two_to(std::max(exponent, 1) - f.bias - f.fraction_bits);
  if (value > f.largest) value = f.has_infinity && size == f.infinity() ? INFINITY : NAN;
  if (code == f.nan()) return NAN;
  return code & f.sign() ? -value : value;
}

uint32_t code_of(DType dtype, double value) {
  if (dtype == kBool) return value != 0;
  if (dtype == kS32) return static_cast<int32_t>(value);
  if (dtype == kE8M0) {
    return std::isnan(value) ? 255 : 127 + std::ilogb(value) + (two_to(std::ilogb(value)) < value);
  }
  const Layout& f = kLayouts[static_cast<int>(dtype)];
  if (std::isnan(value)) return f.nan();
  const double size = std::min(std::abs(value), 2 * f.largest);
  const int binade = std::ilogb(std::max(size, two_to(1 - f.bias)));
  const double units = std::rint(size * two_to(f.fraction_bits - binade));
  const uint32_t sign = std::signbit(value) ? f.sign() : 0;
  if (units * two_to(binade - f.fraction_bits) > f.largest) {
    return f.has_infinity ? sign | f.infinity() : f.nan();
  }
  const uint32_t code = ((binade + f.bias - 1) << f.fraction_bits) + static_cast<uint32_t>(units);
  return code || f.has_negative_zero ? sign | code : 0;
}

double largest_of(DType dtype) { return kLayouts[static_cast<int>(dtype)].largest; }

bool identical(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

double relative_error(int64_t roundings) { return std::expm1(roundings * 0x1p-24); }

}  // namespace jax_fp8::test
