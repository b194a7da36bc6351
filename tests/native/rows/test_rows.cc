// Programs over rows, against the same steps in double precision.
#include <cmath>

#include "runtime/shared_work.h"
#include "runtime/thread_pool.h"

namespace jax_fp8::test {
namespace {

Request rows(const std::string& program, const std::vector<Array>& operands, const Shape& shape) {
  Request request{Target::kRows, operands, {allocate(kF32, shape)}};
  request.attributes["program"] = program;
  request.attributes["constants"] = std::vector<float>{float(shape.back()), 0.5};
  return request;
}

Request layer_norm(int64_t count, int64_t width) {
  return rows(
      "sum s0; div v0 c0; sub s0 v1; mul v2 v2; sum v3; div v4 c0; add v5 c1; rsqrt v6; "
      "mul v2 v7; mul v8 s1; add v9 s2; out v10",
      {random_array(kBF16, {count, width}, Values::kReal),
       random_array(kF16, {1, width}, Values::kReal),
       random_array(kF32, {count, 1}, Values::kReal)},
      {count, width});
}

LEVEL_TEST(a_norm_of_every_width) {
  for (const int64_t width : {1, 2, 31, 32, 33, 70, 1025}) {
    for (const int64_t count : {0, 1, 35}) {
      const Request request = layer_norm(count, width);
      CHECK(run(request, level) == (count ? just(Kernel::kRows) : 0));
      const Array &x = request.operands[0], &gain = request.operands[1];
      for (int64_t i = 0; i < count; ++i) {
        double mean = 0, variance = 0;
        for (int64_t j = 0; j < width; ++j) mean += x.get(i * width + j) / width;
        for (int64_t j = 0; j < width; ++j) variance += std::pow(x.get(i * width + j) - mean, 2);
        for (int64_t j = 0; j < width; ++j) {
          const double normed = (x.get(i * width + j) - mean) / std::sqrt(variance / width + 0.5);
          const double expected = normed * gain.get(j) + request.operands[2].get(i);
          CHECK(std::abs(request.results[0].get(i * width + j) - expected) < 1e-5, request);
        }
      }
    }
  }
}

// The first 2 * half columns turn, by tables that the heads share, and three more pass through.
LEVEL_TEST(a_partial_rotary_step) {
  for (const int64_t half : {1, 5, 32, 48}) {
    const int64_t tokens = 9, heads = 5, width = 2 * half + 3;
    const Array x = random_array(kBF16, {tokens, heads, width}, Values::kIntegers);
    const Array cos = random_array(kF32, {tokens, 1, half}, Values::kIntegers);
    const Array sin = random_array(kF32, {tokens, 1, half}, Values::kIntegers);
    const std::string a = std::to_string(half), b = std::to_string(2 * half);
    const Request request =
        rows("slice s0 0 " + a + "; slice s0 " + a + " " + b + "; slice s0 " + b + " " +
                 std::to_string(width) +
                 "; mul v0 s1; mul v1 s2; sub v3 v4; mul v1 s1; mul v0 s2; add v6 v7; "
                 "join v5 v8; join v9 v2; out v10",
             {x, cos, sin}, x.dims);
    run(request, level);
    for (int64_t i = 0; i < x.size(); ++i) {
      const int64_t col = i % width, angle = i / width / heads * half + col % half;
      double expected = x.get(i);
      if (col < 2 * half) {
        const double other = col < half ? -x.get(i + half) : x.get(i - half);
        expected = x.get(i) * cos.get(angle) + other * sin.get(angle);
      }
      CHECK(request.results[0].get(i) == expected, "element ", i, " of ", request);
    }
  }
}

LEVEL_TEST(same_bits_on_any_number_of_threads) {
  const Request request = layer_norm(1200, 70);
  TestPool pool(64, Helpers::kAlongside);
  CHECK(same_results(solved(request, level, pool), solved(request, level)));
  CHECK(pool.scheduled() > 0);
}

TEST(refusals) {
  const Array x{kF32, {2, 6}}, column{kF32, {2, 1}};
  const auto check = [](const Request& request, const char* reason) {
    CHECK(refusal(request).find(reason) != std::string::npos, "got '", refusal(request), "'");
  };
  CHECK(refusal(rows("add s0 s1; out v0", {x, column}, {2, 6})).empty());
  check(rows("out acc", {x}, {2, 6}), "there is no product");
  check(rows("sum s0", {x}, {2, 6}), "must have one 'out'");
  check(rows("sum s0; out v0", {x}, {2, 6}), "gives rows of 1");
  check(rows("slice s0 2 7; out v0", {x}, {2, 5}), "no slice from 2 to 7");
  check(rows("slice s0 -1 4; out v0", {x}, {2, 5}), "no slice from -1");
  check(rows("slice s0 2; out v0", {x}, {2, 5}), "two whole numbers");
  check(rows("slice s0 0 3; add s0 v0; out v1", {x}, {2, 6}), "rows of 6 and of 3");
  check(rows("mean s0; out v0", {x}, {2, 1}), "unknown epilogue step 'mean'");
  check(rows("out s0", {x}, {3, 6}), "do not broadcast");
  check(rows("out s0", {{kE4M3FN, {2, 6}}}, {2, 6}), "must be bf16, f16 or f32");
  check(rows("out s0", {{kF32, {1, 16385}}}, {1, 16385}), "rows of 1 to 16384");
  check(rows("join s0 s0; out v0", {{kF32, {1, 9000}}}, {1, 18000}), "past the limit");
}

}  // namespace
}  // namespace jax_fp8::test
