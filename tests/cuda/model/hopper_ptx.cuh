// Stands in for ffi/cuda/kernels/hopper_ptx.cuh.
#pragma once

#include "ptx.cuh"

#define CLUSTER_KERNEL(name, threads, blocks) \
  extern "C" const int cluster_size = blocks; \
  KERNEL(name, threads, 1)

using machine::barrier_init, machine::barrier_try_wait, machine::shared_address;
using machine::sync_cluster, machine::wgmma_commit, machine::wgmma_fence;

// All that the model knows of these is that the whole warp must reach them.
template <int>
void shrink_registers() {
  sync_warp();
}
template <int>
void grow_registers() {
  sync_warp();
}

inline void publish_barriers() {}
inline void hold_registers(float*) {}

inline void barrier_arrive(u32 barrier) {
  machine::barrier_arrive(barrier, machine::cluster_rank(), 0);
}
inline void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  machine::barrier_arrive(barrier, machine::cluster_rank(), bytes);
}
inline void barrier_arrive_in(u32 barrier, u32 rank) { machine::barrier_arrive(barrier, rank, 0); }

inline void multicast_box(u32 to, const TensorMap& map, int k, int row, int plane, u32 barrier,
                          u16 ranks) {
  machine::copy_box(to, &map, k, row, plane, barrier, ranks);
}
inline void copy_box(u32 to, const TensorMap& map, int k, int row, int plane, u32 barrier) {
  multicast_box(to, map, k, row, plane, barrier, 1 << machine::cluster_rank());
}

template <int kStillRunning>
void wgmma_wait() {
  machine::wgmma_wait(kStillRunning);
}
template <int kCount>
void wgmma(float (&sums)[kCount], u64 a, u64 b, bool accumulate) {
  machine::wgmma(WGMMA_INSTRUCTION, sums, kCount, a, b, accumulate);
}
