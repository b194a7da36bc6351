// The epilogue's steps, sides and results. Products are exact, so only the epilogue may round.
#include <cmath>

#include "epilogue.h"
#include "gemm/product.h"

namespace jax_fp8::test {
namespace {

Product exact_product(int64_t m, int64_t n) {
  return random_product(
      {m, n, 5, any_of(kLayouts), kE4M3FN, kE4M3FN, {kF32, 1, 0}, {kF32, 1, 0}, true});
}

LEVEL_TEST(sides_of_each_shape_and_type) {
  for (const auto& [m, n] : {std::pair<int64_t, int64_t>{1, 33},
                             {3, 270},
                             {41, 1},
                             {37, 3},
                             {19, 35},
                             {35, 19},
                             {7, 259}}) {
    for (const Shape& shape : {Shape{}, {n}, {1, n}, {m, 1}, {m, n}}) {
      for (const DType dtype : {kF32, kBF16, kF16, any_of(kFp8Types), kE8M0, kBool}) {
        Product product = exact_product(m, n);
        product.sides = {random_array(dtype, shape, Values::kReal)};
        product.epilogue = "add acc s0; out v0; absmax v0";
        const auto sum = [](float acc, const float* sides) { return acc + sides[0]; };
        product.outputs = {{any_of(kWideTypes), sum}, {any_of(kWideTypes), sum, true}};
        check(product, level);
      }
    }
  }
}

// Padding is zero, which this program would turn into the largest value.
LEVEL_TEST(absmax_ignores_padding) {
  for (const int64_t m : {1, 19}) {
    Product product = exact_product(m, 21);
    product.sides = {random_array(kF32, {m, 21}, Values::kReal)};
    product.constants = {1};
    product.epilogue = "div c0 s0; absmax v0";
    product.outputs = {{kF32, [](float, const float* sides) { return 1 / sides[0]; }, true}};
    check(product, level);
    product.sides[0].set(m * 21 - 1, NAN);
    check(product, level);
  }
}

LEVEL_TEST(the_largest_program_runs) {
  Product product = exact_product(9, 35);
  product.outputs.clear();
  for (int i = 0; i < kMaxSides; ++i) {
    product.sides.push_back(random_array(kBF16, {any_of({1, 9}), any_of({1, 35})}, Values::kReal));
  }
  for (int i = 0; i < kMaxConstants; ++i) product.constants.push_back(i + 1);
  for (int i = 0; i < kMaxSteps; ++i) {
    product.epilogue += "add " + (i ? "v" + std::to_string(i - 1) : "acc") +
                        (i % 2 ? " s" + std::to_string(i / 2 % kMaxSides)
                               : " c" + std::to_string(i / 2 % kMaxConstants)) +
                        ";";
  }
  for (int last = kMaxSteps - kMaxResults; last < kMaxSteps; ++last) {
    product.epilogue += "out v" + std::to_string(last) + ";";
    product.outputs.push_back({kF32, [last](float acc, const float* sides) {
                                 for (int i = 0; i <= last; ++i) {
                                   acc +=
                                       i % 2 ? sides[i / 2 % kMaxSides] : i / 2 % kMaxConstants + 1;
                                 }
                                 return acc;
                               }});
  }
  check(product, level);
}

// Every pair of the special values, then values of every size.
std::vector<Array> step_inputs() {
  constexpr double kSpecial[] = {0,   -0.0, 1,   -1,    INFINITY, -INFINITY, NAN,     0x1p-149,
                                 248, 464,  465, 61440, 65519,    65520,     0x1p-10, 0x1p-17};
  constexpr int64_t kCount = std::size(kSpecial), kSize = 2001;
  std::vector<Array> inputs;
  for (int side = 0; side < 3; ++side) {
    const Array values = random_array(kF32, {kSize}, Values::kReal);
    for (int64_t i = 0; i < kSize; ++i) {
      if (i % 2) values.set(i, std::ldexp(values.get(i), random_bits() % 32 - 24));
      if (i % 8 == 0) values.set_code(i, random_bits());
      if (i < kCount * kCount && side < 2) values.set(i, kSpecial[side ? i / kCount : i % kCount]);
    }
    inputs.push_back(values);
  }
  return inputs;
}

Array evaluate(const std::string& program, const std::vector<Array>& sides, DType result,
               const Level& level) {
  Product product = random_product({1, sides[0].size(), 1});
  product.sides = sides;
  product.epilogue = program;
  product.outputs = {{result}};
  const Request request = product.request();
  run(request, level);
  return request.results[0];
}

// NaN wins, and -0 is below +0.
double maximum(double a, double b) {
  return std::isnan(a) || a > b || (a == b && std::signbit(b)) ? a : b;
}

struct Step {
  const char* text;
  double (*expected)(double a, double b, double c);
};
#define STEP(text, expression)                                                                     \
  {text,                                                                                           \
   []([[maybe_unused]] double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { \
     return expression;                                                                            \
   }}

constexpr Step kExactSteps[] = {
    STEP("add s0 s1", a + b),
    STEP("sub s0 s1", a - b),
    STEP("mul s0 s1", (a * b)),
    STEP("div s0 s1", a / b),
    STEP("max s0 s1", maximum(a, b)),
    STEP("min s0 s1", -maximum(-a, -b)),
    STEP("eq s0 s1", a == b),
    STEP("ne s0 s1", a != b),
    STEP("lt s0 s1", a < b),
    STEP("le s0 s1", a <= b),
    STEP("select s0 s1 s2", a != 0 ? b : c),
    STEP("neg s0", -a),
    STEP("abs s0", std::abs(a)),
    STEP("sqrt s0", std::sqrt(a)),
    STEP("round_e4m3fn s0", rounded(kE4M3FN, a)),
    STEP("round_e5m2 s0", rounded(kE5M2, a)),
    STEP("round_e4m3fnuz s0", rounded(kE4M3FNUZ, a)),
    STEP("round_e5m2fnuz s0", rounded(kE5M2FNUZ, a)),
    STEP("round_e3m4 s0", rounded(kE3M4, a)),
    STEP("round_bf16 s0", rounded(kBF16, a)),
    STEP("round_f16 s0", rounded(kF16, a)),
};

constexpr Step kApproximateSteps[] = {
    STEP("pow s0 s1", std::pow(a, b)),
    STEP("exp s0", std::exp(a)),
    STEP("expm1 s0", std::expm1(a)),
    STEP("log s0", std::log(a)),
    STEP("log1p s0", std::log1p(a)),
    STEP("tanh s0", std::tanh(a)),
    STEP("logistic s0", 1 / (1 + std::exp(-a))),
    STEP("erf s0", std::erf(a)),
    STEP("erfc s0", std::erfc(a)),
    STEP("rsqrt s0", 1 / std::sqrt(a)),
};

#define COUNT(...) +1
static_assert(std::size(kExactSteps) + std::size(kApproximateSteps) == JAX_FP8_EPILOGUE_OPS(COUNT),
              "a step has no test");

void check_step(const Step& step, double relative, double absolute, const Level& level) {
  const std::vector<Array> in = step_inputs();
  const Array out = evaluate(step.text + std::string("; out v0"), in, kF32, level);
  for (int64_t i = 0; i < out.size(); ++i) {
    const double expected = rounded(kF32, step.expected(in[0].get(i), in[1].get(i), in[2].get(i)));
    const bool close = std::isfinite(expected) &&
                       std::abs(out.get(i) - expected) < relative * std::abs(expected) + absolute;
    CHECK(close || identical(out.get(i), expected), step.text, " of ", in[0].get(i), " and ",
          in[1].get(i), " is ", out.get(i), ", not ", expected);
  }
}

LEVEL_TEST(exact_steps) {
  for (const Step& step : kExactSteps) check_step(step, 0, 0, level);
}

// Within four units in the last place. Results near the smallest normal may flush to zero.
LEVEL_TEST(transcendental_steps) {
  for (const Step& step : kApproximateSteps) check_step(step, 4 * 0x1p-23, 0x1p-125, level);
}

LEVEL_TEST(results_are_plain_casts) {
  const std::vector<Array> in = step_inputs();
  for (const DType dtype :
       {kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ, kE3M4, kBF16, kF16, kF32, kBool}) {
    const Array out = evaluate("out s0", in, dtype, level);
    for (int64_t i = 0; i < out.size(); ++i) {
      CHECK(identical(out.get(i), rounded(dtype, in[0].get(i))), in[0].get(i), " as ",
            name_of(dtype), " is ", out.get(i));
    }
  }
}

}  // namespace
}  // namespace jax_fp8::test
