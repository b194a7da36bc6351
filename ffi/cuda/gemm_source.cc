#include "cuda/gemm_source.h"
#include "cuda/targets.h"

#include <algorithm>

namespace jax_fp8::cuda {
namespace {

// A wave of tiles then covers about as many rows as columns, which is the least to read.
constexpr int kBandRows = 2048;

struct StepInfo {
  const char* name;
  int inputs;
};
constexpr StepInfo kSteps[] = {
#define X(op, name, arity) {name, arity},
    JAX_FP8_EPILOGUE_OPS(X)
#undef X
};

std::string element_offset(const MappedArray& array) {
  return text(offset_expression(array.batch, "batch"), " + ", offset_expression(array.rows, "row"),
              " + ", offset_expression(array.cols, "col"));
}

void write_operand(Source& out, const char* name, const char* field, const GemmOperand& operand,
                   bool has_product) {
  // With no product the scale may be empty, and is never read.
  const bool scaled = operand.scale.present() && has_product;
  out.line("struct ", name, " {");
  out.type("kType", operand.dtype);
  out.type("kScaleType", scaled ? operand.scale.dtype : DType::kF32);
  out.flag("kScalesPartialSums", scaled && scale_run(operand) != 0);
  out.flag("kScalesWholeSum", scaled && scale_run(operand) == 0);
  out.offset("kScaleRows", operand.scale.rows.run());  // That share a scale; 0 if all do.
  out.offset("kRowStride", operand.row_stride);
  out.offset("kKStride", operand.k_stride);
  out.offset("kStackSize", operand.stack.size);
  out.offset("kStackStride", operand.stack.stride);
  out.line("static DEVICE const OperandPointers& pointers(const Arguments& args) { return args.",
           field, "; }");
  out.line("static DEVICE i64 batch_offset(u32 batch) { return ",
           offset_expression(operand.batch, "batch"), "; }");
  out.line("static DEVICE i64 scale_offset(u32 batch, u32 row, u32 col) { return ",
           element_offset(operand.scale), "; }");
  out.line("};");
}

void write_epilogue(Source& out, const GemmProblem& problem) {
  const Epilogue& program = problem.epilogue;
  out.integer("kResults", program.results.size());
  out.line("DEVICE void epilogue(const Arguments& args, u32 batch, u32 row, u32 col, float v0,");
  out.line("                     float (&results)[kResults]) {");
  int defined = 0;
  const auto define = [&](const auto&... parts) {
    out.line("  const float v", ++defined, " = ", parts..., ";");
  };
  for (const MappedArray& side : problem.sides) {
    define(text("load_value<", type_literal(side.dtype), ">(args.sides[", defined, "], ",
                element_offset(side), ")"));
  }
  for (float constant : program.constants) define("as_float(", bits_of(constant), "u)");
  for (const Epilogue::Step& step : program.steps) {
    const StepInfo& info = kSteps[static_cast<int>(step.op)];
    std::string inputs;
    for (int i = 0; i < info.inputs; ++i) inputs += text(i ? ", v" : "v", int{step.inputs[i]});
    define("step::", info.name, "(", inputs, ")");
  }
  for (size_t i = 0; i < program.results.size(); ++i) {
    out.line("  results[", i, "] = v", int{program.results[i].value}, ";");
  }
  out.line("}");
}

void write_results(Source& out, const GemmProblem& problem) {
  int64_t run = std::gcd(problem.n, 8);
  out.line("template <int> struct Result;");
  for (size_t i = 0; i < problem.results.size(); ++i) {
    const MappedArray& result = problem.results[i];
    run = std::gcd(run, std::gcd(common_stride(result.batch), common_stride(result.rows)));
    out.line("template <> struct Result<", i, "> {");
    out.type("kType", result.dtype);
    out.flag("kAbsMax", problem.epilogue.results[i].absmax);
    out.line("static DEVICE i64 offset(u32 batch, u32 row, u32 col) { return ",
             element_offset(result), "; }");
    out.line("};");
  }
  out.integer("kResultRun", run);  // So many neighbouring columns can be one aligned store.
}

}  // namespace

Tiling tile(const GemmProblem& problem, int tile_m, int tile_n) {
  Tiling tiling{tile_m, tile_n, ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n), 0};
  // The end of each group can cut one tile in two.
  if (problem.grouped) tiling.rows = std::min(tiling.rows + problem.batch, problem.m);
  tiling.count = (problem.grouped ? 1 : problem.batch) * tiling.rows * tiling.cols;
  return tiling;
}

int64_t typical_rows(const GemmProblem& problem) {
  return problem.grouped ? ceil_div(problem.m, std::max<int64_t>(problem.batch, 1)) : problem.m;
}

int64_t matrix_stride(const GemmOperand& operand) {
  return std::gcd(common_stride(operand.batch), operand.stack.size > 1 ? operand.stack.stride : 0);
}

bool exceeds_extent(const GemmProblem& problem) {
  return std::max({problem.batch, problem.m, problem.n, problem.k}) > kMaxExtent;
}

const char* objection_of_fp8_cores(const GemmProblem& problem) {
  if (problem.groups_cut_k) return "its groups cut K";
  if (problem.accumulation == Accumulation::kF32) return "the precision asks for true f32 sums";
  if (exceeds_extent(problem)) return "an axis has more than 2^31 elements";
  if (problem.batch == 0 || problem.n == 0 || problem.k == 0) return "the product is empty";
  if (typical_rows(problem) <= kFewRows) return "there are too few rows to fill a tile";
  for (const GemmOperand* operand : {&problem.lhs, &problem.rhs}) {
    if (operand->dtype != DType::kE4M3FN && operand->dtype != DType::kE5M2) {
      return "an operand is neither e4m3fn nor e5m2";
    }
    if (!operand->k_contiguous()) return "K is not contiguous";
    if (scale_run(*operand) % 128 != 0) return "a scale's block along K is not a multiple of 128";
  }
  return nullptr;
}

Extents extents_of(const GemmProblem& problem, const Tiling& tiling) {
  return {int(problem.m), unsigned(tiling.rows), tiling.count};
}

void write_operands(Source& out, const GemmProblem& problem) {
  const bool has_product = problem.k > 0 && problem.batch > 0;
  write_operand(out, "Lhs", "lhs", problem.lhs, has_product);
  write_operand(out, "Rhs", "rhs", problem.rhs, has_product);
}

Source gemm_source(const GemmProblem& problem, const Tiling& tiling) {
  Source out;
  out.include("epilogue_steps.cuh");
  out.integer("kBatch", problem.batch);
  out.flag("kOneRow", problem.m == 1);
  out.flag("kOneTileRow", tiling.rows == 1);
  out.flag("kWholeRows", !problem.grouped && problem.m % tiling.tile_m == 0);
  out.integer("kN", problem.n);
  out.integer("kK", problem.k);
  out.flag("kGrouped", problem.grouped);
  out.integer("kTileM", tiling.tile_m);
  out.integer("kTileN", tiling.tile_n);
  out.constant("u32", "kTilesAlongN", tiling.cols);
  out.constant("u32", "kBand", kBandRows / tiling.tile_m);
  write_operands(out, problem);
  write_epilogue(out, problem);
  write_results(out, problem);
  return out;
}

std::vector<Plan::Zeroed> absmax_results(const GemmProblem& problem) {
  std::vector<Plan::Zeroed> zeroed;
  for (size_t i = 0; i < problem.results.size(); ++i) {
    if (problem.epilogue.results[i].absmax) {
      zeroed.push_back({i, size_of(problem.results[i].dtype)});
    }
  }
  return zeroed;
}

Arguments gemm_operands(const Call& call) {
  const GemmProblem problem = describe_gemm(call);
  Arguments args{};
  args.lhs = {problem.lhs.data, problem.lhs.scale.data, problem.lhs.stack.index};
  args.rhs = {problem.rhs.data, problem.rhs.scale.data, problem.rhs.stack.index};
  args.group_sizes = problem.group_sizes;
  static_assert(std::size(args.sides) == kMaxSides);
  std::ranges::transform(problem.sides, args.sides, &MappedArray::data);
  return args;
}

}  // namespace jax_fp8::cuda
