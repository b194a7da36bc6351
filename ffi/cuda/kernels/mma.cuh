// The `mma` family: operands go from global memory straight into registers, are widened to bf16
// there, and meet in mma.sync. The right operand takes the instruction's 16-row side, so that a
// product with few rows wastes little. A block's warps are kWarpsN x kWarpsM x kSplit, the last
// sharing out K.
//
// The order within K is free as long as both operands agree. So a thread takes kSpan neighbouring
// elements of a row, which is one load, and the four threads of a quad cover a step of K.
#pragma once

#include "gemm_output.cuh"
#include "widen.cuh"

constexpr int kStep = 4 * kSpan;
constexpr int kThreads = 32 * kWarpsN * kWarpsM * kSplit;

// Without a tail no load needs a test, and the main loop is mostly decoding.
DEVICE constexpr bool within_k(int k) { return kK % (kDepth * kStep) == 0 || k < kK; }

// Reads the kRows rows of an operand that one quad holds, a step at a time.
template <typename Side, Access kAccess, int kRows>
class Reader {
 public:
  struct Slice {
    Codes<Side::kType, kSpan> rows[kRows];
  };

  // Which of the warp's rows is row i of a quad. The choice keeps neighbouring loads together.
  static DEVICE int warp_row(int quad, int i) {
    return kAccess == Access::along_rows ? quad * kRows + i : i * 8 + quad;
  }

  // nearest(row, count) moves rows past the end onto earlier ones. Their sums are dropped later.
  template <typename Nearest>
  DEVICE Reader(const Arguments& args, int batch, int first_row, Nearest nearest) {
    const i64 matrix = matrix_offset<Side>(args, batch);
    UNROLL for (int i = 0; i < kRows / kTogether; ++i) {
      const int row = nearest(first_row + warp_row(thread_index() % 32 / 4, i), kTogether);
      const i64 offset = matrix + row * Side::kRowStride;
      rows_[i] = static_cast<const u8*>(Side::pointers(args).data) + offset * kBytes;
    }
  }

  // The slice starts as zeros, and stays so past K.
  DEVICE void load(int step_start, Slice& slice) const {
    const int k = step_start + thread_index() % 4 * kSpan;
    UNROLL for (int i = 0; i < kRows / kTogether; ++i) {
      if constexpr (kAccess == Access::along_k) {
        if (within_k(k)) slice.rows[i].load(rows_[i], k);
      } else {
        UNROLL for (int j = 0; j < kSpan; ++j) {
          Codes<Side::kType, kTogether> column;
          if (within_k(k + j)) column.load(rows_[i], k * Side::kKStride + j * Side::kKStride);
          UNROLL for (int r = 0; r < kTogether; ++r) slice.rows[i + r].set(j, column.get(r));
        }
      }
    }
  }

 private:
  static constexpr int kBytes = Traits<Side::kType>::kBytes;
  static constexpr int kTogether = kAccess == Access::along_rows ? kRows : 1;  // In one load.

  const u8* rows_[kRows / kTogether];
};

using LhsReader = Reader<Lhs, kLhsAccess, kFragmentsM>;
using RhsReader = Reader<Rhs, kRhsAccess, 2 * kFragmentsN>;

// A thread's scales for one step: of its two rows in each fragment, and its two columns in each.
struct StepScales {
  float rows[kFragmentsM][2], cols[kFragmentsN][2];
};

// One warp's 8 kFragmentsM x 16 kFragmentsN part of a tile.
struct WarpProduct {
  int first_row, first_col;
  float sums[kFragmentsN][kFragmentsM][4] = {};

  // The position of sums[n][m][i].
  DEVICE int row_of(int m, int i) const {
    return first_row + LhsReader::warp_row(thread_index() % 4 * 2 + i % 2, m);
  }
  DEVICE int col_of(int n, int i) const {
    return first_col + RhsReader::warp_row(thread_index() % 32 / 4, 2 * n + i / 2);
  }

  DEVICE StepScales load_scales(const Arguments& args, const Tile& tile, int k) const {
    // Under a block as wide as the warp's columns, one load and one register serve them all.
    constexpr bool kOneColScale = Rhs::kScaleRows % (16 * kFragmentsN) == 0;
    StepScales scales;
    UNROLL for (int i = 0; i < 2; ++i) {
      UNROLL for (int m = 0; m < kFragmentsM; ++m) {
        scales.rows[m][i] = partial_scale<Lhs>(args, tile.batch, tile.nearest_row(row_of(m, i)), k);
      }
      UNROLL for (int n = 0; n < kFragmentsN; ++n) {
        const int col = kOneColScale ? first_col : tile.nearest_col(col_of(n, 2 * i));
        scales.cols[n][i] = partial_scale<Rhs>(args, tile.batch, col, k);
      }
    }
    return scales;
  }

  // The tensor cores truncate as they add, so each step starts from zero and joins the sums by an
  // f32 FMA. That also applies the block scales.
  DEVICE void add_step(const LhsReader::Slice& lhs, const RhsReader::Slice& rhs,
                       const StepScales& scales) {
    Widened<kTerms, kSpan> left[kFragmentsM], right[2];
    UNROLL for (int m = 0; m < kFragmentsM; ++m) left[m].assign(lhs.rows[m]);
    UNROLL for (int n = 0; n < kFragmentsN; ++n) {
      UNROLL for (int i = 0; i < 2; ++i) right[i].assign(rhs.rows[2 * n + i]);
      UNROLL for (int m = 0; m < kFragmentsM; ++m) {
        float part[4] = {};
        UNROLL for (int term = kTerms - 1; term >= 0; --term) {
          const u32 *upper = right[0].pairs[term], *lower = right[1].pairs[term];
          const u32* narrow = left[m].pairs[term];
          UNROLL for (int j = 0; j < kSpan / 2; j += 2) {
            mma_bf16(part, {upper[j], lower[j], upper[j + 1], lower[j + 1]},
                     {narrow[j], narrow[j + 1]});
          }
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          sums[n][m][i] =
              fmaf(part[i] * scales.rows[m][i % 2], scales.cols[n][i / 2], sums[n][m][i]);
        }
      }
    }
  }

  DEVICE void accumulate(const Arguments& args, const Tile& tile, int share) {
    const LhsReader left(args, tile.batch, first_row,
                         [&](int row, int count) { return tile.nearest_row(row, count); });
    const RhsReader right(args, tile.batch, first_col,
                          [&](int col, int count) { return tile.nearest_col(col, count); });
    // An iteration takes kDepth steps. With kPrefetches, the right operand of the next one is on
    // its way from memory meanwhile.
    constexpr int kStride = kSplit * kDepth * kStep;
    struct RhsSteps {
      RhsReader::Slice slices[kDepth];
    };
    const auto load_rhs = [&](int k) {
      RhsSteps steps;
      UNROLL for (int d = 0; d < kDepth; ++d) right.load(k + d * kStep, steps.slices[d]);
      return steps;
    };
    const int first = share * kDepth * kStep;
    RhsSteps next;
    if (kPrefetches && first < kK) next = load_rhs(first);
    NO_UNROLL for (int k = first; k < kK; k += kStride) {
      const RhsSteps rhs = kPrefetches ? next : load_rhs(k);
      LhsReader::Slice lhs[kDepth];
      StepScales scales[kDepth];
      UNROLL for (int d = 0; d < kDepth; ++d) {
        left.load(k + d * kStep, lhs[d]);
        if (within_k(k + d * kStep)) scales[d] = load_scales(args, tile, k + d * kStep);
      }
      // Last, so that the loads which this iteration needs do not queue behind it.
      if (kPrefetches && k + kStride < kK) next = load_rhs(k + kStride);
      UNROLL for (int d = 0; d < kDepth; ++d) {
        if (within_k(k + d * kStep)) add_step(lhs[d], rhs.slices[d], scales[d]);
      }
    }
  }
};

KERNEL(jax_fp8_mma, kThreads, kResidentBlocks) {
  const Tile tile = find_tile(args, block_index());
  if (tile.row == tile.row_end) return;
  const int warp = thread_index() / 32, share = warp / (kWarpsN * kWarpsM);
  WarpProduct product{tile.row + warp / kWarpsN % kWarpsM * 8 * kFragmentsM,
                      tile.col + warp % kWarpsN * 16 * kFragmentsN};
  if (tile.has_product && tile.has_row(product.first_row) && tile.has_col(product.first_col)) {
    product.accumulate(args, tile, share);
  }

  auto* staged = reinterpret_cast<FourSums(*)[kTileM][kPitch / 4]>(shared_memory());
  UNROLL for (int n = 0; n < kFragmentsN; ++n) {
    UNROLL for (int m = 0; m < kFragmentsM; ++m) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 row = product.row_of(m, i) - tile.row, col = product.col_of(n, i) - tile.col;
        staged[share][row][col / 4].values[col % 4] = product.sums[n][m][i];
      }
    }
  }
  sync_block();

  Output output;
  const int rows = lesser(kTileM, tile.row_end - tile.row);
  NO_UNROLL for (int at = thread_index(); at < rows * (kTileN / 4); at += kThreads) {
    const int row = at / (kTileN / 4), four = at % (kTileN / 4);
    FourSums sums = staged[0][row][four];
    UNROLL for (int other = 1; other < kSplit; ++other) {
      UNROLL for (int i = 0; i < 4; ++i) sums.values[i] += staged[other][row][four].values[i];
    }
    const int batch = tile.nearest_batch(), col = tile.col + 4 * four;
    const float row_scale = final_scale<Lhs>(args, batch, tile.row + row);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float col_scale = final_scale<Rhs>(args, batch, Output::nearest_col<4>(tile, col, i));
      sums.values[i] = sums.values[i] * row_scale * col_scale;
    }
    output.finish(args, tile, tile.row + row, col, sums.values);
  }
  output.publish_absmax(args);
}
