// Chooses the constants of kernels/quantize.cuh.
#include "cuda/cell_source.h"
#include "cuda/targets.h"

namespace jax_fp8::cuda {
namespace {

std::vector<CellAxis> scale_axes(const QuantizeProblem& problem) {
  const Buffer& input = problem.input;
  const int merged = input.rank() - (problem.transposed ? 2 : 0);
  const auto block = [&](int i) { return problem.has_scale() ? problem.block[i] : input.dims[i]; };
  IndexMap map;
  for (int i = 0; i < merged; ++i) map.append(input.dims[i], block(i), problem.scale_stride[i]);
  std::vector<CellAxis> axes = axes_of(map);
  for (int i = merged; i < input.rank(); ++i) {
    axes.push_back({input.dims[i], block(i), problem.scale_stride[i]});
  }
  return axes;
}

}  // namespace

Decision plan_quantize(const QuantizeProblem& problem, const Hardware& hardware) {
  if (problem.second) return Declined{"two quantizations in one call are for the CPU"};
  if (problem.grouped) return Declined{"rows in groups are for the CPU"};
  if (problem.input.size() == 0) {
    if (problem.computes_scale && problem.scale.size() > 0) return Declined{"its blocks are empty"};
    return Plan{"quantize empty", ""};
  }
  CellGrid grid =
      share_cells(scale_axes(problem), problem.input.dtype, problem.transposed, hardware);
  const bool scales_first = problem.computes_scale && grid.parts > 1;
  const bool fused = problem.computes_scale && !scales_first;
  Source& out = grid.source;
  out.line("#define JAX_FP8_SCALES_FIRST ", scales_first);
  out.integer("kArchitecture", hardware.architecture);
  out.type("kInputType", problem.input.dtype);
  out.type("kOutputType", problem.output.dtype);
  out.type("kScaleType", problem.has_scale() ? problem.scale.dtype : DType::kF32);
  out.flag("kHasScale", problem.has_scale());
  out.flag("kFindsScales", fused);
  out.flag("kTransposed", problem.transposed);
  out.include("quantize.cuh");

  Plan plan{.name = text("quantize ", fused          ? "fused"
                                      : scales_first ? "two-pass"
                                                     : "elementwise"),
            .source = out.str(),
            .extents = {.count = grid.cells}};
  if (scales_first) {
    plan.zeroed.push_back({1, problem.scale.size() * size_of(problem.scale.dtype)});
    plan.launches.push_back(grid.launch("jax_fp8_find_scales", 1));
  }
  plan.launches.push_back(grid.launch("jax_fp8_quantize", fused));
  return plan;
}

Arguments quantize_operands(const Call& call) {
  Arguments args{};
  args.input = call.operands[0].data;
  args.scale = describe_quantize(call).scale.data;
  return args;
}

}  // namespace jax_fp8::cuda
