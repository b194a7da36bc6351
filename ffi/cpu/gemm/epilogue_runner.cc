#include "cpu/gemm/epilogue_runner.h"

#include <algorithm>

namespace jax_fp8::cpu {
namespace {

// Elements that each step handles at once: enough to hide the dispatch, few enough that a typical
// program's values stay in L1.
constexpr int64_t kBlock = 512;

// A block is `rows` rows of `cols` columns, `stride` apart. Narrow tiles put several rows in one.
struct Block {
  Range rows, cols;
  int64_t stride;
};

void load_product(const Kernels& kernels, const SumsTile& tile, const Block& block, float* out) {
  const int64_t row = block.rows.start - tile.rows.start, col = block.cols.start - tile.cols.start;
  const float* sums = tile.sums + row * tile.stride + col;
  kernels.scale_sums({{DType::kF32, sums, block.rows.count, block.stride, tile.stride},
                      tile.row_scales ? tile.row_scales + row : nullptr,
                      tile.col_scales ? tile.col_scales + col : nullptr,
                      out,
                      block.stride});
}

void load_side(const Kernels& kernels, const MappedArray& side, int64_t batch, const Block& block,
               float* out) {
  gather(kernels, side.dtype, advance(side.data, side.dtype, side.batch.offset(batch)), side.rows,
         block.rows, side.cols, block.cols, out, block.stride);
}

void store_result(const Kernels& kernels, const MappedArray& result, int64_t batch,
                  const Block& block, const float* values) {
  const int64_t stride = result.rows.offset(1);
  const int64_t first = result.batch.offset(batch) + block.rows.start * stride + block.cols.start;
  for (int64_t i = 0; i < block.rows.count; ++i) {
    kernels.narrow(values + i * block.stride, block.cols.count, result.dtype,
                   advance(result.data, result.dtype, first + i * stride));
  }
}

}  // namespace

int64_t epilogue_scratch(const Epilogue& program) {
  return (program.first_step() + program.steps.size()) * kBlock;
}

int epilogue_lookaheads(const GemmProblem& p, int64_t batch, Range rows, Range cols,
                        Lookahead* out) {
  int count = 0;
  for (const auto* arrays : {&p.results, &p.sides}) {
    for (const MappedArray& array : *arrays) {
      const bool is_matrix = !array.rows.is_constant() && array.rows.is_linear() &&
                             array.cols.is_linear() && array.cols.offset(1) == 1;
      if (!is_matrix) continue;
      const int64_t size = size_of(array.dtype), stride = array.rows.offset(1);
      const int64_t first = array.batch.offset(batch) + rows.start * stride + cols.start;
      out[count++] = {static_cast<const char*>(array.data) + first * size, rows.count,
                      cols.count * size, stride * size};
    }
  }
  return count;
}

void run_epilogue(const Kernels& kernels, const GemmProblem& p, const SumsTile& tile,
                  float* scratch, AbsMaxBits& absmax) {
  const Epilogue& program = p.epilogue;
  const auto value = [&](int64_t index) { return scratch + index * kBlock; };
  const int64_t used = std::min(kBlock, tile.rows.count * round_up(tile.cols.count, kernels.group));
  for (size_t i = 0; i < program.constants.size(); ++i) {
    std::fill_n(value(program.first_constant() + i), used, program.constants[i]);
  }
  for (int64_t col = 0; col < tile.cols.count; col += kBlock) {
    Block block{{}, {tile.cols.start + col, std::min(kBlock, tile.cols.count - col)}, 0};
    block.stride = round_up(block.cols.count, kernels.group);
    const int64_t rows_at_once = kBlock / block.stride;
    for (int64_t nth = 0; nth * rows_at_once < tile.rows.count; ++nth) {
      block.rows = piece(tile.rows, rows_at_once, nth);
      load_product(kernels, tile, block, value(0));
      if (p.gate) load_product(kernels, tile.of_gate(), block, value(program.sides));
      for (size_t i = 0; i < p.sides.size(); ++i) {
        // A side that is the same in every row is still there from the first block.
        if (nth > 0 && p.sides[i].rows.is_constant()) continue;
        load_side(kernels, p.sides[i], tile.batch, block, value(1 + i));
      }
      float* out = value(program.first_step());
      for (const auto& [op, in] : program.steps) {
        kernels.apply(op, value(in[0]), value(in[1]), value(in[2]), block.rows.count * block.stride,
                      out);
        out += kBlock;
      }
      for (size_t i = 0; i < program.results.size(); ++i) {
        const float* values = value(program.results[i].value);
        if (!program.results[i].absmax) {
          store_result(kernels, p.results[i], tile.batch, block, values);
          continue;
        }
        for (int64_t r = 0; r < block.rows.count; ++r) {
          absmax[i] =
              std::max(absmax[i], kernels.absmax(values + r * block.stride, block.cols.count));
        }
      }
    }
  }
}

}  // namespace jax_fp8::cpu
