// Fails each of a call's allocations in turn. The call must throw std::bad_alloc, or be right.
#include <cstdlib>
#include <new>

#include "runtime/shared_work.h"
#include "runtime/thread_pool.h"

namespace {

// Of the allocations on watched threads, those numbered from `first` to `last` fail.
thread_local bool watched = false;
std::atomic<int64_t> allocations = 0, first = 0, last = 0;

void* allocate_or_fail(size_t size, size_t alignment) {
  if (watched) {
    const int64_t number = allocations++;
    if (first <= number && number <= last) throw std::bad_alloc();
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, size) != 0) throw std::bad_alloc();
  return memory;
}

}  // namespace

void* operator new(size_t size) { return allocate_or_fail(size, alignof(max_align_t)); }
void* operator new(size_t size, std::align_val_t to) { return allocate_or_fail(size, size_t(to)); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }

namespace jax_fp8::test {
namespace {

enum class Victim { kCaller, kHelpers };

struct Outcome {
  bool injected, threw, right, recovered;
};

// On new threads, which have no scratch yet.
Outcome attempt(const Request& expected, Victim victim, Helpers helpers) {
  const Level level = eager(cpu::current_level());
  const Request request = expected.with_fresh_results();
  const Call call = request.call();
  Outcome outcome{};
  allocations = 0;
  std::thread([&] {
    {
      TestPool pool(3, helpers, victim == Victim::kHelpers ? +[] { watched = true; } : +[] {});
      watched = victim == Victim::kCaller;
      try {
        run(request.target, call, level, pool);
      } catch (const std::bad_alloc&) {
        outcome.threw = true;
      }
      watched = false;
    }
    outcome.right = same_results(request, expected);
    outcome.recovered = outcome.threw && same_results(solved(request, level), expected);
  }).join();
  outcome.injected = allocations > first;
  return outcome;
}

void fail_each_allocation(Victim victim, Helpers helpers, bool stays_exhausted) {
  for (const Request& request : shared_work()) {
    const Request expected = solved(request, cpu::current_level());
    int errors = 0;
    for (first = 0;; ++first) {
      last = stays_exhausted ? INT64_MAX : first.load();
      const Outcome outcome = attempt(expected, victim, helpers);
      CHECK(outcome.threw ? outcome.injected && outcome.recovered : outcome.right, "allocation ",
            first.load(), " of ", request);
      errors += outcome.threw;
      if (!outcome.injected) break;
    }
    CHECK(errors > 0, request);
  }
}

TEST(one_allocation_fails_on_the_caller) {
  fail_each_allocation(Victim::kCaller, Helpers::kAlongside, false);
}

TEST(memory_runs_out_on_the_caller) { fail_each_allocation(Victim::kCaller, Helpers::kLate, true); }

TEST(one_allocation_fails_on_a_helper) {
  fail_each_allocation(Victim::kHelpers, Helpers::kFirst, false);
}

TEST(memory_runs_out_on_the_helpers) {
  fail_each_allocation(Victim::kHelpers, Helpers::kFirst, true);
}

}  // namespace
}  // namespace jax_fp8::test
