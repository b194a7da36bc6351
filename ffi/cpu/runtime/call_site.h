// One place in a program that calls a target. Only its buffers' addresses change from run to run,
// so it is parsed and validated once. In a small model that would take a tenth of each step.
#pragma once

#include <cstring>
#include <memory>
#include <mutex>

#include "call.h"
#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"

namespace jax_fp8::cpu {

// Those of the operands, and then of the results.
using Addresses = std::span<void* const>;

class Prepared {
 public:
  virtual ~Prepared() = default;
  virtual void run_on(Addresses addresses, const Kernels& kernels, const Pool& pool) = 0;
};

// A problem, and where it keeps each buffer's address. It must not point into its call.
template <auto kDescribe>
class PreparedProblem final : public Prepared {
 public:
  explicit PreparedProblem(const Call& call) : problem_(kDescribe(numbered(call))) {
    for_each_address(problem_, [&](auto*& address) {
      if (address) places_.push_back({&address, reinterpret_cast<uintptr_t>(address) / kStep - 1});
    });
  }

  void run_on(Addresses addresses, const Kernels& kernels, const Pool& pool) override {
    for (const auto [place, buffer] : places_)
      std::memcpy(place, &addresses[buffer], sizeof(void*));
    run(problem_, kernels, pool);
  }

 private:
  struct Place {
    void* address;
    size_t buffer;
  };
  static constexpr uintptr_t kStep = alignof(float);

  // Each address tells which buffer it is, and faults if for_each_address has missed it.
  static Call numbered(Call call) {
    uintptr_t count = 0;
    for (auto* buffers : {&call.operands, &call.results}) {
      for (Buffer& buffer : *buffers) buffer.data = reinterpret_cast<void*>(++count * kStep);
    }
    return call;
  }

  decltype(kDescribe(Call())) problem_;
  std::vector<Place> places_;
};

struct CallSite {
  // Several devices may run one program at once. Only one of them uses what is prepared.
  std::mutex in_use;
  std::unique_ptr<Prepared> prepared;
};

}  // namespace jax_fp8::cpu
