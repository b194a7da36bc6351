// Quantizes and dequantizes a tile at a time. Where a tile holds whole blocks, their scales are
// computed and used while it is in cache; larger blocks take a reduction pass first.
#include <algorithm>

#include "cpu/quantize/converter.h"
#include "cpu/runtime/launches.h"
#include "cpu/runtime/scratch.h"
#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

constexpr int64_t kTileElements = 64 << 10;
// The most elements for which reading a tile a second time is cheaper than a second pass.
constexpr int64_t kLargestFusedTile = 512 << 10;
constexpr int64_t kMostFusedRows = 256;

// The pass before converting, for blocks that no tile holds. An empty block's magnitude is zero.
void compute_all_scales(const QuantizeProblem& p, const Geometry& g, const Kernels& kernels,
                        const Pool& pool) {
  // The reduction writes its grid in the input's axis order.
  const int rank = p.input.rank();
  BlockSizes dims{};
  std::ranges::copy(p.scale.dims, dims.begin());
  if (p.transposed) std::swap(dims[rank - 2], dims[rank - 1]);
  const Buffer grid{p.input.dtype, nullptr, Ints(dims.data(), rank)};
  std::vector<char> largest(grid.size() * size_of(grid.dtype));
  if (p.input.size() > 0) {
    run(ReduceProblem{Reduction::kAbsMax,
                      grid.dtype,
                      p.input.data,
                      p.input.size(),
                      map_blocks(p.input.dims, p.block, grid),
                      grid.size(),
                      {largest.data()}},
        kernels, pool);
  }
  const int64_t rows = p.transposed ? dims[rank - 2] : 1,
                cols = p.transposed ? dims[rank - 1] : grid.size();
  run_tasks(pool, 1, grid.size() > 0, [&](TaskQueue&) {
    Converter converter(p, g, kernels);
    for (int64_t row = 0; row < grid.size() / cols; ++row) {
      for (int64_t col = 0; col < cols; col += kColumns) {
        converter.store_scales(advance(largest.data(), grid.dtype, row * cols + col),
                               std::min(kColumns, cols - col),
                               (row / rows * cols + col) * rows + row % rows, rows);
      }
    }
  });
}

bool blocks_span_matrices(const Geometry& g) {
  return std::ranges::any_of(g.batch.axes(), [](const auto& axis) { return axis.block > 1; });
}

// Calls `worker` on each thread, with a function that gives it its next tile, or none at the end.
template <typename Worker>
void run_tiles(const Geometry& g, int64_t rows, int64_t cols, const Pool& pool, Worker&& worker) {
  const int64_t row_tiles = ceil_div(g.rows.size, rows), col_tiles = ceil_div(g.cols.size, cols);
  const int64_t threads = g.matrices * g.rows.size * g.cols.size / kTileElements;
  run_tasks(pool, threads, g.matrices * row_tiles * col_tiles, [&](TaskQueue& queue) {
    worker([&]() -> std::optional<Tile> {
      const auto task = queue.take();
      if (!task) return {};
      return Tile{*task / col_tiles / row_tiles,
                  piece({0, g.rows.size}, rows, *task / col_tiles % row_tiles),
                  piece({0, g.cols.size}, cols, *task % col_tiles)};
    });
  });
}

void convert_whole(const QuantizeProblem& p, const Kernels& kernels, const Pool& pool) {
  if (p.input.size() == 0) {
    if (p.computes_scale) compute_all_scales(p, {}, kernels, pool);
    return;
  }
  const Geometry g = geometry_of(p, p.transposed);
  const int64_t least_rows = std::min(p.transposed ? kTransposedRows : 1, g.rows.size);
  int64_t rows = round_up(least_rows, g.rows.block);
  int64_t cols = round_up(std::max<int64_t>(kTileElements / rows, 256), g.cols.block);
  // Large tiles must still be several, or one thread would do all the work.
  const int64_t largest_tile = std::clamp(p.input.size() / 4, 2 * kTileElements, kLargestFusedTile);
  const bool fused = p.computes_scale && !blocks_span_matrices(g) && rows <= kMostFusedRows &&
                     rows * std::min(cols, g.cols.size) <= largest_tile;
  if (p.computes_scale && !fused) compute_all_scales(p, g, kernels, pool);
  if (!fused) {
    rows = std::min(g.rows.block > 1 ? kTransposedRows : least_rows, g.rows.size);
    cols = round_up(kTileElements / rows, kColumns);
  }
  if (cols > g.cols.size) rows *= cols / g.cols.size;

  run_tiles(g, rows, cols, pool, [&](auto next_tile) {
    Converter converter(p, g, kernels);
    while (const auto tile = next_tile()) {
      if (fused) converter.compute_scales(*tile);
      converter.convert(*tile);
    }
  });
}

// The smallest multiple of both blocks, or the whole axis.
int64_t common_block(const IndexMap::Axis& a, const IndexMap::Axis& b) {
  const int64_t factor = a.block / std::gcd(a.block, b.block);
  return factor > a.size / b.block ? a.size : factor * b.block;
}

// Makes both quantizations from each tile while it is in cache, if a tile can hold their blocks.
bool convert_both_by_tiles(const QuantizeProblem& p, const Kernels& kernels, const Pool& pool) {
  const Geometry g = geometry_of(p, true), turned = geometry_of(*p.second, true);
  const int64_t rows = round_up(kTransposedRows, common_block(g.rows, turned.rows));
  if (rows > kMostFusedRows || blocks_span_matrices(g) || blocks_span_matrices(turned))
    return false;
  const int64_t cols = round_up(kTileElements / rows, common_block(g.cols, turned.cols));
  if (rows * std::min(cols, g.cols.size) > kLargestFusedTile) return false;
  run_tiles(g, rows, cols, pool, [&](auto next_tile) {
    Converter first(p, g, kernels), second(*p.second, turned, kernels);
    while (const auto tile = next_tile()) {
      for (Converter* each : {&first, &second}) {
        each->compute_scales(*tile);
        each->convert(*tile);
      }
    }
  });
  return true;
}

// For scales of rows, and second scales of whole columns. Those depend on every row, so the pass
// that makes the first quantization only gathers their maxima.
bool convert_rows_then_columns(const QuantizeProblem& p, const Kernels& kernels, const Pool& pool) {
  // Their maxima are a 32nd of the array, and a strip 8192 wide stays in L2.
  constexpr int64_t kStripRows = 32;
  const Geometry g = geometry_of(p, true), turned = geometry_of(*p.second, true);
  const bool fits = kStripRows % g.rows.block == 0 && turned.rows.block == turned.rows.size;
  if (!fits || blocks_span_matrices(g)) return false;

  const DType wide = p.input.dtype;
  const int rank = p.input.rank();
  const int64_t strips = ceil_div(g.rows.size, kStripRows);
  std::vector<char> maxima(g.matrices * strips * g.cols.size * size_of(wide));
  run_tiles(g, kStripRows, g.cols.size, pool, [&](auto next_tile) {
    Converter converter(p, g, kernels);
    while (const auto tile = next_tile()) {
      const int64_t strip = tile->matrix * strips + tile->rows.start / kStripRows;
      converter.compute_scales(*tile);
      converter.convert(*tile);
      converter.fold_columns(*tile, advance(maxima.data(), wide, strip * g.cols.size));
    }
  });

  BlockSizes dims{};
  std::ranges::copy(p.input.dims, dims.begin());
  QuantizeProblem of_maxima = *p.second, given_scales = *p.second;
  dims[rank - 2] = of_maxima.block[rank - 2] = strips;
  of_maxima.input = {wide, maxima.data(), Ints(dims.data(), rank)};
  compute_all_scales(of_maxima, turned, kernels, pool);
  given_scales.computes_scale = false;
  convert_whole(given_scales, kernels, pool);
  return true;
}

void convert_both(const QuantizeProblem& p, const Kernels& kernels, const Pool& pool) {
  if (p.input.size() > 0) {
    if (convert_both_by_tiles(p, kernels, pool)) return;
    if (convert_rows_then_columns(p, kernels, pool)) return;
  }
  convert_whole(p, kernels, pool);
  convert_whole(*p.second, kernels, pool);
}

void convert_group(const QuantizeProblem& whole, int64_t group, Range rows, const Kernels& kernels,
                   const Pool& pool) {
  QuantizeProblem p = whole;
  p.block[0] = std::min(p.block[0], rows.count);
  const int64_t dims[] = {rows.count, p.input.dims[1]};
  const int64_t grid[] = {ceil_div(rows.count, p.block[0]), p.scale.dims[1]};
  for (Buffer* each : {&p.input, &p.output}) {
    *each = {each->dtype, advance(each->data, each->dtype, rows.start * dims[1]), dims};
  }
  p.scale.data = advance(p.scale.data, p.scale.dtype, p.group_scales.offset(group, rows.start));
  p.scale.dims = grid;
  convert_whole(p, kernels, pool);
}

void convert_groups(const QuantizeProblem& p, const Kernels& kernels, const Pool& pool) {
  // Scales that no block uses are those of a block of zeros.
  QuantizeProblem no_rows = p;
  const int64_t rows = p.input.dims[0], cols = p.input.dims[1], dims[] = {0, cols};
  no_rows.input.dims = dims;
  compute_all_scales(no_rows, {}, kernels, pool);

  // A group with more than a thread's share of the rows is split among the threads.
  std::vector<std::pair<int64_t, Range>> small;
  const int64_t end =
      for_each_group(static_cast<const int32_t*>(p.group_sizes.data), p.group_sizes.size(), rows,
                     [&](int64_t group, int64_t first, int64_t count) {
                       if (count > rows / 2 / pool.threads) {
                         convert_group(p, group, {first, count}, kernels, pool);
                       } else if (count > 0) {
                         small.push_back({group, {first, count}});
                       }
                     });
  run_tasks(pool, end * cols / kTileElements, small.size(), [&](TaskQueue& queue) {
    while (const auto task = queue.take()) {
      convert_group(p, small[*task].first, small[*task].second, kernels, Pool());
    }
  });
  std::fill_n(static_cast<uint8_t*>(p.output.data) + end * cols, (rows - end) * cols, 0);
}

}  // namespace

Kernel choose_kernel(const QuantizeProblem& p, const Kernels&) {
  return p.direction == Direction::kQuantize ? Kernel::kQuantize : Kernel::kDequantize;
}

void run(const QuantizeProblem& p, const Kernels& kernels, const Pool& pool) {
  if (p.input.size() > 0) count_launch(choose_kernel(p, kernels));
  for (const QuantizeProblem* each = &p; each; each = each->second.get()) {
    ask_for_huge_pages(each->output.data, each->output.size() * size_of(each->output.dtype));
  }
  if (p.grouped) return convert_groups(p, kernels, pool);
  if (p.second) return convert_both(p, kernels, pool);
  convert_whole(p, kernels, pool);
}

}  // namespace jax_fp8::cpu
