// What the GEMM families share on the host: the problem as source, and the grid of tiles.
#pragma once

#include "cuda/plan.h"
#include "cuda/source.h"

namespace jax_fp8::cuda {

// Up to here a product is bound by reading its right operand.
inline constexpr int64_t kFewRows = 32;

struct Tiling {
  int tile_m, tile_n;
  int64_t rows, cols;  // Of tiles. With groups, `rows` is the most that any sizes can need.
  int64_t count;
};
Tiling tile(const GemmProblem& problem, int tile_m, int tile_n);

// M, or the mean size of a group.
int64_t typical_rows(const GemmProblem& problem);

// The length of the runs along K that share a scale; 0 if all of K does.
inline int64_t scale_run(const GemmOperand& operand) { return operand.scale.cols.run(); }

// The largest number that divides the offset of each of the operand's matrices; 0 for one matrix.
int64_t matrix_stride(const GemmOperand& operand);

bool exceeds_extent(const GemmProblem& problem);

// Why Hopper's FP8 tensor cores cannot take the product, or null.
const char* objection_of_fp8_cores(const GemmProblem& problem);

Extents extents_of(const GemmProblem& problem, const Tiling& tiling);

// What gemm_operands.cuh expects.
void write_operands(Source& out, const GemmProblem& problem);

// Everything that gemm_tiles.cuh and gemm_output.cuh expect, the epilogue included.
Source gemm_source(const GemmProblem& problem, const Tiling& tiling);

std::vector<Plan::Zeroed> absmax_results(const GemmProblem& problem);

}  // namespace jax_fp8::cuda
