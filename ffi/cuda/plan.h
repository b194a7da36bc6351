// A plan says which kernel serves a call, with its source and its launches. It is a pure function
// of the call's shapes and the hardware, so tracing and running arrive at the same one.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cuda/kernels/arguments.h"
#include "gemm_problem.h"
#include "quantize_problem.h"
#include "reduce_problem.h"

namespace jax_fp8::cuda {

struct Hardware {
  int architecture;  // The compute capability times ten.
  int multiprocessors;
};

// A stack of byte matrices, as the copy engine sees an operand. K is contiguous.
struct TensorLayout {
  int64_t k, rows, planes;
  int64_t row_stride, plane_stride;
  int box_rows;
};

struct Launch {
  const char* entry;
  int64_t blocks;
  int threads;
  int shared_bytes;
};

// Of a workspace and of each part of it, as cuBLASLt asks.
inline constexpr int64_t kWorkspaceAlignment = 256;

// A scale for each row, for each 1 x 128 tile, or for each 128 x 128 block.
enum class LibraryScales { kRows, kTiles, kBlocks };

// A product of two dense matrices with K contiguous, for cuBLASLt. Offsets are into the workspace.
struct LibraryProduct {
  // For the library's own use. This is what NVIDIA recommends on Hopper.
  static constexpr int64_t kScratchBytes = 32 << 20;

  struct Side {
    DType dtype;
    int64_t rows;
    LibraryScales scales;
    int64_t scale_offset;
  };

  std::array<Side, 2> sides;
  int64_t k;
  DType result;
  int64_t scratch_offset;
};

struct Plan {
  struct Zeroed {
    size_t result;
    int64_t bytes;
  };

  std::string name;    // The family, then what tells this kernel from its siblings.
  std::string source;  // Empty if there is nothing to launch.
  std::vector<Zeroed> zeroed = {};
  std::vector<Launch> launches = {};
  Extents extents = {};
  std::optional<std::array<TensorLayout, 2>> tensors = {};  // Of lhs and rhs.
  int64_t workspace_bytes = 0;
  std::optional<LibraryProduct> library = {};  // It follows the launches.
  std::string shape_class = {};  // The family, then the class of the call. decide() sets it.
};

struct Declined {
  std::string reason;
};
using Decision = std::variant<Plan, Declined>;

// Kernels count rows, columns and blocks in 32 bits, with room to step past the end.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 16);

Decision plan_cublaslt(const GemmProblem& problem, const Hardware& hardware);
Decision plan_wgmma(const GemmProblem& problem, const Hardware& hardware);
Decision plan_mma(const GemmProblem& problem, const Hardware& hardware);
Decision plan_reduce(const ReduceProblem& problem, const Hardware& hardware);
Decision plan_quantize(const QuantizeProblem& problem, const Hardware& hardware);

}  // namespace jax_fp8::cuda
