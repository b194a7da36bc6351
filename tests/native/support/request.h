// A call that owns its arrays and attributes, and the way that a handler runs it.
#pragma once

#include <map>
#include <string>

#include "cpu/runtime/launches.h"
#include "cpu/runtime/parallel.h"
#include "support/array.h"
#include "support/check.h"

namespace jax_fp8::test {

using cpu::Kernel;

// The rows of cpu::kTargets.
enum class Target { kGemm, kReduce, kQuantize, kAttention, kWrite, kMultiGemm, kRows };

struct Request {
  using Value = std::variant<std::monostate, int64_t, std::string, Shape, std::vector<float>>;

  Target target;
  std::vector<Array> operands = {}, results = {};
  std::map<std::string, Value> attributes = {{"version", kContractVersion}};

  Call call() const;
  Request with_fresh_results() const;
};

std::ostream& operator<<(std::ostream& out, const Request& request);

// Why the call is refused, or empty if it is valid.
std::string refusal(const Request& request);

void run(Target target, const Call& call, const Level& level, const cpu::Pool& pool);

// The kernels that were launched, as a set of bits.
using Launches = uint32_t;
constexpr Launches just(Kernel kernel) { return 1u << static_cast<int>(kernel); }

// Runs on this thread alone.
Launches run(const Request& request, const Level& level);

}  // namespace jax_fp8::test
