#include "gemm/product.h"

#include <algorithm>
#include <cmath>

namespace jax_fp8::test {
namespace {

// The axes that are neither contracted nor batch axes, after the `leading` ones.
Shape free_axes(const Operand& operand, int leading) {
  Shape axes;
  for (int64_t axis = leading; axis < std::ssize(operand.dims()); ++axis) {
    const auto names = [&](const Shape& list) {
      return std::count(list.begin(), list.end(), axis);
    };
    if (!names(operand.contracting) && !names(operand.batch)) axes.push_back(axis);
  }
  return axes;
}

Shape sizes_of(const Operand& operand, const Shape& axes) {
  Shape sizes;
  for (const int64_t axis : axes) sizes.push_back(operand.dims()[axis]);
  return sizes;
}

// The offset of each position over `axes`, which have `sizes` once they are broadcast.
std::vector<int64_t> offsets(const Shape& dims, const Shape& axes, const Shape& sizes) {
  std::vector<int64_t> all = {0};
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t stride = dims[axes[i]] == 1 ? 0 : Buffer{kOther, nullptr, dims}.stride(axes[i]);
    std::vector<int64_t> inner;
    for (const int64_t outer : all) {
      for (int64_t j = 0; j < sizes[i]; ++j) inner.push_back(outer + j * stride);
    }
    all.swap(inner);
  }
  return all;
}

// An operand's scaled values, as [batch][row][k].
struct Dequantized {
  int64_t batches, rows, k;
  std::vector<double> values;

  const double* row(int64_t batch, int64_t index) const {
    return values.data() + (batch * rows + index) * k;
  }
};

Dequantized dequantize(const Operand& operand, const Shape& batch_axes, const Shape& batch_sizes,
                       const Shape& free, bool rounds_to_bf16) {
  const Shape dims = operand.dims();
  const auto batches = offsets(dims, batch_axes, batch_sizes);
  const auto rows = offsets(dims, free, sizes_of(operand, free));
  const auto ks = offsets(dims, operand.contracting, sizes_of(operand, operand.contracting));
  const auto blocks = operand.scale.present() ? block_indices(dims, operand.block) : Shape();
  int64_t first = 0;
  if (operand.index.present()) {
    first = std::clamp<int64_t>(operand.index.get(0), 0, operand.data.dims[0] - 1) *
            operand.data.buffer().stride(0);
  }
  Dequantized out{std::ssize(batches), std::ssize(rows), std::ssize(ks), {}};
  for (const int64_t batch : batches) {
    for (const int64_t row : rows) {
      for (const int64_t k : ks) {
        double value = operand.data.get(first + batch + row + k);
        if (rounds_to_bf16) value = rounded(kBF16, value);
        if (operand.scale.present()) value *= operand.scale.get(blocks[batch + row + k]);
        out.values.push_back(value);
      }
    }
  }
  return out;
}

Shape batch_shape(const Product& p) {
  Shape sizes = sizes_of(p.lhs, p.lhs.batch);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 1) sizes[i] = p.rhs.dims()[p.rhs.batch[i]];
  }
  return sizes;
}

// Each row's group, or -1 past the last one.
std::vector<int64_t> groups_of_rows(const Array& sizes, int64_t rows) {
  std::vector<int64_t> groups;
  for (int64_t group = 0; group < sizes.size(); ++group) {
    for (int64_t i = 0; i < sizes.get(group) && std::ssize(groups) < rows; ++i) {
      groups.push_back(group);
    }
  }
  groups.resize(rows, -1);
  return groups;
}

struct Sum {
  double value = 0, bound = 0;
};

// A wide value may enter the sum as several bf16 terms.
int64_t terms_of(DType dtype) { return dtype == kF32 ? 3 : dtype == kF16 ? 2 : 1; }

std::vector<Sum> expected_sums(const Product& p) {
  const bool grouped = p.group_sizes.present(), rounds = p.precision == "BF16_BF16_F32";
  const Shape batch = batch_shape(p);
  const Dequantized lhs = dequantize(p.lhs, p.lhs.batch, batch, free_axes(p.lhs, 0), rounds);
  const Dequantized rhs =
      dequantize(p.rhs, grouped ? Shape{0} : p.rhs.batch, grouped ? p.group_sizes.dims : batch,
                 free_axes(p.rhs, grouped), rounds);
  const auto groups = grouped ? groups_of_rows(p.group_sizes, lhs.rows) : Shape();
  // A term is rounded by each addition, by its multiplication, and by each of the two scales.
  const int64_t terms = lhs.k * terms_of(p.lhs.data.dtype) * terms_of(p.rhs.data.dtype);
  const double error = p.exact ? 0 : relative_error(terms + 2);
  std::vector<Sum> sums;
  for (int64_t b = 0; b < lhs.batches; ++b) {
    for (int64_t i = 0; i < lhs.rows; ++i) {
      const int64_t matrix = grouped ? groups[i] : b;
      for (int64_t j = 0; j < rhs.rows; ++j) {
        double sum = 0, size = 0;
        for (int64_t k = 0; matrix >= 0 && k < lhs.k; ++k) {
          const double term = lhs.row(b, i)[k] * rhs.row(matrix, j)[k];
          sum += term;
          size += std::abs(term);
        }
        sums.push_back({sum, std::isfinite(sum) ? error * size : 0});
      }
    }
  }
  return sums;
}

void apply_epilogue(const Product& p, const Output& output, std::vector<Sum>& sums) {
  CHECK(p.exact);
  const Shape shape = p.shape();
  std::vector<std::vector<int64_t>> indices;
  for (const Array& side : p.sides) {
    Shape block(shape.size() - side.dims.size(), 0);
    for (const int64_t size : side.dims) block.push_back(size != 1);
    indices.push_back(block_indices(shape, block));
  }
  std::vector<float> sides(p.sides.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    for (size_t s = 0; s < sides.size(); ++s) sides[s] = p.sides[s].get(indices[s][i]);
    sums[i].value = output.value(sums[i].value, sides.data());
  }
}

Sum largest_magnitude(const std::vector<Sum>& sums) {
  Sum largest;
  for (const Sum& sum : sums) {
    if (std::isnan(sum.value)) return sum;
    largest = {std::max(largest.value, std::abs(sum.value)), std::max(largest.bound, sum.bound)};
  }
  return largest;
}

Operand random_matrix(DType dtype, int64_t rows, int64_t k, bool along_k, const Scaling& scaling,
                      bool exact) {
  const auto ordered = [&](int64_t a, int64_t b) { return along_k ? Shape{a, b} : Shape{b, a}; };
  Operand operand{random_array(dtype, ordered(rows, k), exact ? Values::kIntegers : Values::kReal),
                  {along_k}};
  if (scaling.dtype != kOther) {
    operand.add_scale(scaling.dtype, ordered(scaling.rows, scaling.k),
                      exact ? Values::kPowers : Values::kPositive);
  }
  return operand;
}

}  // namespace

void Operand::add_scale(DType dtype, const Shape& scale_block, Values values) {
  block = scale_block;
  scale = random_array(dtype, grid_of(dims(), block), values);
}

Shape Product::shape() const {
  Shape shape = batch_shape(*this);
  for (const int64_t size : sizes_of(lhs, free_axes(lhs, 0))) shape.push_back(size);
  for (const int64_t size : sizes_of(rhs, free_axes(rhs, group_sizes.present()))) {
    shape.push_back(size);
  }
  return shape;
}

Request Product::request() const {
  Request request{Target::kGemm};
  std::string roles;
  const auto add = [&](const std::string& role, const Array& array) {
    if (!array.present()) return;
    roles.append(roles.empty() ? "" : " ").append(role);
    request.operands.push_back(array);
  };
  for (const Operand* operand : {&lhs, &rhs}) {
    const std::string name = operand == &lhs ? "lhs" : "rhs";
    add(name, operand->data);
    add(name + "_scale", operand->scale);
    add(name + "_index", operand->index);
    request.attributes[name + "_contracting"] = operand->contracting;
    request.attributes[name + "_batch"] = operand->batch;
    if (operand->scale.present()) request.attributes[name + "_block"] = operand->block;
  }
  add("group_sizes", group_sizes);
  for (const Array& side : sides) add("side", side);
  request.attributes["operands"] = roles;
  request.attributes["precision"] = precision;
  request.attributes["epilogue"] = epilogue;
  request.attributes["constants"] = constants;
  for (const Output& output : outputs) {
    request.results.push_back(allocate(output.dtype, output.absmax ? Shape() : shape()));
  }
  return request;
}

Launches check(const Product& product, const Level& level) {
  const Request request = product.request();
  const Launches launches = run(request, level);
  const std::vector<Sum> sums = expected_sums(product);
  for (size_t r = 0; r < product.outputs.size(); ++r) {
    const Output& output = product.outputs[r];
    std::vector<Sum> expected = sums;
    if (output.value) apply_epilogue(product, output, expected);
    if (output.absmax) expected = {largest_magnitude(expected)};
    CHECK(request.results[r].size() == std::ssize(expected));
    for (size_t i = 0; i < expected.size(); ++i) {
      const double got = request.results[r].get(i), value = expected[i].value;
      // Rounding is monotonic, so a narrow result lies between the rounded ends.
      const double low = rounded(output.dtype, value - expected[i].bound);
      const double high = rounded(output.dtype, value + expected[i].bound);
      CHECK(std::isnan(low) ? std::isnan(got) : low <= got && got <= high, "element ", i,
            " of result ", r, " is ", got, ", not ", value, " within ", expected[i].bound, ", in ",
            request);
    }
  }
  return launches;
}

Product random_product(const Matrices& c) {
  return {random_matrix(c.lhs, c.m, c.k, c.layout.lhs_along_k, c.lhs_scale, c.exact),
          random_matrix(c.rhs, c.n, c.k, c.layout.rhs_along_k, c.rhs_scale, c.exact), c.exact};
}

}  // namespace jax_fp8::test
