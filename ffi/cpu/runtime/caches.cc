#include "cpu/runtime/caches.h"

#include <algorithm>
#include <bit>
#include <fstream>
#include <string>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace jax_fp8::cpu {
namespace {

#ifdef __APPLE__
int64_t system_value(const char* name) {
  int64_t value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

Caches reported_caches() {
  const int64_t sharers = std::max<int64_t>(system_value("hw.perflevel0.cpusperl2"), 1);
  return {system_value("hw.perflevel0.l1dcachesize"),
          system_value("hw.perflevel0.l2cachesize") / sharers};
}
#else
// The CPUs in a hexadecimal mask such as "00000000,00010001".
int count_cpus(const std::string& mask) {
  int count = 0;
  for (const char digit : mask) {
    const size_t value = std::string_view("0123456789abcdef").find(digit);
    if (value != std::string_view::npos) count += std::popcount(value);
  }
  return count;
}

Caches reported_caches() {
  Caches caches{};
  for (int index = 0;; ++index) {
    const std::string folder = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index);
    int64_t level = 0, kibibytes = 0;
    std::string type, sharers;
    if (!(std::ifstream(folder + "/level") >> level)) return caches;
    std::ifstream(folder + "/type") >> type;
    std::ifstream(folder + "/size") >> kibibytes;
    std::ifstream(folder + "/shared_cpu_map") >> sharers;
    const int64_t share = kibibytes * 1024 / std::max(count_cpus(sharers), 1);
    if (level == 1 && type == "Data") caches.l1 = share;
    if (level == 2) caches.l2 = share;
  }
}
#endif

}  // namespace

Caches detect_caches(Caches typical) {
  static const Caches reported = reported_caches();
  // A hypervisor may report anything, and these bounds also bound the scratch memory.
  return {std::clamp<int64_t>(reported.l1 ? reported.l1 : typical.l1, 16 << 10, 128 << 10),
          std::clamp<int64_t>(reported.l2 ? reported.l2 : typical.l2, 256 << 10, 2 << 20)};
}

}  // namespace jax_fp8::cpu
