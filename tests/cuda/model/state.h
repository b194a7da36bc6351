// The model's insides, shared by its source files.
#pragma once

#include <setjmp.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

namespace machine {

// Tests set and read this through ctypes.
struct Controls {
  int architecture = 90, multiprocessors = 4, driver_version = 13000;
  int device = 0;  // Whose stream the next call gets.
  int compiles = 0, module_loads = 0, graph_replays = 0;
  int second_multiprocessors = 0;  // If not zero, there is a second GPU with so many.
  int context_calls = 0;
  int cublas_version = 130100;
  int cublas_declines = 0;  // Whether it finds no kernel for a valid product.
  int64_t ticks = 0;        // The model's clock: how often a thread has been resumed.
  char find[128] = {}, replacement[128] = {};  // An edit to the kernels' source: a planted fault.
};
extern "C" Controls controls;

struct Region {
  const char* begin;
  size_t bytes;
  bool writable;
};

struct TensorMap {
  const unsigned char* data;
  int64_t sizes[3], strides[2];
  int box_rows;
};

struct Rendezvous {
  u32 waiting = 0, generation = 0;
};

struct Barrier {
  u32 arrivals, missing, phase = 0;
  int64_t bytes = 0;
};

struct Block {
  // Dynamic shared memory promises only 16-byte alignment, so the model gives it no more.
  static constexpr u32 kSharedBase = 1024 + 16;

  u32 index, running;
  std::vector<unsigned char> shared;
  std::map<u32, Barrier> barriers = {};
  Rendezvous all = {};

  unsigned char* at(u32 address, u32 bytes);
};

struct Warp {
  Rendezvous all;
  Words brought[2][32];
  u32 slowness;
};

struct Wgmma {
  float* sums;
  int count;
  const float *a_values, *b_values;
  u64 a, b;
  bool accumulate;
};

struct Thread {
  Block* block;
  Warp* warp;
  u32 index;
  jmp_buf resume;
  bool started = false, finished = false;
  const u32* awaited = nullptr;  // It sleeps while this word has the value below.
  u32 asleep_at = 0;

  bool fenced = false;
  std::vector<Wgmma> uncommitted = {};
  std::vector<std::vector<Wgmma>> committed = {};
};

extern thread_local Thread* current;
Block& cluster_block(u32 rank);
void sleep_while(const u32& word, u32 value);
void let_others_run();
void finish_later(std::function<void()> copy);

struct Grid {
  void (*kernel)(const void* arguments);
  const void* arguments;
  u32 blocks, threads, shared_bytes, cluster;
  const std::vector<Region>* regions;
};
// Returns what went wrong, or nothing.
std::string run(const Grid& grid);

// What the driver keeps for the thread that is in a handler.
struct CallState {
  std::vector<Region> regions;
  bool capturing = false;
  std::vector<std::function<std::string()>> graph;
};
extern thread_local CallState call_state;

// Zero if there is none.
intptr_t current_context();
// Does the work, or adds it to the graph that is being captured. The work returns what went wrong.
int enqueue(std::function<std::string()> work);

}  // namespace machine
