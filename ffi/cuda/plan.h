// A plan says which kernel serves a call, with its source and its launches. It is a pure function
// of the call's shapes and the hardware, so tracing and running arrive at the same one.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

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

struct Plan {
  struct Zeroed {
    size_t result;
    int64_t bytes;
  };

  std::string name;    // The family, then what tells this kernel from its siblings.
  std::string source;  // Empty if there is nothing to launch.
  std::vector<Zeroed> zeroed = {};
  std::vector<Launch> launches = {};
  std::optional<std::array<TensorLayout, 2>> tensors = {};  // Of lhs and rhs.
  int64_t workspace_bytes = 0;
  std::string shape_class = {};  // The family, then the class of the call. decide() sets it.
};

struct Declined {
  std::string reason;
};
using Decision = std::variant<Plan, Declined>;

// Kernels count rows, columns and blocks in 32 bits, with room to step past the end.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 16);

Decision plan_wgmma(const GemmProblem& problem, const Hardware& hardware);
Decision plan_mma(const GemmProblem& problem, const Hardware& hardware);
Decision plan_reduce(const ReduceProblem& problem, const Hardware& hardware);
Decision plan_quantize(const QuantizeProblem& problem, const Hardware& hardware);

}  // namespace jax_fp8::cuda
