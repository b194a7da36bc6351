// Quantizing and multiplying along groups of rows, against calls on each group's rows alone.
#include <algorithm>

#include "gemm/product.h"
#include "quantize/conversion.h"

namespace jax_fp8::test {
namespace {

struct Groups {
  int64_t rows;
  std::vector<double> sizes;

  Array given() const { return array_of(kS32, {std::ssize(sizes)}, sizes); }
  int64_t first(int64_t group) const {
    int64_t row = 0;
    for (int64_t g = 0; g < group; ++g) row = std::min<int64_t>(rows, row + std::max(0., sizes[g]));
    return row;
  }
  int64_t count(int64_t group) const { return first(group + 1) - first(group); }
  int64_t first_scale(int64_t group, int64_t block) const {
    return group + (block ? first(group) / block : 0);
  }
  Shape scale_dims(int64_t columns, const Shape& block) const {
    return {std::ssize(sizes) + (block[0] ? rows / block[0] : 0),
            grid_of({columns}, {block[1]})[0]};
  }
};

// Empty groups, rows past the last group, and sizes that must be clamped.
const Groups kGroups[] = {{70, {33, 0, 1, 36}}, {150, {0, 129, 7}}, {40, {-3, 25, 99, 5}},
                          {5, {0, 0}},          {0, {0}},           {9, {}}};
const Shape kBlocks[] = {{0, 0}, {0, 1}, {32, 1}, {128, 1}, {16, 8}, {1, 0}};

Array rows_of(const Array& matrix, int64_t first, int64_t count) {
  const Array part = allocate(matrix.dtype, {count, matrix.dims[1]});
  const int64_t offset = first * matrix.dims[1];
  for (int64_t i = 0; i < part.size(); ++i) part.set_code(i, matrix.code(offset + i));
  return part;
}

LEVEL_TEST(each_group_is_quantized_alone) {
  for (const Groups& groups : kGroups) {
    for (const Shape& block : kBlocks) {
      const DType fp8 = any_of(kFp8Types), scale = any_of(kScaleTypes);
      const int64_t columns = any_of({1, 17, 67});
      const Array x = random_array(any_of(kWideTypes), {groups.rows, columns}, Values::kReal);
      const Array codes = allocate(fp8, x.dims);
      const Array scales = allocate(scale, groups.scale_dims(columns, block));
      Request request{Target::kQuantize, {x, groups.given()}, {codes, scales}};
      request.attributes["block"] = block;
      run(request, level);

      for (int64_t group = 0; group < std::ssize(groups.sizes); ++group) {
        const int64_t first = groups.first(group), count = groups.count(group);
        if (count == 0) continue;
        const Request alone =
            Conversion{rows_of(x, first, count), fp8, block, false, scale}.request();
        run(alone, level);
        const Array own_scales =
            rows_of(scales, groups.first_scale(group, block[0]), alone.results[1].dims[0]);
        CHECK(same_bits(rows_of(codes, first, count), alone.results[0]), group, " of ", request);
        CHECK(same_bits(own_scales, alone.results[1]), group, " of ", request);
      }
      for (int64_t i = groups.first(std::ssize(groups.sizes)) * columns; i < codes.size(); ++i) {
        CHECK(codes.code(i) == 0, "element ", i, " is past the last group, in ", request);
      }
    }
  }
}

Operand random_rows(const Groups& groups, int64_t columns, const Shape& block) {
  const Array data = random_array(any_of(kFp8Types), {groups.rows, columns}, Values::kIntegers);
  const Array scale = random_array(kF32, groups.scale_dims(columns, block), Values::kPowers);
  return {data, {0}, {}, scale, block};
}

Operand group_of(const Operand& x, const Groups& groups, int64_t group) {
  const Array data = rows_of(x.data, groups.first(group), groups.count(group));
  const int64_t scale_rows = grid_of(data.dims, x.block)[0];
  return {
      data, {0}, {}, rows_of(x.scale, groups.first_scale(group, x.block[0]), scale_rows), x.block};
}

LEVEL_TEST(each_group_is_multiplied_alone) {
  for (const Groups& groups : kGroups) {
    for (const Shape& block : kBlocks) {
      const int64_t m = any_of({1, 3, 19, 50}), n = any_of({1, 17, 67});
      Product product{random_rows(groups, m, block), random_rows(groups, n, any_of(kBlocks))};
      Request request = product.request();
      request.operands.push_back(groups.given());
      std::get<std::string>(request.attributes["operands"]) += " group_sizes";
      request.results = {allocate(kF32, {std::ssize(groups.sizes), m, n})};
      run(request, level);

      // The sums are exact, so they are the same in any order.
      for (int64_t group = 0; group < std::ssize(groups.sizes); ++group) {
        const Request alone =
            Product{group_of(product.lhs, groups, group), group_of(product.rhs, groups, group)}
                .request();
        run(alone, level);
        for (int64_t i = 0; i < m * n; ++i) {
          const double expected = groups.count(group) ? alone.results[0].get(i) : 0;
          CHECK(request.results[0].get(group * m * n + i) == expected, "element ", i, " of group ",
                group, " in ", request);
        }
      }
    }
  }
}

}  // namespace
}  // namespace jax_fp8::test
