// Chooses the constants of kernels/reduce.cuh.
#include "cuda/cell_source.h"
#include "cuda/targets.h"

namespace jax_fp8::cuda {

Decision plan_reduce(const ReduceProblem& problem, const Hardware& hardware) {
  // Only a sum has elements in its result and none in its input.
  if (problem.size == 0) return Plan{"reduce empty", "", {{0, 4 * problem.result_size}}};

  constexpr const char* kOps[] = {"max", "min", "minmax", "absmax", "sum"};
  const int results = problem.op == Reduction::kMinMax ? 2 : 1;
  CellGrid grid = share_cells(axes_of(problem.blocks), problem.dtype, false, hardware);
  Source& out = grid.source;
  out.line("enum class Op { max, min, minmax, absmax, sum };");
  out.constant("Op", "kOp", text("Op::", kOps[static_cast<int>(problem.op)]));
  out.type("kType", problem.dtype);
  out.include("reduce.cuh");

  Plan plan{.name = grid.parts == 1 ? "reduce one-pass" : "reduce two-pass",
            .source = out.str(),
            .launches = {grid.launch("jax_fp8_reduce", results)},
            .extents = {.count = grid.cells}};
  if (grid.parts > 1) {
    plan.workspace_bytes = 4 * results * problem.result_size * grid.parts;
    plan.launches.push_back({"jax_fp8_reduce_parts",
                             ceil_div(problem.result_size, grid.kThreads / 32), grid.kThreads, 0});
  }
  return plan;
}

Arguments reduce_operands(const Call& call) {
  Arguments args{};
  args.input = call.operands[0].data;
  return args;
}

}  // namespace jax_fp8::cuda
