#include "cpu/quantize/converter.h"

#include <algorithm>
#include <cstring>

namespace jax_fp8::cpu {
namespace {

using Axis = IndexMap::Axis;

constexpr int64_t kBufferFloats = kColumns + 64;

}  // namespace

Geometry geometry_of(const QuantizeProblem& p, bool last_two_axes) {
  const int rank = p.input.rank();
  const auto axis = [&](int i) { return Axis{p.input.dims[i], p.block[i], p.scale_stride[i]}; };
  Geometry g;
  IndexMap merged;
  for (int i = 0; i < rank - 2 * last_two_axes; ++i)
    merged.append(axis(i).size, axis(i).block, axis(i).stride);
  auto axes = merged.axes();
  if (last_two_axes) {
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

Converter::Converter(const QuantizeProblem& p, const Geometry& g, const Kernels& kernels)
    : Converter(lay_out_scratch([&](Arena& arena) { return Converter(p, g, kernels, arena); })) {}

Converter::Converter(const QuantizeProblem& p, const Geometry& g, const Kernels& kernels,
                     Arena& arena)
    : p_(p),
      g_(g),
      kernels_(kernels),
      quantizing_(p.direction == Direction::kQuantize),
      wide_(quantizing_ ? p.input : p.output),
      values_(arena.take(kBufferFloats)),
      factors_(arena.take(kBufferFloats)),
      staged_(reinterpret_cast<uint8_t*>(arena.take(kTransposedRows * kStagedStride / 4))),
      folder_(kernels, fold_for(Reduction::kAbsMax, wide_.dtype), wide_.dtype, arena) {
  runs_.append(ceil_div(g.cols.size, g.cols.block), 1, g.cols.stride);
}

void Converter::compute_scales(const Tile& tile) {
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

void Converter::store_scales(const void* largest, int64_t count, int64_t offset, int64_t stride) {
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

void Converter::convert(const Tile& tile) {
  for (int64_t row = 0; row < tile.rows.count; row += kTransposedRows) {
    for (int64_t col = 0; col < tile.cols.count; col += kColumns) {
      convert_part({tile.matrix,
                    {tile.rows.start + row, std::min(kTransposedRows, tile.rows.count - row)},
                    {tile.cols.start + col, std::min(kColumns, tile.cols.count - col)}});
    }
  }
}

void Converter::fold_columns(const Tile& tile, void* largest) {
  for (int64_t done = 0; done < tile.cols.count; done += kColumns) {
    const int64_t cols = std::min(kColumns, tile.cols.count - done);
    const void* first = wide_at(tile.matrix, tile.rows.start, tile.cols.start + done);
    folder_.clear(cols);
    folder_.add({wide_.dtype, first, tile.rows.count, cols, g_.cols.size}, 1);
    std::memcpy(advance(largest, wide_.dtype, done), folder_.partials(),
                cols * size_of(wide_.dtype));
  }
}

void* Converter::wide_at(int64_t matrix, int64_t row, int64_t col) const {
  return advance(wide_.data, wide_.dtype, (matrix * g_.rows.size + row) * g_.cols.size + col);
}

int64_t Converter::scale_offset(int64_t matrix, int64_t row) const {
  return g_.batch.offset(matrix) + row / g_.rows.block * g_.rows.stride;
}

int64_t Converter::read_factors(int64_t matrix, int64_t row, Range cols) {
  const int64_t run = g_.cols.block, first = cols.start / run;
  const int64_t count = ceil_div(cols.start + cols.count, run) - first;
  const bool aligned = count == 1 || run == 1 || (cols.start % run == 0 && run % kEncodePiece == 0);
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

void Converter::convert_part(const Tile& part) {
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

}  // namespace jax_fp8::cpu
