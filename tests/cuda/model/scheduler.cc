// Runs a grid, one cluster at a time, with a fiber for each thread.
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <memory>
#include <random>

#include "state.h"

namespace machine {

thread_local Thread* current;

namespace {

constexpr size_t kStackBytes = 64 * 1024;

struct Cluster {
  const Grid& grid;
  std::minstd_rand random;
  char* stacks;
  std::deque<Block> blocks = {};
  std::deque<Warp> warps = {};
  std::deque<Thread> threads = {};
  std::vector<std::function<void()>> copies = {};
  Rendezvous all = {};
  jmp_buf scheduler = {}, abandon = {};
  std::string error = {};
};
thread_local Cluster* cluster;

void meet(Rendezvous& point, u32 expected) {
  if (++point.waiting < expected) return sleep_while(point.generation, point.generation);
  point = {0, point.generation + 1};
}

void thread_main() {
  cluster->grid.kernel(cluster->grid.arguments);
  if (!current->committed.empty() || !current->uncommitted.empty()) fail("exit during a wgmma");
  current->finished = true;
  --current->block->running;
  _longjmp(cluster->scheduler, 1);
}

// makecontext only starts a fiber. Switches are jumps, which make no system call.
void switch_to(size_t i) {
  current = &cluster->threads[i];
  std::atomic_ref(controls.ticks).fetch_add(1, std::memory_order_relaxed);
  if (_setjmp(cluster->scheduler)) return;
  if (current->started) _longjmp(current->resume, 1);
  current->started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = cluster->stacks + i * kStackBytes;
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

bool is_ready(const Thread& thread) {
  return !thread.finished && !(thread.awaited && *thread.awaited == thread.asleep_at);
}

void finish_a_copy() {
  auto& copies = cluster->copies;
  std::swap(copies[cluster->random() % copies.size()], copies.back());
  copies.back()();
  copies.pop_back();
}

// Some warps run far more often than others, so that a missing wait shows.
void schedule() {
  for (bool alive = true; alive;) {
    alive = false;
    for (size_t w = 0; w < cluster->warps.size(); ++w) {
      const bool turn = cluster->random() % cluster->warps[w].slowness == 0;
      const u32 order = cluster->random() % 32;
      for (u32 lane = 0; lane < 32; ++lane) {
        const size_t i = 32 * w + (lane ^ order);
        if (!is_ready(cluster->threads[i])) continue;
        alive = true;
        if (!turn) break;
        switch_to(i);
      }
    }
    if (!cluster->copies.empty() && (!alive || cluster->random() % 4 == 0)) {
      finish_a_copy();
      alive = true;
    }
  }
  if (!std::ranges::all_of(cluster->threads, &Thread::finished)) fail("deadlock");
}

std::string run_cluster(const Grid& grid, u32 first_block, char* stacks) {
  Cluster state{grid, std::minstd_rand(first_block + grid.blocks), stacks};
  for (u32 b = first_block; b < first_block + grid.cluster; ++b) {
    // All ones is NaN in every format but FNUZ, so reading unwritten memory spoils a result.
    state.blocks.push_back({b, grid.threads, std::vector<unsigned char>(grid.shared_bytes, 0xFF)});
    for (u32 t = 0; t < grid.threads; ++t) {
      if (t % 32 == 0) state.warps.push_back({{}, {}, state.random() % 4 ? 1u : 12u});
      state.threads.push_back({&state.blocks.back(), &state.warps.back(), t, {}});
    }
  }
  cluster = &state;
  if (!_setjmp(state.abandon)) schedule();
  return state.error;
}

const Region* region_of(const void* address) {
  for (const Region& region : *cluster->grid.regions) {
    if (address >= region.begin && address < region.begin + region.bytes) return &region;
  }
  fail("access outside every buffer");
}

}  // namespace

std::string run(const Grid& grid) {
  // XLA's threads flush subnormals, and a GPU does not.
  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetenv(FE_DFL_ENV);
  const std::unique_ptr<char[]> stacks(new char[grid.cluster * grid.threads * kStackBytes]);
  std::string error;
  for (u32 done = 0; done < grid.blocks && error.empty(); done += grid.cluster) {
    error = run_cluster(grid, grid.blocks - grid.cluster - done, stacks.get());
  }
  std::fesetenv(&saved);
  return error;
}

void fail(const char* what) {
  cluster->error = what;
  _longjmp(cluster->abandon, 1);
}

void let_others_run() {
  if (!_setjmp(current->resume)) _longjmp(cluster->scheduler, 1);
}

void sleep_while(const u32& word, u32 value) {
  current->awaited = &word;
  current->asleep_at = value;
  let_others_run();
  current->awaited = nullptr;
}

void finish_later(std::function<void()> copy) { cluster->copies.push_back(std::move(copy)); }

Block& cluster_block(u32 rank) {
  if (rank >= cluster->blocks.size()) fail("no such block in the cluster");
  if (cluster->blocks[rank].running == 0) fail("access to a block that has exited");
  return cluster->blocks[rank];
}

unsigned char* Block::at(u32 address, u32 bytes) {
  if (address < kSharedBase || address - kSharedBase + bytes > shared.size()) {
    fail("access outside shared memory");
  }
  return shared.data() + (address - kSharedBase);
}

u32 thread_index() { return current->index; }
u32 block_index() { return current->block->index; }
u32 block_count() { return cluster->grid.blocks; }
u32 cluster_rank() { return block_index() % cluster->grid.cluster; }
unsigned char* shared_memory() { return current->block->shared.data(); }
u32 shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - shared_memory() + Block::kSharedBase;
}

void sync_block() { meet(current->block->all, cluster->grid.threads); }
void sync_cluster() { meet(cluster->all, cluster->threads.size()); }

const Words* exchange(const Words& mine) {
  Words* brought = current->warp->brought[current->warp->all.generation % 2];
  brought[current->index % 32] = mine;
  meet(current->warp->all, 32);
  return brought;
}

void check_access(const void* address, int bytes, bool writes) {
  const Region* region = region_of(address);
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail("misaligned access");
  if (static_cast<const char*>(address) + bytes > region->begin + region->bytes) {
    fail("access past the end of a buffer");
  }
  if (writes && !region->writable) fail("write to an operand");
}

// A narrow element's word may reach past its buffer's end, as it does in XLA's own atomics.
void check_atomic(const void* word) {
  if (reinterpret_cast<uintptr_t>(word) % 4) fail("misaligned atomic");
  check_access(word, 1, true);
  let_others_run();
}

}  // namespace machine
