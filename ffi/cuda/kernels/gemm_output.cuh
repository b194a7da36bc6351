// From finished sums to results: the epilogue, the stores and absmax. Both
// families pass their sums through shared memory, so that a thread gets neighbouring columns.
#pragma once

#include "gemm_tiles.cuh"

struct alignas(16) FourSums {
  float values[4];
};

class Output {
 public:
  // Takes neighbouring products of a row, with all their scales applied. Positions outside the
  // result are computed from the nearest one inside, and then not stored.
  template <int kCount>
  DEVICE void finish(const Arguments& args, const Tile& tile, int row, int col,
                     const float (&products)[kCount]) {
    float values[kCount][kResults];
    UNROLL for (int i = 0; i < kCount; ++i) {
      epilogue(args, tile.nearest_batch(), tile.nearest_row(row), nearest_col<kCount>(tile, col, i),
               tile.has_product ? products[i] : 0.f, values[i]);
    }
    if (tile.has_row(row) && tile.has_col(col)) store<0>(args, tile.batch, row, col, values);
  }

  // Column i of the kCount from `col` on, moved back inside the result.
  template <int kCount>
  static DEVICE int nearest_col(const Tile& tile, int col, int i) {
    return kResultRun % kCount == 0 ? tile.nearest_col(col, kCount) + i : tile.nearest_col(col + i);
  }

  // The whole warp calls this once. The host has set each absmax to zero.
  template <int kIndex = 0>
  DEVICE void publish_absmax(const Arguments& args) {
    using R = Result<kIndex>;
    if constexpr (R::kAbsMax) {
      const u32 lane = thread_index() % 32;
      u32 peak = peaks_[kIndex];
      UNROLL for (u32 bit = 1; bit < 32; bit *= 2) {
        peak = greater(peak, read_lane(peak, lane ^ bit));
      }
      if (lane == 0) {
        raise_code<R::kType>(args.results[kIndex], 0, encode<R::kType>(as_float(peak)));
      }
    }
    if constexpr (kIndex + 1 < kResults) publish_absmax<kIndex + 1>(args);
  }

 private:
  template <int kIndex, int kCount>
  DEVICE void store(const Arguments& args, int batch, int row, int col,
                    const float (&values)[kCount][kResults]) {
    constexpr bool kVectorStores = kResultRun % kCount == 0;
    using R = Result<kIndex>;
    void* result = args.results[kIndex];
    Codes<R::kType, kCount> codes;
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (!kVectorStores && col + i >= kN) continue;
      const float value = values[i][kIndex];
      if constexpr (R::kAbsMax) {
        peaks_[kIndex] = greater(peaks_[kIndex], magnitude_bits(value));
      } else if constexpr (kVectorStores) {
        codes.set(i, encode<R::kType>(value));
      } else {
        store_code<R::kType>(result, R::offset(batch, row, col + i), encode<R::kType>(value));
      }
    }
    if constexpr (!R::kAbsMax && kVectorStores) codes.store(result, R::offset(batch, row, col));
    if constexpr (kIndex + 1 < kResults) store<kIndex + 1>(args, batch, row, col, values);
  }

  u32 peaks_[kResults] = {};  // As bits, in which NaN is above infinity.
};
