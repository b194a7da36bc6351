// The table of kernel families, and the choice among them that JAX_FP8_CUDA makes.
#pragma once

#include <functional>
#include <set>

#include "cuda/kernels/arguments.h"
#include "cuda/plan.h"

namespace jax_fp8::cuda {

using Names = std::set<std::string, std::less<>>;

// The families in play. `auto` takes one only for the classes of shapes in which it has won.
struct Selection {
  Names families;
  const Names* winners = nullptr;  // Null for a named family.
};

// `choice` is a value of JAX_FP8_CUDA. Only `auto` asks for the winners.
Selection select_families(std::string_view choice, const std::function<const Names&()>& winners);

// A call as it arrives. If it names its `family`, it may end with a result of bytes: its workspace.
struct Site {
  explicit Site(Call whole);

  Call call;  // Without those two.
  std::string_view family;
  std::optional<Buffer> workspace;
};

// The plan of the first selected family that takes the call. Throws if the call is invalid, or a
// named family cannot run on the hardware at all.
Decision decide(std::string_view target, const Call& call, const Selection& selection,
                const Hardware& hardware);

// The call's addresses. Tensor maps and the workspace are left for the launcher.
Arguments arguments_of(std::string_view target, const Call& call);

}  // namespace jax_fp8::cuda
