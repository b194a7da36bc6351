// The table of CPU levels, and which one is in use.
#pragma once

#include <span>
#include <string_view>

#include "cpu/kernels.h"

namespace jax_fp8::cpu {

struct Level {
  std::string_view name;
  Kernels kernels;
  bool (*usable)();
  // Whether it beats the level below on this CPU. If not, it is used only when it is named.
  bool pays = true;

  bool is_model() const { return name.ends_with("-model"); }
};

// From `portable` to the fastest, then any software models.
std::span<const Level> levels();

// The selected level, or else the best that this machine has. On its first use a level checks
// itself. If it fails, that is reported once on stderr, and the next one down takes its place.
const Level& current_level();

// Refuses an unknown level, or one that this machine lacks.
void select_level(std::string_view name);

}  // namespace jax_fp8::cpu
