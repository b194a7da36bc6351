#include "cpu/runtime/cores.h"

#include <algorithm>
#include <fstream>
#include <string>

#include "formats.h"

#ifdef __linux__
#include <sched.h>
#endif

namespace jax_fp8::cpu {
namespace {

constexpr int64_t kNoLimit = INT32_MAX;

// Version 2 has "quota period" in one file, and version 1 a file for each. No quota is "max" or -1.
int64_t quota_of(const std::filesystem::path& group) {
  int64_t quota = 0, period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? ceil_div(quota, period) : kNoLimit;
}

int64_t cores_in_affinity() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return kNoLimit;
}

}  // namespace

int64_t cores_in_quota(const std::filesystem::path& root) {
  int64_t cores = kNoLimit;
  // Each line is "number:controllers:path", with no controllers in version 2.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    auto group = root / "sys/fs/cgroup" / controllers;
    cores = std::min(cores, quota_of(group));
    for (const auto& name : std::filesystem::path(path).relative_path()) {
      cores = std::min(cores, quota_of(group /= name));
    }
  }
  return cores;
}

int64_t usable_cores() {
  static const int64_t cores = std::min(cores_in_affinity(), cores_in_quota());
  return cores;
}

}  // namespace jax_fp8::cpu
