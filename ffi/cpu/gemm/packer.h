// Turns windows of an operand into the words that a blocked kernel reads.
#pragma once

#include "cpu/gemm/operand_reader.h"
#include "cpu/gemm/plan.h"
#include "cpu/runtime/scratch.h"

namespace jax_fp8::cpu {

// Rows packed at once when they must be transposed: a multiple of every kernel's rows and lanes.
inline constexpr int64_t kTransposedRows = 96;

class Packer {
 public:
  Packer(const Kernels& kernels, const GemmPlan& plan, Arena& arena);

  // Writes words as [rows][k] if `along_k`, else as [k][rows].
  void pack(const OperandReader& from, Range rows, Range k, int term, bool along_k,
            const Words& to) const;

  // For a plan with a scaled run: each run's scales that pack() left out, as [run][rows].
  void pack_scales(const OperandReader& from, Range rows, Range k, float* to, int64_t stride) const;

 private:
  void read_words(const OperandReader& from, Range rows, Range k, int term, const Words& to) const;

  const Kernels& kernels_;
  const GemmPlan& plan_;
  const int64_t stride_;
  float *const staged_, *const words_, *const spare_;
};

}  // namespace jax_fp8::cpu
