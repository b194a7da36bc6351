// Sweeps of quantizing and dequantizing, which must match their definitions exactly.
#include <cmath>

#include "quantize/conversion.h"

namespace jax_fp8::test {
namespace {

// Quantizes by a computed scale and by a given one, and dequantizes.
void check_shape(const Shape& dims, const Shape& block, bool transposed, const Level& level) {
  const DType wide = any_of(kWideTypes), fp8 = any_of(kFp8Types), scale = any_of(kScaleTypes);
  const Array x = random_array(wide, dims, Values::kReal);
  check(Conversion{x, fp8, block, transposed, scale}, level);
  for (Conversion c : {Conversion{x, fp8, block, transposed},
                       {random_array(fp8, dims, Values::kAnyCode), wide, block, transposed}}) {
    c.give_scale(scale);
    check(c, level);
  }
}

// One call with four results gives the bits of two calls, the second of them transposed.
void check_twice(const Shape& dims, const Shape& block, const Shape& second_block,
                 const Level& level) {
  const Array x = random_array(any_of(kWideTypes), dims, Values::kReal);
  const Request first =
      Conversion{x, any_of(kFp8Types), block, false, any_of(kScaleTypes)}.request();
  const Request second =
      Conversion{x, any_of(kFp8Types), second_block, true, any_of(kScaleTypes)}.request();
  run(first, level);
  run(second, level);

  Request expected = first;
  expected.results.insert(expected.results.end(), second.results.begin(), second.results.end());
  expected.attributes["second_block"] = second_block;
  const Request both = expected.with_fresh_results();
  run(both, level);
  for (size_t i = 0; i < both.results.size(); ++i) {
    CHECK(same_bits(both.results[i], expected.results[i]), "result ", i, " of ", both);
  }
}

LEVEL_TEST(two_quantizations_in_one_call) {
  const Shape blocks[] = {{0, 0}, {1, 0}, {0, 1}, {1, 32}, {1, 128}, {128, 128}, {3, 5}};
  for (const Shape& block : blocks) {
    for (const Shape& second_block : blocks) {
      check_twice({any_of({1, 17, 33, 131}), any_of({1, 15, 65, 261})}, block, second_block, level);
    }
  }
  check_twice({3, 35, 67}, {1, 1, 0}, {1, 1, 0}, level);
  check_twice({3, 35, 67}, {0, 1, 32}, {2, 1, 32}, level);
  check_twice({3, 4133}, {1, 0}, {1, 0}, level);
  check_twice({0, 5}, {1, 0}, {1, 0}, level);
}

LEVEL_TEST(tails_of_rows_columns_and_blocks) {
  for (const bool transposed : {false, true}) {
    for (const Shape& block : {Shape{0, 0}, {1, 0}, {0, 1}, {1, 1}, {1, 32}, {16, 64}, {3, 5}}) {
      for (const int64_t cols : {1, 7, 15, 16, 17, 31, 32, 33, 65, 129}) {
        check_shape({any_of({1, 3, 16, 17, 35}), cols}, block, transposed, level);
      }
    }
  }
}

LEVEL_TEST(every_kind_of_block_on_each_of_four_axes) {
  for (int kinds = 0; kinds < 81; ++kinds) {
    const Shape block = {kinds % 3, kinds / 3 % 3, kinds / 9 % 3, kinds / 27};
    for (const bool transposed : {false, true}) check_shape({3, 4, 3, 5}, block, transposed, level);
  }
}

LEVEL_TEST(sizes_past_a_tile) {
  const Shape cases[][2] = {{{3, 4133}, {1, 0}},      {{3, 4133}, {2, 100}},
                            {{3, 4133}, {0, 1}},      {{261, 19}, {0, 1}},
                            {{261, 19}, {0, 0}},      {{131, 531}, {128, 128}},
                            {{3, 67, 19}, {2, 1, 0}}, {{3, 67, 19}, {1, 0, 4}}};
  for (const auto& [dims, block] : cases) {
    for (const bool transposed : {false, true}) check_shape(dims, block, transposed, level);
  }
  check_shape({70001}, {0}, false, level);
}

LEVEL_TEST(each_tie_and_its_neighbours_round_to_nearest_even) {
  for (const DType fp8 : kFp8Types) {
    std::vector<double> values = {INFINITY, -INFINITY, NAN, 1e38, -1e38, 1e-40, -1e-40};
    for (uint32_t code = 0; code < 255; ++code) {
      const float low = value_of(fp8, code), tie = (low + value_of(fp8, code + 1)) / 2;
      values.insert(values.end(),
                    {low, tie, std::nextafter(tie, 0.f), std::nextafter(tie, 2 * tie)});
    }
    for (const DType wide : kWideTypes) {
      const Array x = array_of(wide, {std::ssize(values)}, values);
      for (const bool clips : {false, true}) {
        check(Conversion{x, fp8, {0}, false, kOther, array_of(kF32, {1}, {1}), clips}, level);
      }
    }
  }
}

LEVEL_TEST(values_and_scales_of_any_size) {
  for (const DType wide : kWideTypes) {
    for (const DType fp8 : kFp8Types) {
      for (const DType scale : kScaleTypes) {
        const Array x = random_array(wide, {301, 2}, Values::kAnyCode);
        const double special[] = {0, -0.0, INFINITY, 1, 1, NAN, largest_of(wide), 1, 0x1p-133, 0};
        for (size_t i = 0; i < std::size(special); ++i) x.set(i, special[i]);
        check(Conversion{x, fp8, {1, 0}, false, scale}, level);
        for (Conversion c :
             {Conversion{x, fp8, {1, 0}}, {every_code(fp8, {256, 2}), wide, {1, 0}}}) {
          c.give_scale(scale, Values::kAnyCode);
          check(c, level);
        }
      }
    }
  }
}

LEVEL_TEST(every_code_widens_without_a_scale) {
  for (const DType fp8 : kFp8Types) {
    for (const DType wide : kWideTypes) {
      for (const bool transposed : {false, true}) {
        check(Conversion{every_code(fp8, {17, 19}), wide, {}, transposed}, level);
      }
    }
  }
}

LEVEL_TEST(scalars_and_empty_arrays) {
  check_shape({}, {}, false, level);
  for (const bool transposed : {false, true}) {
    for (const Shape& block : {Shape{0, 0}, {1, 0}, {0, 1}, {2, 2}}) {
      for (const Shape& dims : {Shape{0, 5}, {5, 0}, {0, 0}}) {
        check_shape(dims, block, transposed, level);
      }
    }
  }
}

}  // namespace
}  // namespace jax_fp8::test
