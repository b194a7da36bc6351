#include "runtime/thread_pool.h"

namespace jax_fp8::test {

TestPool::TestPool(int64_t size, Helpers helpers, void (*prepare)()) {
  threads = size;
  schedule = [=, this](std::function<void()> task) { start(std::move(task), helpers, prepare); };
}

void TestPool::start(std::function<void()> task, Helpers helpers, void (*prepare)()) {
  std::unique_lock lock(mutex_);
  ++scheduled_;
  if (helpers == Helpers::kLate) return late_.push_back(std::move(task));
  std::atomic<bool> running = false;
  std::thread& thread = started_.emplace_back([&running, prepare, task = std::move(task)] {
    prepare();
    running = true;
    task();
  });
  lock.unlock();
  while (!running) std::this_thread::yield();
  if (helpers == Helpers::kFirst) thread.join();
}

TestPool::~TestPool() {
  for (std::thread& thread : started_) {
    if (thread.joinable()) thread.join();
  }
  for (const auto& task : late_) task();
}

}  // namespace jax_fp8::test
