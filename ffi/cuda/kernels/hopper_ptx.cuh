// The instructions that only sm_90a has. The tests swap this file for a software model too.
// Addresses are offsets into the block's shared memory.
#pragma once

#include "base.cuh"

#define CLUSTER_KERNEL(name, threads, blocks)                                             \
  extern "C" __global__ void __launch_bounds__(threads, 1) __cluster_dims__(blocks, 1, 1) \
      name(const __grid_constant__ Arguments args)

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

template <int kCount>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kCount));
}
template <int kCount>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kCount));
}

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes initialized barriers visible to the cluster and to the copy engine.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::: "memory");
}

// What this thread wrote before is visible to those who then see the phase end.
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and keeps the phase open until copies have delivered `bytes`.
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives at the barrier with this address in block `rank` of the cluster.
DEVICE void barrier_arrive_in(u32 barrier, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(barrier), "r"(rank));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote) : "memory");
}

// Whether the phase of this parity is over. On a new barrier, parity 1 is.
DEVICE bool barrier_try_wait(u32 barrier, u32 parity) {
  u32 over;
  asm volatile(
      "{\n.reg .pred over;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2;\n"
      "selp.u32 %0, 1, 0, over;\n}"
      : "=r"(over)
      : "r"(barrier), "r"(parity)
      : "memory");
  return over;
}

// Starts to copy the map's box at (k, row, plane). Elements outside the tensor arrive as zeros.
DEVICE void copy_box(u32 to, const TensorMap& map, int k, int row, int plane, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(k), "r"(row), "r"(plane), "r"(barrier)
      : "memory");
}

// The same, to this address and barrier in each block whose bit is set in `ranks`.
DEVICE void multicast_box(u32 to, const TensorMap& map, int k, int row, int plane, u32 barrier,
                          u16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(k), "r"(row), "r"(plane), "r"(barrier), "h"(ranks)
      : "memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillRunning>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Stops the compiler from moving uses of the sums across a fence or a wait.
template <int kCount>
DEVICE void hold_registers(float (&sums)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i]) : : "memory");
}

// Starts sums[64 x 2 kCount] (+)= a[64 x 32] * b[2 kCount x 32]^T. In warp w of the warpgroup,
// sums[i] is row 16w + lane / 4 + i / 2 % 2 * 8 and column i / 4 * 8 + lane % 4 * 2 + i % 2.
// The register lists depend on the width, so the host writes the WGMMA_ macros.
template <int kCount>
DEVICE void wgmma(float (&sums)[kCount], u64 a, u64 b, bool accumulate) {
  asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, " WGMMA_ACCUMULATE ", 0;\n" WGMMA_INSTRUCTION
               ", keep, 1, 1;\n}"
               : WGMMA_SUMS(sums)
               : "l"(a), "l"(b), "r"(u32{accumulate}));
}
