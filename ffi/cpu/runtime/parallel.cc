#include "cpu/runtime/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/runtime/float_mode.h"
#include "formats.h"

namespace jax_fp8::cpu {
namespace {

// A few times what it costs to sleep and be woken, and longer than the gaps between a model's
// products.
constexpr std::chrono::microseconds kMoment(250);

// Returns whether it became true within a moment.
template <typename Condition>
bool poll(Condition condition) {
  if (condition()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kMoment;
  while (std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
    if (condition()) return true;
  }
  return false;
}

void drain(TaskQueue& queue, const std::function<void(TaskQueue&)>& worker) {
  // XLA's threads flush subnormals, which would turn the smallest E8M0 scale into zero.
  const FloatMode mode(Subnormals::kKept);
  worker(queue);
}

// Where a helper stands by, and is handed its next job.
class alignas(64) Mailbox {
 public:
  // Fails if nobody stands by.
  bool deliver(std::shared_ptr<Job> job) {
    if (!change(kWaiting, kFilling)) return false;
    job_ = std::move(job);
    state_ = kFull;
    return true;
  }

  // Null if none comes within a moment.
  std::shared_ptr<Job> await() {
    if (!change(kVacant, kWaiting)) return nullptr;
    while (!poll([&] { return state_ == kFull; })) {
      if (change(kWaiting, kVacant)) return nullptr;
    }
    std::shared_ptr<Job> job = std::move(job_);
    state_ = kVacant;
    return job;
  }

 private:
  enum State { kVacant, kWaiting, kFilling, kFull };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  std::atomic<State> state_ = kVacant;
  std::shared_ptr<Job> job_;
};

// One for each helper's number. They are never destroyed, since a helper may outlive main().
Mailbox* mailbox_of(int64_t thread) {
  constexpr int64_t kCount = 256;
  static Mailbox* const all = new Mailbox[kCount];
  return thread < kCount ? all + thread : nullptr;
}

}  // namespace

// Outlives the call, because the pool may start a helper after the work is done.
class Job : public std::enable_shared_from_this<Job> {
 public:
  Job(const Pool& pool, int64_t threads, std::span<const int64_t> stage_ends,
      const std::function<void(TaskQueue&)>& worker)
      : pool_(&pool),
        worker_(&worker),
        threads_(threads),
        helpers_stand_by_(pool.helpers_stand_by),
        stages_(stage_ends.size()),
        stretches_(stage_ends.size() * threads) {
    int64_t start = 0;
    for (size_t i = 0; i < stage_ends.size(); ++i) {
      const int64_t count = stage_ends[i] - start;
      stages_[i].unfinished.store(count, std::memory_order_relaxed);
      stages_[i].open_stretches.store(std::min(count, threads), std::memory_order_relaxed);
      for (int64_t thread = 0; thread < threads; ++thread) {
        Stretch& stretch = stretches_[i * threads + thread];
        stretch.next.store(start, std::memory_order_relaxed);
        start += ceil_div(stage_ends[i] - start, threads - thread);
        stretch.end = start;
      }
    }
  }

  void help(int64_t thread) {
    if (!(state_.fetch_add(1, std::memory_order_acquire) & kClosed)) work(thread);
    if (--state_ == kClosed) wake_sleepers();
  }

  void finish() {
    work(0);
    state_ |= kClosed;
    wait_until([&] { return state_ == kClosed; });
    if (failure_) std::rethrow_exception(failure_);
  }

  // A task from `stretch`, or from the next that has one, which `stretch` then names.
  std::optional<int64_t> take(int64_t stage, int64_t& stretch) {
    std::atomic<int64_t>& open = stages_[stage].open_stretches;
    for (int64_t tried = 0; tried < threads_; ++tried) {
      Stretch& each = stretches_[stage * threads_ + stretch];
      // Looking first leaves a drained stretch's line shared, where adding would pull it away.
      if (each.next.load(std::memory_order_relaxed) < each.end) {
        const int64_t task = each.next.fetch_add(1, std::memory_order_relaxed);
        if (task + 1 == each.end) open.fetch_sub(1, std::memory_order_relaxed);
        if (task < each.end) return task;
      }
      if (open.load(std::memory_order_relaxed) == 0) break;
      stretch = (stretch + 1) % threads_;
    }
    return std::nullopt;
  }

  // Counts a thread's tasks as finished, and waits for the rest of the stage. Returns whether
  // there is another stage to go on to.
  bool leave_stage(int64_t stage, int64_t finished) {
    if (stage + 1 == std::ssize(stages_)) return false;
    std::atomic<int64_t>& unfinished = stages_[stage].unfinished;
    if (finished > 0 && (unfinished -= finished) == 0) wake_sleepers();
    wait_until([&] { return unfinished == 0 || failed_; });
    return !failed_;
  }

 private:
  struct alignas(64) Stage {
    std::atomic<int64_t> open_stretches, unfinished;
  };
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };

  static constexpr uint32_t kClosed = 1u << 31;
  // Waking a thread is a system call, so each thread wakes a few and they wake the rest.
  static constexpr int64_t kWokenByEach = 4;

  template <typename Condition>
  void wait_until(Condition condition) {
    if (poll(condition)) return;
    std::unique_lock lock(mutex_);
    has_slept_ = true;
    changed_.wait(lock, condition);
  }

  void wake_sleepers() {
    if (!has_slept_) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

  void start_helper(int64_t helper) {
    Mailbox* mailbox = helpers_stand_by_ ? mailbox_of(helper) : nullptr;
    if (mailbox && mailbox->deliver(shared_from_this())) return;
    pool_->schedule([first = shared_from_this(), helper, mailbox] {
      for (auto job = first; job; job = mailbox ? mailbox->await() : nullptr) job->help(helper);
    });
  }

  void wake_helpers(int64_t thread) {
    const int64_t first = thread * kWokenByEach + 1;
    try {
      for (int64_t helper = first; helper < std::min(first + kWokenByEach, threads_); ++helper) {
        if (stages_.back().open_stretches.load(std::memory_order_relaxed) == 0) return;
        start_helper(helper);
      }
    } catch (const std::bad_alloc&) {
      // The threads that did start can do it all.
    }
  }

  void work(int64_t thread) {
    try {
      wake_helpers(thread);
      TaskQueue queue(*this, thread);
      drain(queue, *worker_);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
      wake_sleepers();
    }
  }

  const Pool* pool_;
  const std::function<void(TaskQueue&)>* worker_;
  const int64_t threads_;
  const bool helpers_stand_by_;
  std::vector<Stage> stages_;
  std::vector<Stretch> stretches_;               // [stage][thread]
  alignas(64) std::atomic<uint32_t> state_ = 0;  // kClosed, plus the helpers at work.
  std::atomic<bool> failed_ = false, has_slept_ = false;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

std::optional<int64_t> TaskQueue::take() {
  if (!job_) return taken_ < own_tasks_ ? std::optional(taken_++) : std::nullopt;
  for (;; ++stage_, stretch_ = thread_) {
    if (const auto task = job_->take(stage_, stretch_)) {
      ++taken_;
      return task;
    }
    if (!job_->leave_stage(stage_, std::exchange(taken_, 0))) return std::nullopt;
  }
}

void run_stages(const Pool& pool, int64_t threads, std::span<const int64_t> stage_ends,
                const std::function<void(TaskQueue&)>& worker) {
  if (stage_ends.empty() || stage_ends.back() == 0) return;
  threads = std::min({pool.threads, threads, stage_ends.back()});
  if (threads > 1) return std::make_shared<Job>(pool, threads, stage_ends, worker)->finish();
  TaskQueue queue(stage_ends.back());
  drain(queue, worker);
}

}  // namespace jax_fp8::cpu
