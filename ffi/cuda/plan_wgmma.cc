// Chooses the constants of kernels/wgmma.cuh, and describes its operands to the copy engine.
#include <algorithm>

#include "cuda/gemm_source.h"

namespace jax_fp8::cuda {
namespace {

constexpr int kBlockRows = 128, kStep = 128, kThreads = 384;
constexpr int kSharedBytes = 227 * 1024;  // All that Hopper lets a block have.
// Alignment, the epilogue's staging and scales, and the barriers. The kernel asserts it is enough.
constexpr int kReservedBytes = 23 * 1024;
// What a tile costs beyond its width, in columns: reading the left operand, and the epilogue.
constexpr int kTileOverhead = 48;

// Batch entries and stack entries become planes, at the one stride that reaches them all.
TensorLayout layout_of(const GemmOperand& operand, int64_t rows, int64_t k, int box_rows) {
  int64_t last = (operand.stack.size - 1) * operand.stack.stride;
  for (const auto& axis : operand.batch.axes()) last += (axis.size - 1) / axis.block * axis.stride;
  const int64_t stride = last ? matrix_stride(operand) : rows * operand.row_stride;
  return {k, rows, last / stride + 1, operand.row_stride, stride, box_rows};
}

bool copy_engine_takes(const TensorLayout& layout) {
  return layout.row_stride % 16 == 0 && layout.plane_stride % 16 == 0 &&
         std::max(layout.row_stride, layout.plane_stride) < int64_t{1} << 40 &&
         layout.planes <= kMaxExtent;
}

const char* objection(const GemmProblem& problem) {
  if (const char* reason = objection_of_fp8_cores(problem)) return reason;
  for (const auto& [operand, rows] :
       {std::pair{&problem.lhs, problem.m}, {&problem.rhs, problem.n}}) {
    if (!copy_engine_takes(layout_of(*operand, rows, problem.k, 0))) {
      return "a stride is not a multiple of 16 bytes";
    }
  }
  return nullptr;
}

struct Width {
  int tile, instruction;
  bool scale_per_column;
};

// The width that finishes its last wave soonest.
Width choose_width(const GemmProblem& problem, bool promotes, int cluster, int clusters) {
  Width best{};
  int64_t least = INT64_MAX;
  for (const int tile_n : {256, 192, 128, 64}) {
    // Promotion needs a second set of sums, and only half of a wide tile's fits in registers.
    const int instruction = promotes && tile_n > 128 ? tile_n / 2 : tile_n;
    const bool per_column =
        scale_run(problem.rhs) != 0 && problem.rhs.scale.rows.run() % instruction != 0;
    if (per_column && tile_n > 128) continue;
    const int64_t waves = ceil_div(tile(problem, cluster * kBlockRows, tile_n).count, clusters);
    if (const int64_t cost = waves * (tile_n + kTileOverhead); cost < least) {
      least = cost;
      best = {tile_n, instruction, per_column};
    }
  }
  return best;
}

void write_instruction(Source& out, const GemmProblem& problem, int width) {
  const auto format = [](const GemmOperand& x) {
    return x.dtype == DType::kE5M2 ? "e5m2" : "e4m3";
  };
  std::string registers, operands;
  for (int i = 0; i < width / 2; ++i) {
    registers += text(i ? ", %" : "%", i);
    operands += text(i ? ", " : "", "\"+f\"(sums[", i, "])");
  }
  const int inputs = width / 2;  // They are numbered after the sums.
  out.line("#define WGMMA_INSTRUCTION \"wgmma.mma_async.sync.aligned.m64n", width, "k32.f32.",
           format(problem.lhs), ".", format(problem.rhs), " {", registers, "}, %", inputs, ", %",
           inputs + 1, "\"");
  out.line("#define WGMMA_ACCUMULATE \"%", inputs + 2, "\"");
  out.line("#define WGMMA_SUMS(sums) ", operands);
}

}  // namespace

Decision plan_wgmma(const GemmProblem& problem, const Hardware& hardware) {
  if (const char* reason = objection(problem)) return Declined{reason};
  const bool promotes = problem.accumulation == Accumulation::kPromoted ||
                        scale_run(problem.lhs) != 0 || scale_run(problem.rhs) != 0;
  // Two blocks can share the right operand if their rows pair up within one matrix.
  const bool pairs = !problem.grouped && ceil_div(problem.m, kBlockRows) % 2 == 0;
  const int cluster = pairs && hardware.multiprocessors > 1 ? 2 : 1;
  const int clusters = hardware.multiprocessors / cluster;
  const Width width = choose_width(problem, promotes, cluster, clusters);
  const Tiling tiling = tile(problem, cluster * kBlockRows, width.tile);
  if (tiling.count > kMaxExtent) return Declined{"it has more than 2^31 tiles"};
  const std::array tensors{layout_of(problem.lhs, problem.m, problem.k, kBlockRows),
                           layout_of(problem.rhs, problem.n, problem.k, width.tile / cluster)};
  const size_t epilogue_size =
      problem.epilogue.steps.size() + problem.sides.size() + problem.results.size();
  const bool short_epilogue = epilogue_size <= 5;
  const int scale_bytes = 4 * (kBlockRows + (width.scale_per_column ? width.tile : 4));
  const int stage_bytes = (kBlockRows + width.tile) * kStep + scale_bytes;

  Source out = gemm_source(problem, tiling);
  out.integer("kCluster", cluster);
  out.integer("kWidth", width.instruction);
  out.integer("kStages", (kSharedBytes - kReservedBytes) / stage_bytes);
  out.integer("kSharedBytes", kSharedBytes);
  out.flag("kPromotes", promotes);
  out.flag("kScalePerColumn", width.scale_per_column);
  // Unrolling hides a short epilogue's loads. A long one has work enough, and no registers left.
  out.integer("kEpilogueUnroll", short_epilogue ? 2 : 1);
  // Eight bf16 results are one store of 16 bytes.
  out.integer("kThreadCols", short_epilogue && problem.n % 8 == 0 ? 8 : 4);
  // A single plane's stride is never used, and would make each M a new kernel.
  out.offset("kLhsPlaneStride", tensors[0].planes > 1 ? tensors[0].plane_stride : 1);
  out.offset("kRhsPlaneStride", tensors[1].plane_stride);
  write_instruction(out, problem, width.instruction);
  out.include("wgmma.cuh");
  return Plan{
      .name = text("wgmma ", tiling.tile_m, "x", width.tile, promotes ? " promoted" : " fast"),
      .source = out.str(),
      .zeroed = absmax_results(problem),
      .launches = {{"jax_fp8_wgmma", cluster * std::min<int64_t>(tiling.count, clusters), kThreads,
                    kSharedBytes}},
      .extents = extents_of(problem, tiling),
      .tensors = tensors,
  };
}

}  // namespace jax_fp8::cuda
