// How many threads this process can keep busy. XLA's pool may have more: it ignores a container's
// quota, and grows with the number of host devices.
#pragma once

#include <cstdint>
#include <filesystem>

namespace jax_fp8::cpu {

// The CPU quota of the process's control group and of those above it, rounded up to whole cores.
// Tests give another `root`.
int64_t cores_in_quota(const std::filesystem::path& root = "/");

// That, or the cores that the process may run on if they are fewer. They are counted once.
int64_t usable_cores();

}  // namespace jax_fp8::cpu
