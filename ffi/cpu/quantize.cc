// Quantizes and dequantizes a tile at a time. Where a tile holds whole blocks, their scales are
// computed and used while it is in cache; larger blocks take a reduction pass first.
#include <algorithm>
#include <cstring>

#include "cpu/gather.h"
#include "cpu/launches.h"
#include "cpu/scratch.h"
#include "cpu/targets.h"
#include "cpu/window_folder.h"

namespace jax_fp8::cpu {
namespace {

using Axis = IndexMap::Axis;

constexpr int64_t kTileElements = 64 << 10;
// Columns converted at once, so that their factors stay in L1.
constexpr int64_t kColumns = 2048;
// Transposed codes pass through a buffer of this many rows: a cache line of each column.
constexpr int64_t kTransposedRows = 64;
constexpr int64_t kStagedStride = kColumns + 64;
// The most elements for which reading a tile a second time is cheaper than a second pass.
constexpr int64_t kLargestFusedTile = 512 << 10;

// The wide array as a batch of matrices. Strides are the scale's.
struct Geometry {
  IndexMap batch;
  Axis rows{1, 1, 0}, cols{1, 1, 0};
  int64_t matrices;
};

Geometry geometry_of(const QuantizeProblem& p) {
  const int rank = p.input.rank();
  const auto axis = [&](int i) { return Axis{p.input.dims[i], p.block[i], p.scale_stride[i]}; };
  Geometry g;
  IndexMap merged;
  for (int i = 0; i < rank - 2 * p.transposed; ++i)
    merged.append(axis(i).size, axis(i).block, axis(i).stride);
  auto axes = merged.axes();
  if (p.transposed) {
    g.rows = axis(rank - 2);
    g.cols = axis(rank - 1);
    if (p.direction == Direction::kDequantize) std::swap(g.rows, g.cols);
  } else {
    for (Axis* inner : {&g.cols, &g.rows}) {
      if (axes.empty()) break;
      *inner = axes.back();
      axes = axes.first(axes.size() - 1);
    }
  }
  for (const Axis& each : axes) g.batch.append(each.size, each.block, each.stride);
  g.matrices = p.input.size() / g.rows.size / g.cols.size;
  return g;
}

struct Tile {
  int64_t matrix;
  Range rows, cols;
};

class Converter {
 public:
  Converter(const QuantizeProblem& p, const Geometry& g, const Kernels& kernels)
      : p_(p),
        g_(g),
        kernels_(kernels),
        quantizing_(p.direction == Direction::kQuantize),
        wide_(quantizing_ ? p.input : p.output),
        values_(thread_scratch(kScratchFloats)),
        factors_(values_ + kBufferFloats),
        staged_(
            reinterpret_cast<uint8_t*>(factors_ + kBufferFloats + WindowFolder::kScratchFloats)),
        folder_(kernels, fold_for(Reduction::kAbsMax, wide_.dtype), wide_.dtype,
                factors_ + kBufferFloats) {
    runs_.append(ceil_div(g.cols.size, g.cols.block), 1, g.cols.stride);
  }

  // For a tile of whole blocks.
  void compute_scales(const Tile& tile) {
    const int64_t run = g_.cols.block, row_end = tile.rows.start + tile.rows.count;
    const int64_t width = std::max<int64_t>(kColumns / run, 1) * run;
    for (int64_t row = tile.rows.start; row < row_end; row += g_.rows.block) {
      for (int64_t done = 0; done < tile.cols.count; done += width) {
        const int64_t col = tile.cols.start + done, cols = std::min(width, tile.cols.count - done);
        const int64_t rows = std::min(g_.rows.block, row_end - row), runs = ceil_div(cols, run);
        const int64_t piece = rows == 1 ? cols : kColumns;
        folder_.clear(runs);
        for (int64_t i = 0; i < cols; i += piece) {
          folder_.add({wide_.dtype, wide_at(tile.matrix, row, col + i), rows,
                       std::min(piece, cols - i), g_.cols.size},
                      run);
        }
        // The key of a magnitude is its code.
        store_scales(folder_.partials(), runs,
                     scale_offset(tile.matrix, row) + col / run * g_.cols.stride, g_.cols.stride);
      }
    }
  }

  // From at most kColumns largest magnitudes, in the wide dtype.
  void store_scales(const void* largest, int64_t count, int64_t offset, int64_t stride) {
    const DType dtype = p_.scale.dtype;
    kernels_.widen({wide_.dtype, largest, 1, count, 0}, {values_, 0, kernels_.group});
    kernels_.make_scales(values_, count, 1.0 / format_of(p_.output.dtype).largest, dtype);
    if (stride == 1)
      return kernels_.narrow(values_, count, dtype, advance(p_.scale.data, dtype, offset));
    kernels_.narrow(values_, count, dtype, factors_);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(advance(p_.scale.data, dtype, offset + i * stride), advance(factors_, dtype, i),
                  size_of(dtype));
    }
  }

  void convert(const Tile& tile) {
    for (int64_t row = 0; row < tile.rows.count; row += kTransposedRows) {
      for (int64_t col = 0; col < tile.cols.count; col += kColumns) {
        convert_part({tile.matrix,
                      {tile.rows.start + row, std::min(kTransposedRows, tile.rows.count - row)},
                      {tile.cols.start + col, std::min(kColumns, tile.cols.count - col)}});
      }
    }
  }

 private:
  static constexpr int64_t kBufferFloats = kColumns + 64;
  static constexpr int64_t kScratchFloats =
      2 * kBufferFloats + WindowFolder::kScratchFloats + kTransposedRows * kStagedStride / 4;

  void* wide_at(int64_t matrix, int64_t row, int64_t col) const {
    return advance(wide_.data, wide_.dtype, (matrix * g_.rows.size + row) * g_.cols.size + col);
  }

  int64_t scale_offset(int64_t matrix, int64_t row) const {
    return g_.batch.offset(matrix) + row / g_.rows.block * g_.rows.stride;
  }

  // Fills factors_ for a row, and returns how many elements each one covers.
  int64_t read_factors(int64_t matrix, int64_t row, Range cols) {
    const int64_t run = g_.cols.block, first = cols.start / run;
    const int64_t count = ceil_div(cols.start + cols.count, run) - first;
    const bool aligned =
        count == 1 || run == 1 || (cols.start % run == 0 && run % kEncodePiece == 0);
    float* scales = aligned ? factors_ : values_;
    const void* data = advance(p_.scale.data, p_.scale.dtype, scale_offset(matrix, row));
    gather(kernels_, p_.scale.dtype, data, runs_, {first, count}, scales);
    for (int64_t i = 0; quantizing_ && i < count; ++i) scales[i] = 1 / scales[i];
    if (aligned) return count == 1 ? kColumns : run;
    for (int64_t i = 0, at = 0; i < count; ++i) {
      const int64_t end = std::min((first + i + 1) * run - cols.start, cols.count);
      for (; at < end; ++at) factors_[at] = scales[i];
    }
    return 1;
  }

  void convert_part(const Tile& part) {
    const auto [matrix, rows, cols] = part;
    const Buffer& fp8 = quantizing_ ? p_.output : p_.input;
    uint8_t* const base = static_cast<uint8_t*>(fp8.data) + matrix * g_.rows.size * g_.cols.size;
    uint8_t* const turned = base + cols.start * g_.rows.size + rows.start;
    if (p_.transposed && !quantizing_) {
      kernels_.transpose_bytes({fp8.dtype, turned, cols.count, rows.count, g_.rows.size}, staged_,
                               kStagedStride);
    }
    int64_t run = 0;
    for (int64_t i = 0; i < rows.count; ++i) {
      const int64_t row = rows.start + i;
      if (p_.has_scale() && (i == 0 || row % g_.rows.block == 0))
        run = read_factors(matrix, row, cols);
      uint8_t* codes =
          p_.transposed ? staged_ + i * kStagedStride : base + row * g_.cols.size + cols.start;
      void* wide = wide_at(matrix, row, cols.start);
      if (quantizing_) {
        kernels_.encode({wide_.dtype, fp8.dtype, wide, codes, cols.count, factors_, run, p_.clips});
        continue;
      }
      kernels_.widen({fp8.dtype, codes, 1, cols.count, 0}, {values_, 0, kernels_.group});
      if (run == 1) kernels_.apply(Op::kMul, values_, factors_, factors_, cols.count, values_);
      if (run > 1) kernels_.scale_runs(values_, cols.count, factors_, run);
      kernels_.narrow(values_, cols.count, wide_.dtype, wide);
    }
    if (p_.transposed && quantizing_) {
      kernels_.transpose_bytes({fp8.dtype, staged_, rows.count, cols.count, kStagedStride}, turned,
                               g_.rows.size);
    }
  }

  const QuantizeProblem& p_;
  const Geometry& g_;
  const Kernels& kernels_;
  const bool quantizing_;
  const Buffer& wide_;
  IndexMap runs_;
  float *const values_, *const factors_;
  uint8_t* const staged_;
  WindowFolder folder_;
};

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

}  // namespace

Kernel choose_kernel(const QuantizeProblem& p, const Kernels&) {
  return p.direction == Direction::kQuantize ? Kernel::kQuantize : Kernel::kDequantize;
}

void run(const QuantizeProblem& p, const Kernels& kernels, const Pool& pool) {
  if (p.input.size() == 0) {
    if (p.computes_scale) compute_all_scales(p, {}, kernels, pool);
    return;
  }
  count_launch(choose_kernel(p, kernels));
  const Geometry g = geometry_of(p);
  const int64_t least_rows = std::min(p.transposed ? kTransposedRows : 1, g.rows.size);
  int64_t rows = round_up(least_rows, g.rows.block);
  int64_t cols = round_up(std::max<int64_t>(kTileElements / rows, 256), g.cols.block);
  const bool blocks_span_matrices =
      std::ranges::any_of(g.batch.axes(), [](const Axis& axis) { return axis.block > 1; });
  // Large tiles must still be several, or one thread would do all the work.
  const int64_t largest_tile = std::clamp(p.input.size() / 4, 2 * kTileElements, kLargestFusedTile);
  const bool fused = p.computes_scale && !blocks_span_matrices && rows <= 256 &&
                     rows * std::min(cols, g.cols.size) <= largest_tile;
  if (p.computes_scale && !fused) compute_all_scales(p, g, kernels, pool);
  if (!fused) {
    rows = std::min(g.rows.block > 1 ? kTransposedRows : least_rows, g.rows.size);
    cols = round_up(kTileElements / rows, kColumns);
  }
  if (cols > g.cols.size) rows *= cols / g.cols.size;

  const int64_t row_tiles = ceil_div(g.rows.size, rows), col_tiles = ceil_div(g.cols.size, cols);
  const int64_t tasks = g.matrices * row_tiles * col_tiles;
  run_tasks(pool, p.input.size() / kTileElements, tasks, [&](TaskQueue& queue) {
    Converter converter(p, g, kernels);
    while (const auto task = queue.take()) {
      const int64_t row = *task / col_tiles % row_tiles * rows, col = *task % col_tiles * cols;
      const Tile tile{*task / col_tiles / row_tiles,
                      {row, std::min(rows, g.rows.size - row)},
                      {col, std::min(cols, g.cols.size - col)}};
      if (fused) converter.compute_scales(tile);
      converter.convert(tile);
    }
  });
}

}  // namespace jax_fp8::cpu
