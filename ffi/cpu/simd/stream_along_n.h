// The few-row kernel for a [K][N] weight. It sweeps a slab of the weight's rows from left to right,
// a chunk at a time, with that chunk's sums in registers. The first rows use each weight as it is
// decoded. If there are more, it is also stored in L1 for them.
#pragma once

#include "cpu/simd/codes.h"
#include "cpu/simd/tile.h"

namespace jax_fp8::cpu {
namespace {

// A chunk's columns, as the four vectors that a decoder deals them out to.
using Columns = F32[4];

// Moves a chunk between the order of its columns and a decoder's, which deals them out to sets of
// kInterleaved vectors.
template <int kInterleaved>
struct DealtOrder {
  static JAX_FP8_INLINE void from_columns(Columns& v) {
    const Columns split = {every_other<0>(v[0], v[1]), every_other<1>(v[0], v[1]),
                           every_other<0>(v[2], v[3]), every_other<1>(v[2], v[3])};
    JAX_FP8_UNROLL
    for (int i = 0; i < 2; ++i) {
      v[i] = kInterleaved == 2 ? split[i] : every_other<0>(split[i], split[i + 2]);
      v[i + 2] = kInterleaved == 2 ? split[i + 2] : every_other<1>(split[i], split[i + 2]);
    }
  }

  static JAX_FP8_INLINE void to_columns(Columns& v) {
    if constexpr (kInterleaved == 4) zip(v[0], v[2]), zip(v[1], v[3]);
    zip(v[0], v[1]), zip(v[2], v[3]);
  }

 private:
  static JAX_FP8_INLINE void zip(F32& a, F32& b) {
    const F32 low = shuffle<[](int i) { return i % 2 * kLanes + i / 2; }>(a, b);
    b = shuffle<[](int i) { return i % 2 * kLanes + (kLanes + i) / 2; }>(a, b);
    a = low;
  }
};

// How this kernel multiplies: a word is an f32, from one row of the weight.
template <typename Decode, int kInterleaved = 2>
struct RowsInF32 : Decode {
  using Order = DealtOrder<kInterleaved>;
  static constexpr int kRowsPerWord = 1;
  static constexpr auto kMultiply = accumulate;

  JAX_FP8_INLINE void words(const char* from, int64_t, Columns& out) { this->chunk(from, out); }
};

// The most words of K in a slab. Decoded, a chunk of them takes up to 16 KiB of L1.
constexpr int64_t kSlabWords = 64;
// The rows of the first pass, whose sums fill half of the registers, which leaves the rest to the
// decoder.
constexpr int kDecodingRows = kRegisters / 8;
// The rows of each later pass, whose sums fill three quarters.
constexpr int kLaterRows = kRegisters * 3 / 16;

// A pass takes this many words at once.
constexpr int kWordsAtOnce = 4;

// Rows of the weight that share their scales.
struct Slab {
  Window weight;
  int64_t k;
  const float* scales;  // In the decoder's order, or null.
};

// Fetches a slab into L2 along its rows, since memory is far slower in the order of a sweep. A few
// bands of rows advance together, which keeps more lines in flight than one does.
template <int kLines>
class SlabFetcher {
 public:
  // For the slab that starts at `first_row` of this one. Each call asks for kLines lines, and moves
  // on by `pace` bytes for each, which is at most a line.
  JAX_FP8_INLINE SlabFetcher(const Window& slab, int64_t first_row, int64_t pace = 64)
      : stride_(slab.stride * size_of(slab.dtype)),
        band_stride_(slab.rows / kBands * stride_),
        bytes_(slab.cols * size_of(slab.dtype)),
        pace_(pace),
        row_end_(reinterpret_cast<intptr_t>(slab.data) + first_row * stride_ + bytes_),
        at_(-bytes_) {}

  JAX_FP8_INLINE void fetch() {
    JAX_FP8_UNROLL
    for (int i = 0; i < kLines / kBands; ++i) {
      JAX_FP8_UNROLL
      for (int band = 0; band < kBands; ++band) {
        __builtin_prefetch(reinterpret_cast<const char*>(row_end_ + at_ + band * band_stride_), 0,
                           2);
      }
      at_ += pace_;
      if (__builtin_expect(at_ >= 0, false)) at_ = -bytes_, row_end_ += stride_;
    }
  }

 private:
  static constexpr int kBands = kLines < 4 ? kLines : 4;
  int64_t stride_, band_stride_, bytes_, pace_;
  intptr_t row_end_;  // Not a pointer, because it runs past the weight's end.
  int64_t at_;
};

void fetch_whole(const Window& slab) {
  SlabFetcher<4> fetcher(slab, 0);
  const int64_t lines = slab.rows * ceil_div(slab.cols * size_of(slab.dtype), 64);
  for (int64_t done = 0; done < lines; done += 4) fetcher.fetch();
}

// Some rows of `few` on their way through one chunk of a slab.
struct Pass {
  const float* few;  // [row][kStripStride]
  int64_t words;
  const float* scales;
  float* totals;  // [row][chunk], in the decoder's order.
};

template <int kRows>
JAX_FP8_INLINE void add_to_totals(const Pass& pass, const Columns (&sums)[kRows]) {
  JAX_FP8_UNROLL
  for (int v = 0; v < 4; ++v) {
    const F32 scale = load(pass.scales + v * kLanes);
    JAX_FP8_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* total = pass.totals + i * kChunk + v * kLanes;
      store(total, multiply_add(sums[i][v], scale, load(total)));
    }
  }
}

template <auto multiply, int kRows, int kFetches>
__attribute__((noinline)) void pass_decoded(const Pass& pass, const Columns* decoded,
                                            SlabFetcher<kFetches>& next_slab) {
  SlabFetcher<kFetches> next = next_slab;
  Columns sums[kRows] = {};
  const float *few = pass.few, *end = few + pass.words;
  do {
    next.fetch();
    JAX_FP8_UNROLL
    for (int k = 0; k < kWordsAtOnce; ++k, ++few, ++decoded) {
      F32 words[kRows];
      JAX_FP8_UNROLL
      for (int i = 0; i < kRows; ++i) words[i] = splat(few[i * kStripStride]);
      JAX_FP8_UNROLL
      for (int v = 0; v < 4; ++v) {
        F32 w = (*decoded)[v];
        pin(w);
        JAX_FP8_UNROLL
        for (int i = 0; i < kRows; ++i) sums[i][v] = multiply(w, words[i], sums[i][v]);
      }
    }
  } while (few < end);
  next_slab = next;
  add_to_totals(Pass(pass), sums);
}

// Takes the rows after the first kDecodingRows through a chunk that those have decoded.
template <auto multiply, int kFetches>
__attribute__((noinline)) void later_passes(Pass pass, int64_t rows, const Columns* decoded,
                                            SlabFetcher<kFetches>& next) {
  for (int64_t count = kDecodingRows; rows > count;) {
    pass.few += count * kStripStride;
    pass.totals += count * kChunk;
    rows -= count;
    // A single row has too few sums to hide the latency.
    count = rows == kLaterRows + 1 ? rows / 2 : lesser<int64_t>(rows, kLaterRows);
    with_count<kLaterRows>(
        count, [&]<int kRows>() { pass_decoded<multiply, kRows, kFetches>(pass, decoded, next); });
  }
}

// Copies the part of a slab's chunk that exists, with zeros for the rest of `rows` whole rows.
__attribute__((noinline)) void pad_chunk(const Window& slab, int64_t col, int64_t rows, char* to) {
  const int64_t size = size_of(slab.dtype), bytes = lesser<int64_t>(kChunk, slab.cols - col) * size;
  __builtin_memset(to, 0, rows * kChunk * size);
  for (int64_t row = 0; row < slab.rows; ++row) {
    __builtin_memcpy(to + row * kChunk * size,
                     advance(slab.data, slab.dtype, row * slab.stride + col), bytes);
  }
}

template <typename Method, DType kType, int kRows, bool kHasLaterRows>
__attribute__((noinline)) bool sweep(const StreamArgs& args, const Slab& slab) {
  constexpr int kPerWord = Method::kRowsPerWord;
  constexpr int64_t kBytes = kChunk * size_of(kType),
                    kBytesAtOnce = kWordsAtOnce * kPerWord * kBytes;
  constexpr int kFetches = ceil_div(kBytesAtOnce, kHasLaterRows ? 2 * 64 : 64);
  const int64_t rows = args.few_rows, passes = 1 + ceil_div(rows - kRows, kLaterRows);
  const Window weight = slab.weight;
  // With a branch for the scales, GCC spills the sums.
  const Columns ones = {splat(1), splat(1), splat(1), splat(1)};
  SlabFetcher<kFetches> next(weight, weight.rows, ceil_div(kBytesAtOnce, kFetches * passes));
  Pass pass{args.few + slab.k / kPerWord, round_up(ceil_div(weight.rows, kPerWord), kWordsAtOnce),
            slab.scales ? slab.scales : reinterpret_cast<const float*>(ones), args.partial};
  const int64_t whole_cols = pass.words * kPerWord == weight.rows ? weight.cols : 0;
  [[maybe_unused]] alignas(64) Columns decoded[kHasLaterRows ? kSlabWords : 1];
  alignas(64) char padded[kSlabWords * kPerWord * kBytes];
  Method method;
  for (int64_t col = 0; col < weight.cols; col += kChunk) {
    const char* from = static_cast<const char*>(advance(weight.data, kType, col));
    int64_t stride = weight.stride * size_of(kType);
    if (__builtin_expect(col + kChunk > whole_cols, false)) {
      pad_chunk(slab.weight, col, pass.words * kPerWord, padded);
      from = padded, stride = kBytes;
    }
    Columns sums[kRows] = {};
    [[maybe_unused]] Columns* stored = decoded;
    const float *few = pass.few, *end = few + pass.words;
    do {
      next.fetch();
      JAX_FP8_UNROLL
      for (int k = 0; k < kWordsAtOnce; ++k, ++few, step_pointer(from, kPerWord * stride)) {
        Columns w;
        method.words(from, stride, w);
        if constexpr (kHasLaterRows) {
          JAX_FP8_UNROLL
          for (int v = 0; v < 4; ++v) (*stored)[v] = w[v];
          ++stored;
        }
        JAX_FP8_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const F32 word = splat(few[i * kStripStride]);
          JAX_FP8_UNROLL
          for (int v = 0; v < 4; ++v) sums[i][v] = Method::kMultiply(word, w[v], sums[i][v]);
        }
      }
    } while (few < end);
    add_to_totals(pass, sums);
    if constexpr (kHasLaterRows) {
      // A copy, so that `next` can stay in registers.
      SlabFetcher<kFetches> later = next;
      later_passes<Method::kMultiply, kFetches>(pass, rows, decoded, later);
      next = later;
    }
    pass.totals += rows * kChunk;
    if (slab.scales) pass.scales += kChunk;
  }
  return !method.met_non_finite();
}

// Adds the totals, times `factor`, to `out`.
template <typename Order>
void finish_totals(const StreamArgs& args, float factor) {
  const float* totals = args.partial;
  for (int64_t col = 0; col < args.weight.cols; col += kChunk) {
    for (int64_t i = 0; i < args.few_rows; ++i, totals += kChunk) {
      Columns sums;
      JAX_FP8_UNROLL
      for (int v = 0; v < 4; ++v) sums[v] = load(totals + v * kLanes);
      Order::to_columns(sums);
      float* out = args.out + i * args.out_stride + col;
      JAX_FP8_UNROLL
      for (int v = 0; v < 4; ++v)
        store(out + v * kLanes, multiply_add(sums[v], splat(factor), load(out + v * kLanes)));
    }
  }
}

// Calls sweep(slab) on slabs of at most `depth` rows. It adds to the totals, which are
// [chunk][row][column] in args.partial.
template <typename Order, typename Sweep>
JAX_FP8_INLINE void for_each_slab(const StreamArgs& args, int64_t depth, Sweep&& sweep) {
  const int64_t cols = round_up(args.weight.cols, kChunk), rows = args.weight.rows;
  __builtin_memset(args.partial, 0, args.few_rows * cols * sizeof(float));
  const int64_t run = args.scales.data ? args.scales.run : rows;
  float* scales = args.scales.data ? args.partial + args.few_rows * cols : nullptr;
  for (int64_t start = 0, index = 0; start < rows; start += run, ++index) {
    for (int64_t col = 0; scales && col < cols; col += kChunk) {
      Columns chunk;
      JAX_FP8_UNROLL
      for (int v = 0; v < 4; ++v)
        chunk[v] = load(args.scales.data + index * args.scales.stride + col + v * kLanes);
      Order::from_columns(chunk);
      JAX_FP8_UNROLL
      for (int v = 0; v < 4; ++v) store(scales + col + v * kLanes, chunk[v]);
    }
    const int64_t end = lesser(start + run, rows);
    for (int64_t k = start; k < end; k += depth) {
      Window slab = args.weight;
      slab.data = advance(slab.data, slab.dtype, k * slab.stride);
      slab.rows = lesser(depth, end - k);
      if (k == 0) fetch_whole(slab);
      sweep(Slab{slab, k, scales});
    }
  }
}

// A deep slab visits the totals less often. But long rows each take a page of their own, and often
// one set of L1, so it pays to keep few in use. The stride decides, since the task's width depends
// on the threads.
template <typename Method>
int64_t slab_depth(const StreamArgs& args) {
  const bool long_rows = args.weight.stride > 2048;
  if (args.few_rows > 12 && Method::kRowsPerWord == 2) return 64;
  if (args.few_rows > kDecodingRows) return long_rows ? 32 : 64;
  if (args.few_rows <= 2 && args.weight.stride > 8192) return 8;
  // A line that holds several chunks must still be in L1 for the later ones.
  return long_rows ? (kChunk < 64 ? 8 : 16) : 32;
}

template <typename Method, DType kType>
bool sweep_by(const StreamArgs& args) {
  bool (*sweep_slab)(const StreamArgs&, const Slab&) = sweep<Method, kType, kDecodingRows, true>;
  if (args.few_rows <= kDecodingRows) {
    with_count<kDecodingRows>(
        args.few_rows, [&]<int kRows>() { sweep_slab = sweep<Method, kType, kRows, false>; });
  }
  bool clean = true;
  for_each_slab<typename Method::Order>(args, slab_depth<Method>(args),
                                        [&](const Slab& slab) { clean &= sweep_slab(args, slab); });
  finish_totals<typename Method::Order>(args, Method::kChunkFactor);
  return clean;
}

template <template <DType> class LevelDecoder>
bool stream_along_n(const StreamArgs& args) {
  bool clean = true;
  with_fp8_or<DType::kBF16>(args.weight.dtype, [&]<DType kType>() {
    clean = sweep_by<RowsInF32<LevelDecoder<kType>>, kType>(args);
  });
  return clean;
}

}  // namespace
}  // namespace jax_fp8::cpu
