// Sweeps of the product's shapes, formats and scales.
#include <climits>
#include <cmath>

#include "gemm/product.h"

namespace jax_fp8::test {
namespace {

constexpr Launches kStreams =
    just(Kernel::kStagedAlongK) | just(Kernel::kStreamAlongK) | just(Kernel::kStreamAlongN);

// The kernel for many rows of unscaled FP8.
Launches blocked(const Level& level) {
  return just(level.kernels.bf16 ? Kernel::kBlockedBF16 : Kernel::kBlockedF32);
}

bool includes(Launches all, Launches some) { return (all & some) == some; }

// Each side of the vector, group and chunk sizes of every level.
constexpr int64_t kEdges[] = {1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129};

// Row counts that lie in every kernel's range, wherever the thresholds are.
constexpr int64_t kRowCounts[] = {1, 2, 3, 4, 5, 8, 11, 16, 21, 33, 70};

constexpr Scaling kScalings[] = {{},
                                 {kF32, 0, 0},
                                 {kF32, 1, 0},
                                 {kBF16, 1, 0},
                                 {kF16, 16, 0},
                                 {kF32, 0, 1},
                                 {kF32, 1, 128},
                                 {kF32, 128, 128},
                                 {kE8M0, 1, 32},
                                 {kBF16, 1, 64},
                                 {kF16, 1, 16},
                                 {kF32, 3, 8},
                                 {kF32, 5, 7},
                                 {kF32, 1, 1},
                                 {kBF16, 1, 96}};

LEVEL_TEST(one_row_streams_and_many_are_blocked) {
  CHECK(check(random_product({1, 200, 100, {true, true}}), level) == just(Kernel::kStreamAlongK));
  CHECK(check(random_product({1, 200, 100, {true, false}}), level) == just(Kernel::kStreamAlongN));
  CHECK(check(random_product({200, 1, 100, {true, true}}), level) == just(Kernel::kStreamAlongK));
  CHECK(check(random_product({9, 200, 100, {true, true}, kF32, kE5M2}), level) ==
        just(Kernel::kStagedAlongK));
  CHECK(check(random_product({5, 250, 100, {true, false}}), level) == just(Kernel::kStagedAlongN));
  CHECK(check(random_product({150, 150, 20}), level) == blocked(level));
  CHECK(check(random_product({150, 150, 20, {}, kF32, kE5M2}), level) == just(Kernel::kBlockedF32));
}

LEVEL_TEST(row_counts) {
  Launches launches = 0;
  for (const Layout layout : kLayouts) {
    for (int64_t m = 1; m <= 40; ++m) {
      const DType lhs = m % 2 == (guard == Guard::kAfter) ? kBF16 : kE4M3FN;
      launches |= check(random_product({m, 45 + m % 5, 35 + m % 32, layout, lhs}), level);
      if (m > 25) continue;
      launches |= check(random_product({m, 29, 70, layout, kF32, kE5M2}), level);
    }
    for (const int64_t m : {63, 65, 97, 129}) {
      launches |= check(random_product({m, 133, 9, layout}), level);
    }
  }
  CHECK(includes(launches, kStreams | blocked(level)));
}

LEVEL_TEST(tails_of_n_and_k) {
  Launches launches = 0;
  for (const Layout layout : kLayouts) {
    for (const int64_t size : kEdges) {
      for (const int64_t m : {int64_t{1}, any_of(kRowCounts), any_of(kRowCounts)}) {
        const DType lhs = any_of(kFloatTypes), rhs = any_of(kFp8Types);
        launches |= check(random_product({m, size, 19, layout, lhs, rhs}), level);
        launches |= check(random_product({m, 23, size, layout, lhs, rhs}), level);
      }
    }
  }
  CHECK(includes(launches, kStreams | blocked(level) | just(Kernel::kBlockedF32)));
}

// Integers, because at these lengths a rounding bound would hide a missing term.
LEVEL_TEST(sizes_past_a_slice_or_a_tile) {
  for (const Layout layout : kLayouts) {
    for (Matrices c : {Matrices{2, 5, 16411},
                       {6, 7, 8233},
                       {37, 38, 2071},
                       {66, 67, 1061},
                       {9, 13, 1061},
                       {9, 131, 131},
                       {777, 9, 5},
                       {9, 1031, 5},
                       {1, 4133, 9},
                       {3, 2051, 9}}) {
      c.layout = layout;
      c.exact = true;
      check(random_product(c), level);
    }
  }
  check(random_product({131, 133, 259, any_of(kLayouts), kE4M3FN, kE5M2, {}, {}, true}), level);
  check(random_product({771, 259, 2, any_of(kLayouts), kE4M3FN, kE5M2, {}, {}, true}), level);
}

LEVEL_TEST(scale_blocks_that_straddle_slices) {
  for (const bool along_k : {true, false}) {
    for (const int64_t block : {192, 640, 20032}) {
      const Scaling scale{kF32, 1, block};
      const int64_t k = along_k ? 20100 : 1400;
      check(random_product({2, 3, k, {true, along_k}, kBF16, kE4M3FN, {}, scale, true}), level);
      check(random_product({5, 6, k, {true, along_k}, kBF16, kE4M3FN, {}, scale, true}), level);
      check(random_product({7, 9, 1400, {along_k, true}, kE5M2, kE4M3FN, scale, scale, true}),
            level);
    }
  }
}

LEVEL_TEST(pairs_of_formats) {
  for (const DType lhs : kFloatTypes) {
    for (const DType rhs : kFloatTypes) {
      for (const int64_t m : {2, 18}) {
        Product product = random_product({m, 21, 37, any_of(kLayouts), lhs, rhs});
        product.outputs = {{any_of(kFloatTypes)}};
        // Small enough for every format of the result.
        product.lhs.scale = array_of(kF32, {1, 1}, {0.25});
        product.lhs.block = {0, 0};
        check(product, level);
      }
    }
  }
}

// With K = 1 the bound is a few units in the last place, so every bit of a wide value counts.
LEVEL_TEST(precisions) {
  for (const char* precision : {"DEFAULT", "HIGHEST", "BF16_BF16_F32"}) {
    for (const DType wide : kWideTypes) {
      for (const int64_t m : {1, 20}) {
        for (const int64_t k : {1, 2, 35}) {
          Product product = random_product({m, 21, k, any_of(kLayouts), wide});
          product.precision = precision;
          check(product, level);
          std::swap(product.lhs, product.rhs);
          check(product, level);
        }
      }
    }
  }
}

LEVEL_TEST(scales_of_each_kind) {
  Launches launches = 0;
  for (const Scaling scale : kScalings) {
    for (const Layout layout : kLayouts) {
      for (const int64_t m : {int64_t{1}, int64_t{6}, 2 + int64_t{random_bits() % 16}}) {
        const DType lhs = any_of({kE4M3FN, kE5M2FNUZ, kBF16, kF32});
        launches |= check(random_product({m, 19, 139, layout, lhs, kE4M3FN, {}, scale}), level);
        launches |= check(
            random_product({19, m, 139, layout, kE5M2, lhs, scale, any_of(kScalings)}), level);
      }
    }
    launches |= check(
        random_product({67, 131, 131, any_of(kLayouts), kE4M3FN, kE4M3FN, scale, scale}), level);
  }
  CHECK(includes(launches, kStreams | blocked(level) | just(Kernel::kBlockedF32)));
}

// Each code lies among zeros, at every position of a vector, and meets only ones.
// Each column has one code among zeros. An infinity can send a whole product to another kernel.
void check_every_code(DType dtype, int64_t m, double x, const Level& level) {
  constexpr int64_t kCodes = 256, kDepth = 67;
  const Array rows = array_of(kBF16, {m, kDepth}, std::vector<double>(m * kDepth, x));
  for (const bool along_k : {true, false}) {
    const Array codes = array_of(dtype, along_k ? Shape{kCodes, kDepth} : Shape{kDepth, kCodes},
                                 std::vector<double>(kCodes * kDepth));
    for (const bool with_infinities : {false, true}) {
      for (int64_t code = 0; code < kCodes; ++code) {
        const int64_t k = code % kDepth;
        if (with_infinities || !std::isinf(value_of(dtype, code)))
          codes.set_code(along_k ? code * kDepth + k : k * kCodes + code, code);
      }
      const Launches launches = check({{rows, {1}}, {codes, {along_k}}, true}, level);
      if (m == 1 && !with_infinities)
        CHECK(launches == just(along_k ? Kernel::kStreamAlongK : Kernel::kStreamAlongN));
    }
  }
}

LEVEL_TEST(every_code_decodes_exactly) {
  for (const DType dtype : kFp8Types) {
    for (const int64_t m : {1, 6, 65}) check_every_code(dtype, m, 1, level);
  }
}

LEVEL_TEST(e3m4_takes_the_kernels_of_e4m3_and_its_infinities_are_exact) {
  for (const Layout layout : {Layout{true, true}, Layout{true, false}}) {
    for (const int64_t m : {1, 5, 20, 70}) {
      for (const DType lhs : {kBF16, kF32}) {
        Product product = random_product({m, 75, 70, layout, lhs, kE3M4, {}, {kF32, 1, 0}, true});
        const Matrices in_e4m3{m, 75, 70, layout, lhs, kE4M3FN, {}, {kF32, 1, 0}};
        CHECK(check(product, level) == check(random_product(in_e4m3), level));
        product.rhs.data.set(random_bits() % (75 * 70), any_of({INFINITY, -INFINITY}));
        check(product, level);
      }
    }
  }
}

// Only some CPUs choose this kernel, but it is right on all that have it.
LEVEL_TEST(streaming_by_subnormals_is_exact_over_the_whole_range) {
  if (!level.kernels.stream_along_k.by_subnormals) return;
  Level forced = level;
  forced.kernels.tuning.fast_subnormals = true;
  for (const DType dtype : {kE4M3FN, kE3M4}) {
    for (const double x : {0x1p-100, 3.0, 65280.0, 65536.0, 0x1p100}) {
      for (const int64_t m : {2, 5}) check_every_code(dtype, m, x, forced);
    }
  }
  for (const Scaling scale : kScalings) {
    for (int64_t m = 1; m <= 4; ++m) {
      check(random_product({m, 19, 139, {true, true}, kF32, kE4M3FN, {}, scale}), forced);
      check(random_product({m, 45, 139, {true, false}, kF32, kE4M3FN, {}, scale}), forced);
    }
  }
}

LEVEL_TEST(mxfp8_streams_at_every_width) {
  for (const DType lhs : {kBF16, kF32}) {
    for (const int64_t k : {33, 64, 96, 97}) {
      const Matrices c{1, 9, k, {true, true}, lhs, kE4M3FN, {}, {kE8M0, 1, 32}};
      CHECK(check(random_product(c), level) == just(Kernel::kStreamAlongK));
    }
  }
}

LEVEL_TEST(blocks_of_16_take_the_few_row_kernels) {
  const Scaling scale{kF32, 1, 16};
  for (const DType lhs : {kBF16, kF32}) {
    for (const int64_t k : {17, 32, 33, 48, 64, 65, 96, 113, 16400}) {
      for (const int64_t m : {1, 2}) {
        const Matrices c{m, 9, k, {true, true}, lhs, kE4M3FN, {}, scale, true};
        CHECK(check(random_product(c), level) == just(Kernel::kStreamAlongK));
      }
    }
  }
  for (const int64_t k : {17, 48, 65, 1040, 8233}) {
    const Matrices c{9, 21, k, {true, true}, kF32, kE5M2, {}, scale, true};
    CHECK(check(random_product(c), level) == just(Kernel::kStagedAlongK));
  }
}

// Each count of tiles, whole and part filled, and a row whose terms lie in two of them.
LEVEL_TEST(rows_stage_on_tiles_while_their_terms_fit) {
  if (!level.kernels.bf16 || !level.kernels.bf16->tiled_along_k.run) return;
  for (const auto& [lhs, terms] : {std::pair{kBF16, 1}, {kF16, 2}, {kF32, 3}}) {
    for (const Scaling scale : {Scaling{}, {kF32, 1, 64}, {kF32, 16, 192}, {kE8M0, 1, 32}}) {
      for (const int64_t columns : {9, 16, 18, 32, 35, 48, 51, 64, 67}) {
        const int64_t m = columns / terms, k = any_of({193, 256, 321, 415});
        const Launches launches = check(
            random_product({m, 67 + m % 16, k, {true, true}, lhs, kE4M3FN, {}, scale}), level);
        CHECK(launches == (columns <= 64 ? just(Kernel::kStagedAlongK) : blocked(level)), m);
      }
    }
  }
}

// A tail that took in the next row, even times zero, would spread these.
LEVEL_TEST(nan_and_infinity_stay_in_their_row_and_column) {
  for (const Layout layout : kLayouts) {
    for (const int64_t m : {3, 19}) {
      for (const DType lhs : {kE5M2, kF32}) {
        for (const DType rhs : kFp8Types) {
          const Product product = random_product({m, 21, 37, layout, lhs, rhs});
          product.lhs.data.set(any_of({0, 36, 37}), INFINITY);
          product.rhs.data.set(any_of({21, 36, 37, 21 * 37 - 1}), NAN);
          check(product, level);
        }
      }
    }
  }
}

LEVEL_TEST(empty_products) {
  for (const Layout layout : kLayouts) {
    for (Matrices c : {Matrices{0, 5, 7}, {5, 0, 7}, {2, 40, 0}, {40, 40, 0}, {0, 0, 0}}) {
      c.layout = layout;
      c.lhs_scale = {kF32, 1, 0};
      c.rhs_scale = {kE8M0, 1, 32};
      Product product = random_product(c);
      product.epilogue = "out acc; absmax acc";
      product.outputs = {{kBF16}, {.absmax = true}};
      check(product, level);
    }
  }
}

LEVEL_TEST(groups_are_clamped_to_the_rows) {
  const std::vector<double> cases[] = {{1, 2, 37},  {20, 0, 20},         {0, 0, 0},
                                       {3, 4, 5},   {-5, 7, INT_MIN, 9}, {30, 30, 30},
                                       {-1, -1, 1}, {INT_MAX, INT_MAX},  {}};
  for (const auto& sizes : cases) {
    for (const Layout layout : kLayouts) {
      const int64_t groups = sizes.size();
      Product product = random_product({40, 21, 37, layout, kBF16, kE4M3FN, {kF32, 1, 0}});
      const Shape matrix = product.rhs.data.dims;
      product.rhs = {random_array(kE4M3FN, {groups, matrix[0], matrix[1]}, Values::kReal),
                     {1 + layout.rhs_along_k}};
      product.rhs.add_scale(kF32, {1, any_of({0, 1, 32}), any_of({0, 1, 32})}, Values::kPositive);
      product.group_sizes = array_of(kS32, {groups}, sizes);
      check(product, level);
    }
  }
}

LEVEL_TEST(a_batch_axis_may_lie_innermost) {
  for (const Shape& dims : {Shape{4, 37, 3}, {4, 37, 3, 1}}) {
    check(Product{{random_array(kBF16, {3, 2, 37}, Values::kReal), {2}, {0}},
                  {random_array(kE4M3FN, dims, Values::kReal), {1}, {2}}},
          level);
  }
}

LEVEL_TEST(stack_indices_are_clamped) {
  for (const double index : {INT_MIN, -1, 0, 1, 2, 3, INT_MAX}) {
    for (const int64_t m : {1, 18}) {
      for (Operand Product::* side : {&Product::lhs, &Product::rhs}) {
        Product product =
            random_product({m, 21, 37, any_of(kLayouts), kBF16, kE4M3FN, {}, {kF32, 1, 0}});
        Array& data = (product.*side).data;
        data = random_array(data.dtype, {3, data.dims[0], data.dims[1]}, Values::kReal);
        (product.*side).index = array_of(kS32, {}, {index});
        check(product, level);
      }
    }
  }
}

}  // namespace
}  // namespace jax_fp8::test
