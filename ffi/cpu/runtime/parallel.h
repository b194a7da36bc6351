// Runs numbered tasks on the caller and on a borrowed thread pool.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

namespace jax_fp8::cpu {

struct Pool {
  int64_t threads = 1;
  // Any thread that is at work on a call may use it.
  std::function<void(std::function<void()>)> schedule = {};
  // Whether a helper that has finished waits a moment for the next call. In a model that comes
  // sooner than the pool could wake it again.
  bool helpers_stand_by = false;
};

class Job;

// One thread's view of the tasks. Each thread starts on a stretch of its own, so that it walks
// memory in order and what it prefetches is its own, and then helps with the others' stretches.
class TaskQueue {
 public:
  TaskQueue(Job& job, int64_t thread) : job_(&job), thread_(thread), stretch_(thread) {}
  // For a thread that has all the tasks to itself.
  explicit TaskQueue(int64_t tasks) : own_tasks_(tasks) {}

  // The next task, or none at the end. Calling it says that the last one is finished.
  std::optional<int64_t> take();

 private:
  Job* const job_ = nullptr;
  const int64_t thread_ = 0, own_tasks_ = 0;
  int64_t stretch_ = 0, stage_ = 0, taken_ = 0;
};

// Calls `worker` on up to `threads` threads, each of which drains the queue, and returns when all
// tasks are done. Stage i is the tasks up to stage_ends[i], and starts when the stage before it is
// finished.
//
// A thread only ever waits for a task that another one is running, never for a helper to start, so
// a busy pool cannot deadlock it. After a moment it waits asleep. Workers run with IEEE subnormals,
// whatever their thread's mode was. A worker's exception is thrown here.
void run_stages(const Pool& pool, int64_t threads, std::span<const int64_t> stage_ends,
                const std::function<void(TaskQueue&)>& worker);

inline void run_tasks(const Pool& pool, int64_t threads, int64_t count,
                      const std::function<void(TaskQueue&)>& worker) {
  run_stages(pool, threads, {&count, 1}, worker);
}

}  // namespace jax_fp8::cpu
