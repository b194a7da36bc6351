#include "cuda/cell_source.h"

#include <algorithm>
#include <bit>

namespace jax_fp8::cuda {
namespace {

constexpr int kThreads = CellGrid::kThreads;
constexpr int kLoadsInFlight = 4;  // For each thread.
constexpr int kBlocksToFill = 4;   // For each SM.

// The longest patch, up to a power of two, that lies within one block or spans blocks of one.
int patch_length(const CellAxis& axis, int longest) {
  return std::gcd(std::gcd(axis.size, axis.block == 1 ? 0 : axis.block), longest);
}

// Makes the axis count patches. Returns the number of cells that a patch spans along it.
int count_patches(CellAxis& axis, int length) {
  const int slots = axis.block == 1 ? length : 1;
  axis = {axis.size / length, axis.block * slots / length, axis.cell_stride * slots,
          axis.input_stride * length, axis.output_stride * length};
  return slots;
}

void assign_strides(std::vector<CellAxis>& axes, bool transposed) {
  int64_t stride = 1;
  for (size_t i = axes.size(); i-- > 0; stride *= axes[i].size) {
    axes[i].input_stride = axes[i].output_stride = stride;
  }
  if (transposed) {
    axes.end()[-2].output_stride = 1;
    axes.end()[-1].output_stride = axes.end()[-2].size;
  }
}

int up_to_power_of_two(int64_t wanted, int most) {
  return std::bit_ceil<unsigned>(std::min<int64_t>(wanted, most));
}

// The kernel needs the outermost axis's size only if its last block is partial. Leaving it out
// lets one kernel serve any number of rows.
void write_axes(Source& out, std::vector<CellAxis> axes) {
  while (axes.size() > 1 && axes[0].size == 1) axes.erase(axes.begin());
  if (axes[0].size % axes[0].block == 0) axes[0].size = axes[0].block;
  out.integer("kRank", axes.size());
  out.line("struct Axis { i64 size, block, cell_stride, input_stride, output_stride; };");
  out.line("constexpr Axis kAxes[] = {");
  for (const CellAxis& axis : axes) {
    out.line("  {", axis.size, ", ", axis.block, ", ", axis.cell_stride, ", ", axis.input_stride,
             ", ", axis.output_stride, "},");
  }
  out.line("};");
}

}  // namespace

std::vector<CellAxis> axes_of(const IndexMap& map) {
  std::vector<CellAxis> axes;
  for (const auto& [size, block, stride] : map.axes()) axes.push_back({size, block, stride});
  return axes;
}

CellGrid share_cells(std::vector<CellAxis> axes, DType dtype, bool transposed,
                     const Hardware& hardware) {
  while (axes.size() < 2) axes.insert(axes.begin(), {1, 1, 0});
  assign_strides(axes, transposed);
  CellAxis &rows = axes.end()[-2], &cols = axes.end()[-1];

  // A row of a patch is one 16-byte load. Transposing takes 8 rows, so that stores are wide too.
  const int patch_cols =
      patch_length(cols, std::min<int>(16 / size_of(dtype), transposed ? 8 : 16));
  const int patch_rows = patch_length(rows, transposed && rows.block * cols.block > 1 ? 8 : 1);
  Source out;
  out.include("numbers.cuh");
  out.offset("kInputRowStride", patch_rows > 1 ? rows.input_stride : 0);
  out.offset("kOutputColStride", cols.output_stride);
  out.offset("kSlotRowStride", rows.cell_stride);
  out.offset("kSlotColStride", cols.cell_stride);
  const int slot_rows = count_patches(rows, patch_rows),
            slot_cols = count_patches(cols, patch_cols);
  const int unroll = std::max(kLoadsInFlight / patch_rows, 1);

  int64_t cells = 1, patches = 1;
  for (const CellAxis& axis : axes) {
    cells *= ceil_div(axis.size, axis.block);
    patches *= axis.block;
  }
  // Neighbouring threads must read neighbouring memory, be that one cell or several.
  const bool across = cols.block == 1 && cols.size > 1;
  const int largest_team = across ? kThreads / up_to_power_of_two(cols.size, 32) : kThreads;
  const int team = std::max(up_to_power_of_two(ceil_div(patches, unroll), largest_team),
                            across ? 1 : up_to_power_of_two(cols.block, 4));
  const int64_t blocks = ceil_div(cells, kThreads / team);
  // Sharing a cell costs a second kernel, so it is only for cells too few to fill the GPU.
  const int64_t wanted = kBlocksToFill * hardware.multiprocessors / blocks;
  const int parts = std::max<int64_t>(std::min(wanted, patches / (2 * team * unroll)), 1);

  write_axes(out, axes);
  out.line("using Index = ", cells * patches <= kMaxExtent / 2 ? "u32;" : "u64;");
  out.constant("Index", "kCellPatches", patches);
  out.constant("u32", "kThreads", kThreads);
  out.constant("u32", "kTeam", team);
  out.constant("u32", "kMemberStride", across ? kThreads / team : 1);
  out.constant("u32", "kParts", parts);
  out.integer("kPatchRows", patch_rows);
  out.integer("kPatchCols", patch_cols);
  out.integer("kPatchUnroll", unroll);
  out.integer("kSlotRows", slot_rows);
  out.integer("kSlotCols", slot_cols);
  return {out, cells, blocks * parts, parts, slot_rows * slot_cols};
}

}  // namespace jax_fp8::cuda
