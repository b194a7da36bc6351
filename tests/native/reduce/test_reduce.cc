// Sweeps of the reductions' shapes, blocks and codes.
#include <cmath>

#include "reduce/reduction.h"

namespace jax_fp8::test {
namespace {

// Integers give exact sums, in which every element counts. They tie too often for the extremes.
void check_shape(const std::string& op, const Shape& dims, const Shape& block, const Level& level) {
  const Values values = op == "sum" ? Values::kIntegers : Values::kReal;
  check({op, random_array(any_of(kReducedTypes), dims, values), block, op == "sum"}, level);
}

LEVEL_TEST(tails_of_rows_and_columns) {
  for (const char* op : kReductions) {
    for (const int64_t size : {1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 257}) {
      for (const Shape& block : {Shape{0, 0}, {1, 0}, {0, 1}, {2, 5}, {1, 32}}) {
        check_shape(op, {any_of({1, 3, 5, 9}), size}, block, level);
      }
    }
  }
}

LEVEL_TEST(axes_of_every_kind) {
  for (const int64_t a : {0, 1, 2}) {
    for (const int64_t b : {0, 1, 3}) {
      for (const int64_t c : {0, 1, 8}) {
        for (const char* op : kReductions) check_shape(op, {3, 7, 19}, {a, b, c}, level);
      }
    }
  }
}

LEVEL_TEST(sizes_past_a_window_or_a_slice) {
  const Shape cases[][2] = {{{270001}, {0}},           {{1031, 3}, {0, 1}},
                            {{90001, 3}, {0, 1}},      {{2, 17001}, {0, 1}},
                            {{3, 17001}, {0, 7}},      {{2, 9001, 2}, {0, 1, 0}},
                            {{3, 2, 17001}, {0, 1, 0}}};
  for (const auto& [dims, block] : cases) {
    for (const char* op : {"sum", "minmax"}) check_shape(op, dims, block, level);
  }
}

LEVEL_TEST(sums_of_real_values) {
  for (const DType dtype : kReducedTypes) {
    for (const Shape& block : {Shape{0, 0}, {1, 0}, {0, 1}}) {
      check({"sum", random_array(dtype, {11, 139}, Values::kReal), block}, level);
    }
  }
}

// Row i has its only large value in column i.
LEVEL_TEST(an_extreme_is_found_in_every_position) {
  for (const int64_t size : {37, 139}) {
    for (const DType dtype : {kE4M3FN, kE5M2FNUZ, kBF16}) {
      const Array x = random_array(dtype, {size, size}, Values::kReal);
      const double extreme = any_of<double>({100, -100, NAN});
      for (int64_t i = 0; i < size; ++i) x.set(i * size + i, extreme);
      for (const Shape& block : {Shape{1, 0}, {0, 1}}) {
        for (const char* op : {"minmax", "absmax"}) check({op, x, block}, level);
      }
    }
  }
}

LEVEL_TEST(every_pair_of_fp8_codes) {
  for (const DType dtype : kFp8Types) {
    const Array pairs = allocate(dtype, {2, 1 << 16});
    for (int64_t i = 0; i < 1 << 16; ++i) {
      pairs.set_code(i, i);
      pairs.set_code((1 << 16) + i, i >> 8);
    }
    for (const char* op : {"minmax", "absmax", "sum"}) check({op, pairs, {0, 1}}, level);
  }
}

LEVEL_TEST(any_16_bit_codes) {
  for (const DType dtype : {kBF16, kF16}) {
    const Array special = array_of(
        dtype, {6, 2},
        {0, -0.0, -0.0, 0, -0.0, -0.0, INFINITY, -INFINITY, NAN, -INFINITY, INFINITY, NAN});
    for (const char* op : kReductions) check({op, special, {1, 0}}, level);
    for (const char* op : {"minmax", "absmax"}) {
      check({op, random_array(dtype, {2, 9001}, Values::kAnyCode), {0, 1}}, level);
    }
    check({"sum", every_code(dtype, {1 << 16}), {1}, true}, level);
  }
}

LEVEL_TEST(scalars_and_empty_arrays) {
  for (const char* op : kReductions) {
    check_shape(op, {}, {}, level);
    check_shape(op, {0, 5}, {1, 0}, level);
  }
  check_shape("sum", {0, 5}, {0, 1}, level);
}

}  // namespace
}  // namespace jax_fp8::test
