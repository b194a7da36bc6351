// Results do not depend on the threads that compute them.
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "cpu/gemm/schedule.h"
#include "cpu/runtime/cores.h"
#include "gemm/product.h"
#include "quantize/conversion.h"
#include "runtime/shared_work.h"
#include "runtime/thread_pool.h"

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace jax_fp8::test {
namespace {

LEVEL_TEST(same_bits_on_any_number_of_threads) {
  for (const Request& request : shared_work()) {
    const Request expected = solved(request, level);
    TestPool pool(guard == Guard::kAfter ? 2 : 7, Helpers::kAlongside);
    CHECK(same_results(solved(request, eager(level), pool), expected), request);
    CHECK(pool.scheduled() > 0, request);
  }
}

// Products of each kind of schedule, and enough of each for 64 threads.
std::vector<Product> work_for_many_threads() {
  const Scaling blocks{kF32, 1, 128};
  Product grouped = random_product({70, 1500, 140, {true, true}, kBF16});
  grouped.rhs = {random_array(kE4M3FN, {3, 1500, 140}, Values::kReal), {2}};
  grouped.group_sizes = array_of(kS32, {3}, {30, 1, 32});
  return {random_product({1, 2100, 140, {true, true}, kBF16, kE4M3FN, {}, blocks}),
          random_product({2, 4200, 40, {true, false}, kF32}),
          random_product({32, 1700, 140, {true, true}, kE5M2, kE4M3FN, blocks, blocks}),
          random_product({530, 200, 40, {true, false}, kF32}), grouped};
}

LEVEL_TEST(same_bits_on_a_pool_of_64) {
  for (const Product& product : work_for_many_threads()) {
    const Request request = product.request();
    TestPool pool(64, guard == Guard::kAfter ? Helpers::kAlongside : Helpers::kFirst);
    CHECK(same_results(solved(request, eager(level), pool), solved(request, level)), request);
    // Helpers stop waking others once the tasks have run out.
    CHECK(pool.scheduled() > 0 && pool.scheduled() < 64, request);
  }
}

// K is long, so the shared block is filled and used several times over.
TEST(same_bits_when_the_shared_block_is_reused) {
  const Level level = eager(cpu::current_level());
  const Request request = Product{{random_array(kBF16, {5, 32, 40000}, Values::kReal), {2}, {0}},
                                  {random_array(kE4M3FN, {1, 130, 40000}, Values::kReal), {2}, {0}}}
                              .request();
  const GemmProblem problem = describe_gemm(request.call());
  const auto schedule = cpu::schedule_gemm({&problem, 1}, level.kernels, 8);
  CHECK(schedule.shared_floats > 0 && schedule.stage_ends.size() >= 4);
  TestPool pool(8, Helpers::kAlongside);
  CHECK(same_results(solved(request, level, pool), solved(request, level)));
}

TEST(each_task_runs_once_and_after_the_stages_before_it) {
  const int64_t ends[] = {3, 3, 200, 201, 1000};
  for (const Helpers helpers : {Helpers::kAlongside, Helpers::kFirst, Helpers::kLate}) {
    std::vector<std::atomic<int>> runs(1000);
    std::atomic<int64_t> finished = 0, early = 0;
    TestPool pool(64, helpers);
    cpu::run_stages(pool, 64, ends, [&](cpu::TaskQueue& queue) {
      while (const auto task = queue.take()) {
        const int64_t* end = std::ranges::upper_bound(ends, *task);
        early += end != ends && finished < end[-1];
        std::this_thread::yield();
        ++runs[*task];
        ++finished;
      }
    });
    CHECK(early == 0 && std::count(runs.begin(), runs.end(), 1) == 1000);
  }
}

TEST(all_64_threads_join_in_and_none_wakes_more_than_four) {
  TestPool helpers(64, Helpers::kAlongside);
  std::atomic<int> most_woken = 0, arrived = 0;
  const cpu::Pool pool{64, [&](std::function<void()> task) {
                         thread_local int woken = 0;
                         if (++woken > most_woken) most_woken = woken;
                         helpers.schedule(std::move(task));
                       }};
  cpu::run_tasks(pool, 64, 64, [&](cpu::TaskQueue& queue) {
    ++arrived;
    while (arrived < 64) std::this_thread::yield();
    while (queue.take()) {
    }
  });
  CHECK(helpers.scheduled() == 63 && most_woken <= 4, most_woken.load());
}

TEST(helpers_that_stand_by_serve_later_calls_from_any_caller) {
  TestPool helpers(4, Helpers::kAlongside);
  const cpu::Pool pool{4, helpers.schedule, true};
  constexpr int kCallers = 2, kCalls = 300, kTasks = 40;
  std::atomic<int> done = 0;
  std::vector<std::thread> callers;
  for (int i = 0; i < kCallers; ++i) {
    callers.emplace_back([&] {
      for (int call = 0; call < kCalls; ++call) {
        cpu::run_tasks(pool, 4, kTasks, [&](cpu::TaskQueue& queue) {
          while (queue.take()) ++done;
        });
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  CHECK(done == kCallers * kCalls * kTasks);
  CHECK(helpers.scheduled() < kCallers * kCalls * 3, "no helper was reused");
}

// The kernel's word for the state of a thread: R if it runs or would, and S if it sleeps.
char state_of(const std::filesystem::path& thread) {
  std::string line;
  std::getline(std::ifstream(thread / "stat"), line);
  return line[line.rfind(')') + 2];
}

TEST(a_thread_that_waits_for_a_long_task_sleeps) {
  if (!std::filesystem::exists("/proc/thread-self")) return;
  const auto caller = std::filesystem::canonical("/proc/thread-self");
  const auto caller_id = std::this_thread::get_id();
  TestPool pool(2, Helpers::kAlongside);
  std::atomic<bool> is_helping = false, slept = false;
  cpu::run_tasks(pool, 2, 2, [&](cpu::TaskQueue&) {
    if (std::this_thread::get_id() == caller_id) {
      while (!is_helping) std::this_thread::yield();
      return;
    }
    is_helping = true;
    for (int looks = 0, asleep = 0; looks < 20000 && !slept; ++looks) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      asleep = state_of(caller) == 'S' ? asleep + 1 : 0;
      slept = asleep == 5;
    }
  });
  CHECK(slept);
}

TEST(a_containers_quota_limits_the_cores) {
  const auto root = std::filesystem::temp_directory_path() / ("cgroups" + std::to_string(getpid()));
  const auto write = [&](const std::string& name, const char* text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  write("proc/self/cgroup", "0::/pod/box\n");
  write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  CHECK(cpu::cores_in_quota(root) > 1 << 20);
  write("sys/fs/cgroup/pod/cpu.max", "650000 100000\n");
  CHECK(cpu::cores_in_quota(root) == 7);
  // Inside a container, version 1 shows the container's own group as the root.
  write("proc/self/cgroup", "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n0::/\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  CHECK(cpu::cores_in_quota(root) > 1 << 20);
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "20000\n");
  CHECK(cpu::cores_in_quota(root) == 1);
  std::filesystem::remove_all(root);
}

TEST(a_task_that_throws_releases_the_threads_that_wait_for_its_stage) {
  const int64_t ends[] = {8, 100};
  TestPool pool(8, Helpers::kAlongside);
  std::atomic<int> later_tasks = 0;
  bool threw = false;
  try {
    cpu::run_stages(pool, 8, ends, [&](cpu::TaskQueue& queue) {
      while (const auto task = queue.take()) {
        if (*task == 5) throw std::bad_alloc();
        later_tasks += *task >= 8;
      }
    });
  } catch (const std::bad_alloc&) {
    threw = true;
  }
  CHECK(threw && later_tasks == 0);
}

TEST(the_caller_or_one_helper_can_do_it_all) {
  const Level& level = cpu::current_level();
  for (const Request& request : shared_work()) {
    const Request expected = solved(request, level);
    for (const Helpers helpers : {Helpers::kFirst, Helpers::kLate}) {
      TestPool pool(3, helpers);
      CHECK(same_results(solved(request, eager(level), pool), expected), request);
      CHECK(pool.scheduled() > 0, request);
    }
  }
}

TEST(many_callers_share_a_pool) {
  const Level& level = cpu::current_level();
  std::vector<Request> expected;
  for (const Request& request : shared_work()) expected.push_back(solved(request, level));
  TestPool pool(3, Helpers::kAlongside);
  constexpr size_t kCallers = 8;
  std::atomic<size_t> matches = 0;
  std::vector<std::thread> callers;
  for (size_t first = 0; first < kCallers; ++first) {
    callers.emplace_back([&, first] {
      for (size_t i = 0; i < expected.size(); ++i) {
        const Request& request = expected[(first + i) % expected.size()];
        matches += same_results(solved(request, eager(level), pool), request);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  CHECK(matches == kCallers * expected.size());
}

// As XLA's threads do.
void flush_subnormals() {
#if defined(__SSE2__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  asm volatile("msr fpcr, %0" ::"r"(mode | 1 << 24));
#endif
}

bool flushes_subnormals() {
  volatile float smallest_normal = 0x1p-126f;
  return bits_of(smallest_normal / 2) == 0;
}

LEVEL_TEST(a_thread_that_flushes_subnormals_gets_the_same_bits_and_keeps_its_mode) {
  const Array smallest_scale = array_of(kE8M0, {1, 1}, {0x1p-127});
  Product product = random_product({1, 1031, 301});
  product.rhs.scale = smallest_scale;
  product.rhs.block = {0, 0};
  const Conversion widened{product.rhs.data, kF32, {0, 0}, false, kOther, smallest_scale};
  for (const Request& request : {product.request(), widened.request()}) {
    const Request expected = solved(request, level);
    TestPool pool(2, Helpers::kFirst, flush_subnormals);
    CHECK(same_results(solved(request, eager(level), pool), expected), request);
    CHECK(pool.scheduled() > 0, request);

    bool same = false, still_flushes = false;
    std::thread([&] {
      flush_subnormals();
      same = same_results(solved(request, level), expected);
      still_flushes = flushes_subnormals();
    }).join();
    CHECK(same && still_flushes, request);
  }
}

}  // namespace
}  // namespace jax_fp8::test
