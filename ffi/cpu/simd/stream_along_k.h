// The few-row kernel for an [N][K] weight. Each weight is decoded in registers and used at once,
// so the product costs one pass over the weight's bytes.
#pragma once

#include "cpu/simd/codes.h"

namespace jax_fp8::cpu {
namespace {

// The hardware's prefetcher does most of the work, but it stops at the end of a page.
constexpr int kBytesAhead = 512;
// Rows that are read side by side but lie end to end are fetched in order, this far past their end.
constexpr int kBytesPastRows = 2048;

// How a stream kernel along K multiplies a chunk: as four vectors of f32. They come in sets of
// kInterleaved, which deal a stretch of the chunk out among them, lane by lane.
template <typename Decode, int kInterleavedVectors = 2>
struct InF32 : Decode {
  static constexpr int kVectors = 4, kInterleaved = kInterleavedVectors;

  static JAX_FP8_INLINE F32 multiply(F32 a, F32 b, F32 sum) { return accumulate(a, b, sum); }
};

// kRows rows of `few` against kColumns rows of an [N][K] weight, `spread` apart from row `n`.
template <typename Method, DType kType, int kRows, int kColumns>
class DotRows {
 public:
  JAX_FP8_INLINE DotRows(const StreamArgs& args, int64_t n, int64_t spread, Method& method)
      : args_(args),
        method_(method),
        n_(n),
        spread_(spread),
        stride_(spread * args.weight.stride * size_of(kType)),
        few_stride_(args.few_stride),
        weight_(static_cast<const char*>(advance(args.weight.data, kType, n * args.weight.stride))),
        few_(args.few) {
    const bool end_to_end = spread == 1 && args.weight.stride == args.weight.cols;
    ahead_ = weight_ + (end_to_end ? kColumns * stride_ + kBytesPastRows : kBytesAhead);
    ahead_stride_ = end_to_end ? kBytes : stride_;
    ahead_step_ = end_to_end ? kColumns * kBytes : kBytes;
  }

  // Sums each run, and then scales it.
  JAX_FP8_INLINE void by_runs() {
    // Enough independent sums to hide a multiply-add's latency behind the decoding.
    constexpr int kChains = kRows * kColumns <= kRegisters / 8 ? 2 : 1;
    const int64_t k = args_.weight.cols, run = args_.scales.data ? args_.scales.run : k;
    F32 totals[kRows][kColumns] = {};
    for (int64_t start = 0, run_index = 0; start < k; start += run, ++run_index) {
      F32 sums[kRows][kColumns][kChains] = {};
      walk(lesser(run, k - start),
           [&](int j, const F32* w, int64_t) __attribute__((always_inline)) {
             JAX_FP8_UNROLL
             for (int v = 0; v < kVectors; ++v) {
               JAX_FP8_UNROLL
               for (int i = 0; i < kRows; ++i) {
                 F32& sum = sums[i][j][v % kChains];
                 sum = Method::multiply(w[v], few(i, v), sum);
               }
             }
           });
      JAX_FP8_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const float scale = args_.scales.data ? scales(j)[run_index] : 1;
        JAX_FP8_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const F32 sum = kChains == 2 ? sums[i][j][0] + sums[i][j][kChains - 1] : sums[i][j][0];
          totals[i][j] = multiply_add(sum, splat(scale), totals[i][j]);
        }
      }
    }
    finish(totals);
  }

  // For runs so short that a chunk holds whole ones: each is scaled as soon as it is multiplied.
  // The scales are padded with zeros to whole chunks.
  template <int kRun>
  JAX_FP8_INLINE void by_blocks() {
    // Vectors are summed together while each lane stays within a run.
    constexpr int kPerVector = kChunk / kVectors;
    constexpr int kTogether = round_up(kRun, Method::kInterleaved * kPerVector) / kPerVector;
    F32 totals[kRows][kColumns] = {};
    const float* first_scales = scales(0);
    const int64_t scale_stride = spread_ * args_.scales.stride;
    walk(args_.weight.cols, [&](int j, const F32* w, int64_t chunk) __attribute__((always_inline)) {
      const float* chunk_scales = first_scales + j * scale_stride + chunk * (kChunk / kRun);
      JAX_FP8_UNROLL
      for (int first = 0; first < kVectors; first += kTogether) {
        const F32 scale =
            spread_scales<kTogether * kPerVector / kRun>(chunk_scales + first * kPerVector / kRun);
        JAX_FP8_UNROLL
        for (int i = 0; i < kRows; ++i) {
          F32 sum = {};
          JAX_FP8_UNROLL
          for (int v = first; v < first + kTogether; ++v) {
            sum = Method::multiply(w[v], few(i, v), sum);
          }
          totals[i][j] = multiply_add(sum, scale, totals[i][j]);
          pin(totals[i][j]);
        }
      }
    });
    finish(totals);
  }

 private:
  static constexpr int kVectors = Method::kVectors;
  static constexpr int64_t kBytes = kChunk * size_of(kType);

  JAX_FP8_INLINE F32 few(int i, int v) const { return load(few_ + i * few_stride_ + v * kLanes); }

  JAX_FP8_INLINE const float* scales(int j) const {
    return args_.scales.data + (n_ + j * spread_) * args_.scales.stride;
  }

  // Decodes the next `count` elements of each row, and calls body(row, vectors, chunk) on them.
  template <typename Body>
  JAX_FP8_INLINE void walk(int64_t count, Body&& body) {
    int64_t chunk = 0;
    const auto step = [&](const char* from, int64_t stride) __attribute__((always_inline)) {
      JAX_FP8_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        F32 w[kVectors];
        method_.chunk(from + j * stride, w);
        body(j, w, chunk);
      }
    };
    for (; count >= kChunk; count -= kChunk, ++chunk) {
      JAX_FP8_UNROLL
      for (int j = 0; j < kColumns; ++j) __builtin_prefetch(ahead_ + j * ahead_stride_);
      ahead_ += ahead_step_;
      step(weight_, stride_);
      weight_ += kBytes;
      few_ += kVectors * kLanes;
    }
    if (count > 0) {
      alignas(64) char tails[kColumns][kBytes] = {};
      for (int j = 0; j < kColumns; ++j) {
        __builtin_memcpy(tails[j], weight_ + j * stride_, count * size_of(kType));
      }
      step(tails[0], kBytes);
    }
  }

  JAX_FP8_INLINE void finish(const F32 (&totals)[kRows][kColumns]) {
    JAX_FP8_UNROLL
    for (int i = 0; i < kRows; ++i) {
      JAX_FP8_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        args_.out[i * args_.out_stride + n_ + j * spread_] +=
            sum_lanes(totals[i][j]) * Method::kChunkFactor;
      }
    }
  }

  const StreamArgs& args_;
  Method& method_;
  const int64_t n_, spread_, stride_, few_stride_;
  const char* weight_;
  const float* few_;
  const char* ahead_;
  int64_t ahead_stride_, ahead_step_;
};

// kBlock is the length of a run that a chunk holds whole, or 0 for any other.
template <typename Method, DType kType, int kRows, int kBlock>
__attribute__((noinline)) bool stream_rows(const StreamArgs& args) {
  Method method;
  const auto dot = [&]<int kColumns>(int64_t n, int64_t spread) __attribute__((always_inline)) {
    DotRows<Method, kType, kRows, kColumns> rows(args, n, spread, method);
    if constexpr (kBlock != 0) {
      rows.template by_blocks<kBlock>();
    } else {
      rows.by_runs();
    }
  };
  // As many weight rows at once as the registers hold sums for.
  constexpr int kColumns = kRows == 1 || kRegisters == 32 ? 4 : 2;
  // Rows far apart make several long streams, which keep more lines in flight on most CPUs.
  const int64_t passes = args.weight.rows / kColumns;
  const bool in_order = args.in_order && args.weight.stride == args.weight.cols;
  for (int64_t i = 0; i < passes; ++i) {
    dot.template operator()<kColumns>(in_order ? i * kColumns : i, in_order ? 1 : passes);
  }
  for (int64_t n = passes * kColumns; n < args.weight.rows; ++n) dot.template operator()<1>(n, 0);
  return !method.met_non_finite();
}

// More rows than the registers hold take several passes. The later ones find the weight in L2.
template <typename Method, DType kType>
bool stream_by(const StreamArgs& given) {
  StreamArgs args = given;
  bool clean = true;
  for (int64_t row = 0; row < given.few_rows; row += kMaxStreamRows) {
    args.few = given.few + row * given.few_stride;
    args.out = given.out + row * given.out_stride;
    with_count<kMaxStreamRows>(given.few_rows - row, [&]<int kRows>() {
      if constexpr (kChunk >= kMxRun && is_fp8(kType)) {
        if (args.scales.run == kMxRun) {
          clean = stream_rows<Method, kType, kRows, kMxRun>(args);
          return;
        }
        if (args.scales.run == kNvRun) {
          clean = stream_rows<Method, kType, kRows, kNvRun>(args);
          return;
        }
      }
      clean = stream_rows<Method, kType, kRows, 0>(args);
    });
  }
  return clean;
}

template <template <DType> class LevelDecoder>
bool stream_along_k(const StreamArgs& args) {
  bool clean = true;
  with_fp8_or<DType::kBF16>(args.weight.dtype, [&]<DType kType>() {
    clean = stream_by<InF32<LevelDecoder<kType>>, kType>(args);
  });
  return clean;
}

}  // namespace
}  // namespace jax_fp8::cpu
