// One thread's part of a call: it takes each of its tiles from their sums to their results.
#pragma once

#include "cpu/gemm/epilogue_runner.h"
#include "cpu/gemm/schedule.h"
#include "cpu/gemm/tile_product.h"
#include "multi_gemm_problem.h"

namespace jax_fp8::cpu {

class Worker {
 public:
  Worker(std::span<const GemmProblem> products, const Kernels& kernels, float* shared)
      : products_(products), kernels_(kernels), shared_(shared) {}

  void run(const Section& section, int64_t task);

  const AbsMaxBits& absmax(size_t product) const { return absmax_[product]; }
  bool met_infinity() const { return met_infinity_; }

 private:
  // A task's tile, or the slice of a column of tiles that it fills in.
  struct Place {
    int64_t batch, col_tile, step;
  };

  void start_section(const Section& section);
  bool keeps_packed_rows(const Section& next) const;
  OperandReader reader(const GemmOperand& operand, int64_t batch) const;
  TileProduct tile_at(const Place& place, const OperandReader& lhs, const OperandReader& rhs,
                      bool of_gate) const;
  void fill(const TileProduct& tile, int64_t slice);
  void multiply(const TileProduct& tile, int64_t batch, const Finish& finish);
  void look_for_infinity(const TileProduct& tile);
  void run_epilogue_on(const SumsTile& tile);

  const std::span<const GemmProblem> products_;
  const Kernels& kernels_;
  float* const shared_;
  const Section* section_ = nullptr;
  int64_t packed_batch_ = -1;
  // The second of each pair is a gate's.
  float *sums_[2], *turned_[2], *col_scales_[2], *row_scales_, *values_;
  std::optional<StreamScratch> stream_;
  std::optional<BlockedScratch> blocked_;
  Lookahead lookaheads_[kMaxEpilogueArrays];
  AbsMaxBits absmax_[kMaxProducts] = {};
  bool met_infinity_ = false;
};

}  // namespace jax_fp8::cpu
