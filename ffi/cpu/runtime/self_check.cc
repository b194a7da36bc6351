// Operands are small integers and scales are powers of two, so a sum is exact in any order and the
// two levels must agree exactly.
#include "cpu/runtime/self_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "cpu/runtime/infinities.h"
#include "cpu/runtime/launches.h"
#include "cpu/runtime/trial.h"

namespace jax_fp8::cpu {
namespace {

using enum DType;
using Array = Trial::Array;
using Shape = Trial::Shape;

std::vector<DType> fp8_types() {
  std::vector<DType> types;
  for (const ElementType& type : kElementTypes) {
    if (is_fp8(type.dtype)) types.push_back(type.dtype);
  }
  return types;
}

// Rows that reach a stream kernel and the blocked ones at every level. Each level takes one of the
// other two counts of f32 rows to its staged kernel.
constexpr int64_t kFew = 1, kSome = 6, kMore = 9, kMany = 27;
// AMX stages those too, and takes only this many to its blocked kernel.
constexpr int64_t kMost = kMaxTiledColumns + 1;
// The columns and the depth of a weight that has every code.
constexpr int64_t kCodes = 256, kCodeDepth = 67;

// A block size of 0 is the whole axis.
struct Scaling {
  DType dtype;
  int64_t rows, k;
};
constexpr Scaling kOneScale{kF32, 0, 0}, kRowScales{kBF16, 1, 0}, kBlocks{kF32, 16, 128},
    kMx{kE8M0, 1, kMxRun}, kNv{kF32, 1, kNvRun};

// The first difference ends the check.
class Checker {
 public:
  Checker(const Kernels& kernels, const Kernels& reference)
      : kernels_(kernels), reference_(reference) {
    launches_are_uncounted = true;
  }
  ~Checker() { launches_are_uncounted = false; }

  std::string run() {
    check_codes();
    check_scales();
    check_tails();
    check_formats();
    check_groups();
    check_epilogues();
    check_rows();
    check_reductions();
    check_conversions();
    check_attention();
    return failure_;
  }

 private:
  void check(const Trial& trial) {
    if (failure_.empty()) failure_ = trial.difference(kernels_, reference_);
  }

  Array any_of(std::initializer_list<float> choices, DType dtype, Shape dims) {
    Array array(dtype, std::move(dims));
    // Drawing every element would take longer than the kernels do. A prime period meets no stride.
    constexpr int64_t kPeriod = 509;
    std::vector<float> values(std::min(kPeriod, array.size()));
    for (float& value : values) value = choices.begin()[random_() % choices.size()];
    reference_.narrow(values.data(), std::ssize(values), dtype, array.bytes.data());
    const size_t period = kPeriod * size_of(dtype), size = array.bytes.size();
    for (size_t at = period; at < size; at += period) {
      std::memcpy(&array.bytes[at], array.bytes.data(), std::min(period, size - at));
    }
    return array;
  }
  Array integers(DType dtype, Shape dims) {
    return any_of({-7, -3, -2, -1, 1, 2, 4, 5}, dtype, std::move(dims));
  }

  Trial product(int64_t m, int64_t n, int64_t k, DType lhs, DType rhs, bool along_k) {
    return {"jax_fp8_gemm",
            {integers(lhs, {m, k}), integers(rhs, along_k ? Shape{n, k} : Shape{k, n})},
            {Array(kF32, {m, n})},
            {{"operands", "lhs rhs"},
             {"lhs_contracting", Shape{1}},
             {"rhs_contracting", Shape{along_k}}}};
  }

  static void add_operand(Trial& trial, const std::string& role, Array array) {
    std::get<std::string>(trial.attributes["operands"]).append(" ").append(role);
    trial.operands.push_back(std::move(array));
  }

  static Shape grid_of(const Shape& dims, const Shape& block) {
    Shape grid;
    for (size_t i = 0; i < dims.size(); ++i)
      grid.push_back(block[i] ? ceil_div(dims[i], block[i]) : 1);
    return grid;
  }

  void add_scale(Trial& trial, const std::string& side, Scaling scaling, bool along_k) {
    const Shape block = along_k ? Shape{scaling.rows, scaling.k} : Shape{scaling.k, scaling.rows};
    const Shape grid = grid_of(trial.operands[side == "rhs"].dims, block);
    trial.attributes[side + "_block"] = block;
    add_operand(trial, side + "_scale", any_of({0.5, 1, 2}, scaling.dtype, grid));
  }

  // Each column of the result sees one code among zeros: NaN, infinities and subnormals too.
  void check_codes() {
    for (const DType format : fp8_types()) {
      for (const bool along_k : {true, false}) {
        const Array codes = one_code_each(format, along_k, !has_rare_infinities(format));
        for (const auto& [m, wide] : {std::pair{kFew, kBF16},
                                      {kFew, kF32},
                                      {kSome, kF32},
                                      {kSome, kBF16},
                                      {kMost, kBF16}}) {
          check_product_with(codes, m, wide, along_k);
        }
      }
    }
    // These send the whole product to another kernel, and so are tried apart.
    check_product_with(one_code_each(kE3M4, true, true), kSome, kF32, true);
  }

  static Array one_code_each(DType format, bool along_k, bool with_infinities) {
    Array codes(format, along_k ? Shape{kCodes, kCodeDepth} : Shape{kCodeDepth, kCodes});
    for (int64_t code = 0; code < kCodes; ++code) {
      const int64_t k = code % kCodeDepth;
      if (with_infinities || !std::isinf(decode(format, code)))
        codes.bytes[along_k ? code * kCodeDepth + k : k * kCodes + code] = code;
    }
    return codes;
  }

  void check_product_with(const Array& codes, int64_t m, DType wide, bool along_k) {
    Trial trial = product(m, 0, kCodeDepth, wide, codes.dtype, along_k);
    trial.operands[1] = codes;
    trial.results = {Array(kF32, {m, kCodes})};
    check(trial);
  }

  // K ends in a part of a block. In the last two it is longer than any level's slice.
  void check_scales() {
    for (const Scaling scaling : {kOneScale, kRowScales, kBlocks, kMx, kNv}) {
      for (const bool along_k : {true, false}) {
        for (const auto& [m, lhs] : {std::pair{kFew, kBF16},
                                     {kFew, kF32},
                                     {kSome, kBF16},
                                     {kMore, kF32},
                                     {kMany, kE4M3FN}}) {
          Trial trial = product(m, 35, 270, lhs, kE4M3FN, along_k);
          add_scale(trial, "rhs", scaling, along_k);
          if (is_fp8(lhs)) add_scale(trial, "lhs", {scaling.dtype, 1, scaling.k}, true);
          check(trial);
        }
        // f32 by e5m2 stays in f32 at every level.
        Trial in_f32 = product(kMany, 35, 270, kF32, kE5M2, along_k);
        add_scale(in_f32, "rhs", scaling, along_k);
        check(in_f32);
      }
    }
    check(product(33, 33, 1060, kBF16, kE4M3FN, true));
    check(product(33, 33, 1060, kBF16, kE4M3FN, false));
    check(product(kMany, 13, 1060, kF32, kE5M2, true));
  }

  // Each count of rows has its own code in a stream kernel and in a register tile.
  void check_tails() {
    for (const DType wide : {kBF16, kF32}) {
      for (int64_t m = 1; m <= 12; ++m) {
        check(product(m, 70, 70 + m, wide, kE4M3FN, true));
        check(product(12 + m, 30, 70, wide, kE4M3FN, true));
        check(product(m, 110 + m, 21, wide, kE4M3FN, false));
        check(product(40, 40 + m, 33, wide, kE5M2, true));
      }
    }
  }

  void check_formats() {
    for (const int64_t m : {kFew, kSome, kMany}) {
      for (const bool along_k : {true, false}) {
        check(product(m, 37, 75, kF16, kBF16, along_k));
        // More bits than one bf16 term has, and a value past kSubnormalStreamLimit.
        Trial trial = product(m, 37, 75, kF32, kE4M3FN, along_k);
        trial.operands[0] = any_of({-2049, 1, 3075}, kF32, {m, 75});
        reference_.narrow(&kSubnormalStreamLimit, 1, kF32, trial.operands[0].bytes.data());
        check(trial);
      }
    }
  }

  void check_groups() {
    constexpr int32_t kSizes[] = {kFew, 0, kSome, kMany};
    Trial trial = product(38, 37, 70, kBF16, kE4M3FN, true);
    trial.operands[1] = integers(kE4M3FN, {4, 37, 70});
    trial.attributes["rhs_contracting"] = Shape{2};
    add_operand(trial, "rhs_scale", any_of({0.5, 1, 2}, kF32, {4, 37, 1}));
    Array sizes(kS32, {4});
    std::memcpy(sizes.bytes.data(), kSizes, sizeof kSizes);
    add_operand(trial, "group_sizes", sizes);
    check(trial);
  }

  void check_epilogues() {
    Trial trial = product(3, 37, 4, kBF16, kE4M3FN, true);
    add_operand(trial, "side", any_of({-1.75, 0, 0.3125, 3, kNaN}, kF32, {3, 37}));
    add_operand(trial, "side", integers(kBF16, {37}));
    Trial outputs = trial;
    outputs.attributes["epilogue"] = "add acc s1; out v0; out v0; out v0; absmax v0";
    outputs.results = {Array(kBF16, {3, 37}), Array(kF16, {3, 37}), Array(kE4M3FN, {3, 37}),
                       Array(kF32, {})};
    check(outputs);
    // Some levels fuse the multiply-adds of a polynomial.
    trial.tolerance = 1e-5;
    const std::string inputs[] = {"", " s0", " s0 s1", " s0 s1 acc"};
#define X(op, name, arity)                                          \
  trial.attributes["epilogue"] = name + inputs[arity] + "; out v0"; \
  check(trial);
    JAX_FP8_EPILOGUE_OPS(X)
#undef X
  }

  void check_rows() {
    check({"jax_fp8_rows",
           {integers(kBF16, {5, 70})},
           {Array(kF32, {5, 70})},
           {{"program", "mul s0 s0; sum v0; sub s0 v1; out v2"}}});
  }

  void check_reductions() {
    for (const DType dtype : {kE4M3FN, kE5M2FNUZ, kE3M4, kBF16, kF16}) {
      Array input = integers(dtype, {9, 150});
      reference_.narrow(&kNaN, 1, dtype, advance(input.bytes.data(), dtype, 301));
      for (const Shape& block : {Shape{1, 0}, {0, 1}, {1, 6}}) {
        const Shape grid = grid_of(input.dims, block);
        check({"jax_fp8_reduce", {input}, {Array(kF32, grid)}, {{"op", "sum"}, {"block", block}}});
        check({"jax_fp8_reduce",
               {input},
               {Array(dtype, grid), Array(dtype, grid)},
               {{"op", "minmax"}, {"block", block}}});
      }
    }
  }

  void check_conversions() {
    for (const DType format : fp8_types()) {
      for (const auto& [wide, scale] : {std::pair{kBF16, kF32}, {kF32, kE8M0}, {kF16, kF16}}) {
        Array input = any_of({-300, -0.001, 0, 0.01, 0.3, 1.1, 17, 99}, wide, {19, 45});
        reference_.narrow(&kNaN, 1, wide, input.bytes.data());
        const bool transposed = wide == kF32;
        const Shape dims = transposed ? Shape{45, 19} : input.dims, block = {1, 32};
        check({"jax_fp8_quantize",
               {input},
               {Array(format, dims), Array(scale, grid_of(dims, block))},
               {{"block", block}, {"transposed", int64_t{transposed}}}});
        check({"jax_fp8_quantize",
               {integers(format, dims), any_of({0.5, 1, 2}, scale, grid_of(dims, block))},
               {Array(wide, dims)},
               {{"block", block}}});
      }
    }
  }

  Trial attention(int64_t rows, int64_t length, int64_t depth, DType dtype) {
    // Positive values keep the result far from zero, so that a relative tolerance can be tight.
    return {"jax_fp8_attention",
            {any_of({-0.25, 0.125, 0.5}, kF32, {rows, depth}), integers(dtype, {1, length, depth}),
             any_of({1, 2, 3, 7}, dtype, {1, length, depth})},
            {Array(kF32, {rows, depth})},
            {{"operands", "query key value"}},
            1e-5};
  }

  // Three pages of a pool of four. One entry names none.
  Trial paged_attention(int64_t rows) {
    Trial trial = attention(rows, 4 * 6, 70, kE4M3FN);
    Array table(kS32, {1, 3});
    constexpr int32_t kEntries[] = {3, 9, 1};
    std::memcpy(table.bytes.data(), kEntries, sizeof kEntries);
    for (const std::string name : {"key", "value"}) {
      trial.operands[name == "key" ? 1 : 2].dims = {4, 1, 6, 70};
      add_operand(trial, name + "_scale", any_of({0.5, 1, 2}, kF32, {4, 1, 6, 1}));
      add_operand(trial, name + "_pages", table);
    }
    trial.attributes["value_stray"] = "zeros";
    return trial;
  }

  void check_attention() {
    // The softmax of one key is one, and so the result is each code's value.
    for (const DType format : fp8_types()) {
      Trial codes = attention(1, 1, 256, format);
      std::iota(codes.operands[2].bytes.begin(), codes.operands[2].bytes.end(), 0);
      check(codes);
    }
    for (int64_t rows = 1; rows <= 4; ++rows) check(attention(rows, 7, 101, kE4M3FN));
    // Deep enough for AMX.
    for (const DType format : {kE4M3FN, kE3M4}) check(attention(17, 45, 70, format));
    for (const DType format : {kE3M4, kBF16}) {
      Trial in_bf16 = attention(17, 45, 70, format);
      in_bf16.operands[0] = any_of({-0.25, 0.125, 0.5}, kBF16, {17, 70});
      in_bf16.attributes["bf16_weights"] = 1;
      in_bf16.tolerance = 0x1p-8;
      check(in_bf16);
    }
    for (const DType wide : {kBF16, kF16, kF32}) check(attention(2, 7, 70, wide));
    for (const int64_t rows : {2, 9}) {
      Trial masked = attention(rows, 300, 5, kE4M3FN);
      add_operand(masked, "key_scale", any_of({0.5, 1, 2}, kF32, {1, 300, 1}));
      add_operand(masked, "value_scale", any_of({0.5, 1, 2}, kF32, {1, 300, 1}));
      add_operand(masked, "bias", integers(kBF16, {1, 300}));
      for (const Shape& dims : {Shape{rows, 1}, {1, 300}}) {
        Array positions(kS32, dims);
        for (int32_t i = 0; i < positions.size(); ++i) std::memcpy(&positions.bytes[4 * i], &i, 4);
        add_operand(masked, "mask", positions);
      }
      // One value is NaN, and hidden.
      Array truths = any_of({1}, kBool, {1, 300});
      truths.bytes[40] = 0;
      reference_.narrow(&kNaN, 1, kE4M3FN, &masked.operands[2].bytes[40 * 5]);
      add_operand(masked, "mask", truths);
      masked.attributes["conditions"] =
          "sub m0 m1; abs v0; add m0 m0; lt v2 v1; eq m0 m1; or v3 v4; "
          "le m1 v2; ne m1 v2; and v6 v7; not v8; and v5 m2";
      masked.attributes["scores"] =
          "min c1; max c3; tanh; mul c0; add b0; penalty v9 c1; where v10 c2";
      masked.attributes["constants"] = std::vector<float>{2, 3, -1e30f, -1};
      check(masked);
      check(paged_attention(rows));
    }
  }

  const Kernels &kernels_, &reference_;
  std::minstd_rand random_;
  std::string failure_;
};

}  // namespace

std::string self_check(const Kernels& kernels, const Kernels& reference) {
  return Checker(kernels, reference).run();
}

}  // namespace jax_fp8::cpu
