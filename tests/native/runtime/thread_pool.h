// A thread pool that puts a call's helpers where a test needs them.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "cpu/runtime/parallel.h"

namespace jax_fp8::test {

enum class Helpers {
  kAlongside,  // Each has started by the time that the thread which asked for it goes on.
  kFirst,      // Each finishes before that thread goes on, so the first takes every task.
  kLate,       // None starts until the pool is destroyed.
};

// Gives each helper a new thread, which runs `prepare` first.
class TestPool : public cpu::Pool {
 public:
  TestPool(int64_t size, Helpers helpers, void (*prepare)() = [] {});
  ~TestPool();

  int64_t scheduled() const { return scheduled_; }

 private:
  void start(std::function<void()> task, Helpers helpers, void (*prepare)());

  std::atomic<int64_t> scheduled_ = 0;
  std::mutex mutex_;
  std::list<std::thread> started_;
  std::list<std::function<void()>> late_;
};

}  // namespace jax_fp8::test
