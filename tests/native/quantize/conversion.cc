#include "quantize/conversion.h"

#include <algorithm>
#include <cmath>

namespace jax_fp8::test {
namespace {

// For each element of the input, its index in the output.
std::vector<int64_t> destinations(const Conversion& c) {
  std::vector<int64_t> indices(c.input.size());
  const int64_t rows = c.transposed ? c.input.dims.end()[-2] : 1;
  const int64_t cols = c.transposed ? c.input.dims.back() : 1;
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    indices[i] = i - i % (rows * cols) + i % cols * rows + i / cols % rows;
  }
  return indices;
}

double scale_for(double absmax, DType fp8, DType dtype) {
  if (!std::isfinite(absmax)) return NAN;
  double scale = std::max(rounded(kF32, absmax * rounded(kF32, 1 / largest_of(fp8))), 0x1p-126);
  if (dtype == kF16) scale = std::min(scale, largest_of(kF16));
  const uint32_t nearest = code_of(dtype, scale);
  return value_of(dtype, nearest + (value_of(dtype, nearest) < scale));
}

double quantized(double value, double scale, const Conversion& c) {
  const double scaled = rounded(kF32, value * rounded(kF32, 1 / scale));
  if (std::isnan(scaled) || (std::isinf(value) && !c.clips)) return NAN;
  return rounded(c.to, std::clamp(scaled, -largest_of(c.to), largest_of(c.to)));
}

}  // namespace

Shape Conversion::output_dims() const {
  Shape dims = input.dims;
  if (transposed) std::swap(dims.end()[-2], dims.back());
  return dims;
}

void Conversion::give_scale(DType dtype, Values values) {
  given_scale = random_array(dtype, grid_of(fp8_dims(), block), values);
}

Request Conversion::request() const {
  Request request{Target::kQuantize, {input}, {allocate(to, output_dims())}};
  if (given_scale.present()) request.operands.push_back(given_scale);
  if (computed_scale != kOther) {
    request.results.push_back(allocate(computed_scale, grid_of(fp8_dims(), block)));
  }
  if (given_scale.present() || computed_scale != kOther) request.attributes["block"] = block;
  request.attributes["transposed"] = int64_t{transposed};
  request.attributes["clips"] = int64_t{clips};
  return request;
}

void check(const Conversion& c, const Level& level) {
  const Request request = c.request();
  const bool quantizing = is_fp8(c.to), computes = c.computed_scale != kOther;
  // Large blocks take a reduction first.
  const Launches launches = run(request, level) & ~(computes ? just(Kernel::kReduce) : 0);
  const Kernel kernel = quantizing ? Kernel::kQuantize : Kernel::kDequantize;
  CHECK(launches == (c.input.size() ? just(kernel) : 0), request);

  const Array& scales = computes ? request.results[1] : c.given_scale;
  const auto to = destinations(c);
  const auto blocks = scales.present() ? block_indices(c.fp8_dims(), c.block) : Shape();
  if (computes) {
    std::vector<double> absmax(scales.size());
    for (size_t i = 0; i < to.size(); ++i) {
      const double size = std::abs(c.input.get(i));
      double& largest = absmax[blocks[to[i]]];
      largest = std::isnan(size) ? INFINITY : std::max(largest, size);
    }
    for (size_t i = 0; i < absmax.size(); ++i) {
      const double expected = scale_for(absmax[i], c.to, scales.dtype);
      CHECK(identical(scales.get(i), expected), "scale ", i, " is ", scales.get(i), ", not ",
            expected, ", in ", request);
    }
  }
  for (size_t i = 0; i < to.size(); ++i) {
    const double value = c.input.get(i), got = request.results[0].get(to[i]);
    const double scale = scales.present() ? scales.get(blocks[quantizing ? to[i] : i]) : 1;
    const double expected =
        quantizing ? quantized(value, scale, c) : rounded(c.to, rounded(kF32, value * scale));
    CHECK(identical(got, expected), "element ", i, ", ", value, " with scale ", scale, ", gives ",
          got, ", not ", expected, ", in ", request);
  }
}

}  // namespace jax_fp8::test
