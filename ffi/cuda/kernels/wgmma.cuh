// The `wgmma` family, for Hopper. A block stays on its SM and takes tile after tile. One warp
// fills a ring of shared memory by TMA, and two warpgroups each multiply 64 of the block's 128 rows
// out of it. The blocks of a cluster lie one above the other, and each loads a share of the right
// operand for all. While the warpgroups run an epilogue, the next tile is already loading.
//
// Three more warps bring the scales into shared memory ahead of their use, so that no math warp
// waits for one: two for those that change along K, and one for those of the whole sum.
#pragma once

#include "gemm_output.cuh"
#include "hopper_ptx.cuh"

constexpr int kBlockRows = kTileM / kCluster;
constexpr int kStep = 128;  // Of K: a row of the 128-byte swizzle, and a block of scales.
constexpr int kSteps = ceil_div(kK, kStep);
constexpr int kMathWarps = 8, kLoaderWarp = 8, kFinalScaleWarp = 9, kFirstStepScaleWarp = 10;
constexpr bool kHasStepScales = Lhs::kScalesPartialSums || Rhs::kScalesPartialSums;
constexpr int kParts = kTileN / kWidth;  // Instructions side by side.

constexpr u32 kLhsBytes = kBlockRows * kStep, kStageBytes = kLhsBytes + kTileN * kStep;
constexpr u32 kSwizzleBytes = 8 * kStep;  // The swizzle repeats every 8 rows.

// A warp turns 16 x 32 sums at a time from the instruction's layout into rows. Two spare FourSums
// put the four rows that half a warp writes into different banks. Odd rows swap their FourSums in
// pairs, which does the same for the two rows that a quarter of a warp reads.
struct Staging {
  FourSums fours[16][8 + 2];

  DEVICE FourSums& at(int row, int four) { return fours[row][four ^ row % 2]; }
};

// A step has a scale for each column, or else one for each instruction's columns.
constexpr int kStepCols = kScalePerColumn ? kTileN : kParts;
struct alignas(16) StepScales {
  float rows[kBlockRows], cols[kStepCols];
};
struct alignas(16) FinalScales {
  float rows[kBlockRows], cols[kTileN];
};

// Shared memory holds the stages, this, and two barriers for each stage and for the final scales.
struct Shared {
  Staging staging[kMathWarps];
  FinalScales final_scales;
  StepScales step_scales[kStages];
};
constexpr u32 kSharedOffset = kStages * kStageBytes;
constexpr u32 kBarrierOffset = kSharedOffset + sizeof(Shared);
static_assert(kSwizzleBytes + kBarrierOffset + 16 * (kStages + 1) <= kSharedBytes);
static_assert(kBlockRows == 16 * kMathWarps);

DEVICE void wait_for_phase(u32 barrier, u32 parity) {
  while (!barrier_try_wait(barrier, parity)) continue;
}

// One arrival for the warp, once each lane has done its reading or writing.
DEVICE void arrive_as_warp(u32 barrier) {
  sync_warp();
  if (thread_index() % 32 == 0) barrier_arrive(barrier);
}

// Hands the final scales from their warp to the math warps, once a tile. A ring of one stage.
struct Handover {
  u32 base;
  u32 lap = 0;

  DEVICE u32 filled() const { return base + kBarrierOffset + 16 * kStages; }
  DEVICE u32 drained() const { return filled() + 8; }
};

// A position in the ring. Each thread that uses it advances its own.
struct Ring {
  u32 base;
  u32 stage = 0, lap = 0;

  DEVICE u32 lhs() const { return base + stage * kStageBytes; }
  DEVICE u32 rhs() const { return lhs() + kLhsBytes; }
  DEVICE u32 filled() const { return base + kBarrierOffset + 16 * stage; }
  DEVICE u32 drained() const { return filled() + 8; }

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }
  DEVICE void wait_until_filled() const { wait_for_phase(filled(), lap); }
  // Waits for the lap before, so the first lap passes at once.
  DEVICE void wait_until_drained() const { wait_for_phase(drained(), lap ^ 1); }
  // Every loader of the cluster writes into this block's stage, so each must hear of it.
  DEVICE void release() const {
    if (thread_index() % 32 < kCluster) barrier_arrive_in(drained(), thread_index() % 32);
    sync_warp();
  }
};

// Describes K-major rows under the 128-byte swizzle. Bits 0-13 hold the address and bits 32-45 the
// distance between groups of 8 rows, both in units of 16 bytes; bits 62-63 name the swizzle. The
// distance along K, from bit 16, is taken to be 1.
DEVICE u64 describe_rows(u32 address) {
  return (address >> 4 & 0x3FFF) | 1 << 16 | u64{kSwizzleBytes >> 4} << 32 | u64{1} << 62;
}

template <typename Visit>
DEVICE void for_each_tile(const Arguments& args, Visit visit) {
  const u32 tiles = args.extents.count;
  NO_UNROLL for (u32 i = block_index() / kCluster; i < tiles; i += block_count() / kCluster) {
    Tile tile = find_tile(args, i);
    if (kGrouped && tile.row == tile.row_end) continue;
    tile.row += block_index() % kCluster * kBlockRows;
    visit(tile);
  }
}

DEVICE void load_tile(const Arguments& args, const Tile& tile, Ring& ring) {
  constexpr int kShare = kTileN / kCluster;
  const int share = block_index() % kCluster * kShare;
  const int lhs_plane = matrix_offset<Lhs>(args, tile.batch) / kLhsPlaneStride;
  const int rhs_plane = matrix_offset<Rhs>(args, tile.batch) / kRhsPlaneStride;
  NO_UNROLL for (int k = 0; k < kK; k += kStep, ring.advance()) {
    ring.wait_until_drained();
    barrier_arrive_expecting(ring.filled(), kStageBytes);
    copy_box(ring.lhs(), args.lhs_map, k, tile.row, lhs_plane, ring.filled());
    if constexpr (kCluster == 1) {
      copy_box(ring.rhs(), args.rhs_map, k, tile.col, rhs_plane, ring.filled());
    } else {
      multicast_box(ring.rhs() + share * kStep, args.rhs_map, k, tile.col + share, rhs_plane,
                    ring.filled(), (1 << kCluster) - 1);
    }
  }
}

// A warp's loads of scale(0) to scale(kCount - 1). All are in flight before it waits for room.
template <int kCount>
struct ScaleLoads {
  float values[ceil_div(kCount, 32)];

  template <typename Scale>
  DEVICE explicit ScaleLoads(Scale scale) {
    UNROLL for (int i = 0; i < kCount; i += 32) {
      values[i / 32] = scale(lesser<int>(i + thread_index() % 32, kCount - 1));
    }
  }
  DEVICE void store(float (&to)[kCount]) const {
    UNROLL for (int i = 0; i < kCount; i += 32) {
      if (i + thread_index() % 32 < kCount) to[i + thread_index() % 32] = values[i / 32];
    }
  }
};

// Two warps take turns, so each has the time of two steps for its loads. Neither skips a whole lap
// of the ring, in which it would lose track of a barrier's phase.
DEVICE void load_step_scales(const Arguments& args, const Tile& tile, Ring& ring, int turn,
                             Shared& shared) {
  static_assert(kStages >= 3);
  NO_UNROLL for (int k = 0; k < kK; k += kStep, ring.advance()) {
    if (k / kStep % 2 != turn) continue;
    const ScaleLoads<kBlockRows> rows([&](int i) {
      return partial_scale<Lhs>(args, tile.batch, tile.nearest_row(tile.row + i), k);
    });
    const ScaleLoads<kStepCols> cols([&](int i) {
      const int col = tile.nearest_col(tile.col + i * (kTileN / kStepCols));
      return partial_scale<Rhs>(args, tile.batch, col, k);
    });
    ring.wait_until_drained();
    rows.store(shared.step_scales[ring.stage].rows);
    cols.store(shared.step_scales[ring.stage].cols);
    arrive_as_warp(ring.filled());
  }
}

// It has the whole of the tile's main loop to do this in.
DEVICE void load_final_scales(const Arguments& args, const Tile& tile, Handover& handover,
                              FinalScales& scales) {
  const int batch = tile.nearest_batch();
  wait_for_phase(handover.drained(), handover.lap ^ 1);
  ScaleLoads<kBlockRows>([&](int i) {
    return final_scale<Lhs>(args, batch, tile.nearest_row(tile.row + i));
  }).store(scales.rows);
  ScaleLoads<kTileN>([&](int i) {
    return final_scale<Rhs>(args, batch, tile.nearest_col(tile.col + i));
  }).store(scales.cols);
  arrive_as_warp(handover.filled());
  handover.lap ^= 1;
}

using PartSums = float[kWidth / 2];

// Starts one step's instructions, of 32 of K each.
DEVICE void start_step(PartSums& sums, const Ring& ring, int warp, int part, bool accumulate) {
  const u32 lhs = ring.lhs() + warp / 4 * 64 * kStep, rhs = ring.rhs() + part * kWidth * kStep;
  hold_registers(sums);
  wgmma_fence();
  UNROLL for (int k = 0; k < kStep; k += 32) {
    wgmma(sums, describe_rows(lhs + k), describe_rows(rhs + k), accumulate || k > 0);
  }
  wgmma_commit();
}

// Leaves the sums in the tensor cores, and keeps one step running while it starts the next.
DEVICE void multiply_fast(PartSums& sums, Ring& ring, int warp) {
  Ring previous = ring;
  NO_UNROLL for (int step = 0; step < kSteps; ++step, ring.advance()) {
    ring.wait_until_filled();
    start_step(sums, ring, warp, 0, true);
    wgmma_wait<1>();
    if (step > 0) previous.release();
    previous = ring;
  }
  wgmma_wait<0>();
  hold_registers(sums);
  previous.release();
}

// Restarts the tensor cores' short sums at every step, and adds them up in f32 with their scales.
DEVICE void multiply_promoted(PartSums (&sums)[kParts], Ring& ring, int warp,
                              const Shared& shared) {
  constexpr int kColScales = kScalePerColumn ? kWidth / 4 : 1;
  const int lane = thread_index() % 32;
  PartSums fresh = {};
  NO_UNROLL for (int step = 0; step < kSteps; ++step, ring.advance()) {
    ring.wait_until_filled();
    // The scales leave the stage before it is released.
    const StepScales& scales = shared.step_scales[ring.stage];
    float row_scales[2], col_scales[kParts][kColScales];
    UNROLL for (int i = 0; i < 2; ++i) {
      row_scales[i] = Lhs::kScalesPartialSums ? scales.rows[16 * warp + lane / 4 + 8 * i] : 1.f;
    }
    UNROLL for (int part = 0; part < kParts; ++part) {
      UNROLL for (int i = 0; i < kColScales; ++i) {
        const int col = kScalePerColumn ? part * kWidth + i / 2 * 8 + lane % 4 * 2 + i % 2 : part;
        col_scales[part][i] = Rhs::kScalesPartialSums ? scales.cols[col] : 1.f;
      }
    }
    sync_warp();
    UNROLL for (int part = 0; part < kParts; ++part) {
      start_step(fresh, ring, warp, part, false);
      wgmma_wait<0>();
      hold_registers(fresh);
      if (part == kParts - 1) ring.release();
      UNROLL for (int i = 0; i < kWidth / 2; ++i) {
        const float col_scale = col_scales[part][kScalePerColumn ? i / 4 * 2 + i % 2 : 0];
        sums[part][i] = fmaf(fresh[i], row_scales[i / 2 % 2] * col_scale, sums[part][i]);
      }
    }
  }
}

DEVICE void finish_tile(const Arguments& args, const Tile& tile, const PartSums (&sums)[kParts],
                        int warp, Shared& shared, Output& output) {
  constexpr int kLanesInRow = 32 / kThreadCols;
  const int lane = thread_index() % 32;
  Staging& staging = shared.staging[warp];
  const FinalScales& scales = shared.final_scales;
  // A real loop compiles the epilogue once. Registers have no run-time index, hence the inner one.
  NO_UNROLL for (int chunk = 0; chunk < kTileN / 32; ++chunk) {
    UNROLL for (int each = 0; each < kTileN / 32; ++each) {
      if (each != chunk) continue;
      const float* from = sums[each / (kWidth / 32)] + each % (kWidth / 32) * 16;
      UNROLL for (int i = 0; i < 16; i += 2) {
        FourSums& four = staging.at(lane / 4 + i / 2 % 2 * 8, i / 4 * 2 + lane % 4 / 2);
        float* to = static_cast<float*>(__builtin_assume_aligned(four.values + lane % 2 * 2, 8));
        to[0] = from[i], to[1] = from[i + 1];
      }
    }
    sync_warp();
#pragma unroll kEpilogueUnroll
    for (int top = 0; top < 16; top += kThreadCols) {
      const int row = top + lane / kLanesInRow, col = lane % kLanesInRow * kThreadCols;
      const float row_scale = Lhs::kScalesWholeSum ? scales.rows[16 * warp + row] : 1.f;
      float products[kThreadCols];
      UNROLL for (int i = 0; i < kThreadCols; i += 4) {
        const FourSums four = staging.at(row, (col + i) / 4);
        const FourSums col_scales =
            reinterpret_cast<const FourSums&>(scales.cols[32 * chunk + col + i]);
        UNROLL for (int j = 0; j < 4; ++j) {
          const float col_scale = Rhs::kScalesWholeSum ? col_scales.values[j] : 1.f;
          products[i + j] = four.values[j] * row_scale * col_scale;
        }
      }
      output.finish(args, tile, tile.row + 16 * warp + row, tile.col + 32 * chunk + col, products);
    }
    sync_warp();
  }
}

CLUSTER_KERNEL(jax_fp8_wgmma, 32 * (kMathWarps + 4), kCluster) {
  // The swizzle acts on address bits, so the stages must start where its pattern does.
  const u32 padding = -shared_address(shared_memory()) % kSwizzleBytes;
  Ring ring{shared_address(shared_memory()) + padding};
  Handover handover{ring.base};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory() + padding + kSharedOffset);
  if (thread_index() == 0) {
    for (Ring each = ring; each.lap == 0; each.advance()) {
      barrier_init(each.filled(), 1 + kHasStepScales);
      barrier_init(each.drained(), kMathWarps * kCluster);
    }
    barrier_init(handover.filled(), 1);
    barrier_init(handover.drained(), kMathWarps);
    publish_barriers();
  }
  sync_warp();
  sync_cluster();

  // Reading it from a lane tells the compiler that the whole warp takes one branch.
  const int warp = read_lane(thread_index() / 32, 0);
  if (warp >= kMathWarps) {
    // Each warpgroup starts with 168 registers a thread, and 40 + 2 * 232 is 3 * 168.
    shrink_registers<40>();
    if (warp == kLoaderWarp) {
      for_each_tile(args, [&](const Tile& tile) {
        if (tile.has_product && thread_index() % 32 == 0) load_tile(args, tile, ring);
        sync_warp();
      });
    } else if (warp == kFinalScaleWarp) {
      for_each_tile(args, [&](const Tile& tile) {
        load_final_scales(args, tile, handover, shared.final_scales);
      });
    } else if constexpr (kHasStepScales) {
      for_each_tile(args, [&](const Tile& tile) {
        if (tile.has_product)
          load_step_scales(args, tile, ring, warp - kFirstStepScaleWarp, shared);
      });
    }
    sync_warp();
  } else {
    grow_registers<232>();
    Output output;
    for_each_tile(args, [&](const Tile& tile) {
      PartSums sums[kParts] = {};
      if (tile.has_product) {
        if constexpr (kPromotes) {
          multiply_promoted(sums, ring, warp, shared);
        } else {
          multiply_fast(sums[0], ring, warp);
        }
      }
      wait_for_phase(handover.filled(), handover.lap);
      finish_tile(args, tile, sums, warp, shared, output);
      arrive_as_warp(handover.drained());
      handover.lap ^= 1;
    });
    output.publish_absmax(args);
    sync_warp();
  }
  // A block's barriers must outlive the other block's last arrivals.
  if constexpr (kCluster > 1) sync_cluster();
}
