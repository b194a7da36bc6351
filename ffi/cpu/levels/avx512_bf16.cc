// What AVX-512 BF16 with VBMI, and AMX on top of it, add to avx512f.cc.
#include "cpu/levels/amx.h"
#include "cpu/levels/amx_along_k.h"
#include "cpu/levels/amx_along_n.h"
#include "cpu/levels/bf16_pairs.h"
#include "cpu/simd/stream_along_k.h"
#include "cpu/simd/stream_along_n.h"

namespace jax_fp8::cpu {
namespace {

// How a stream kernel multiplies a chunk by bf16 rows: two at a time, in to_bf16's order.
template <DType kType>
struct InPairs : Decoder<kType> {
  static constexpr int kVectors = 2, kInterleaved = 2;

  JAX_FP8_INLINE void chunk(const char* from, F32 (&out)[2]) {
    U32 pairs[2];
    to_bf16<kType>(load<U8>(from), pairs);
    out[0] = (F32)pairs[0];
    out[1] = (F32)pairs[1];
  }
  static JAX_FP8_INLINE F32 multiply(F32 a, F32 b, F32 sum) { return dot_pairs(a, b, sum); }
};

bool stream_pairs(const StreamArgs& args) {
  bool clean = true;
  with_fp8_or(args.weight.dtype,
              [&]<DType kType>() { clean = stream_by<InPairs<kType>, kType>(args); });
  return clean;
}

// Each chunk becomes half as many words.
void pair_for_stream(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kChunk) {
    F32 chunk[4];
    for (int v = 0; v < 4; ++v) chunk[v] = load(values + i + v * kLanes);
    U32 pairs[2];
    pair_chunk(chunk, pairs);
    store(values + i / 2, pairs[0]);
    store(values + i / 2 + kLanes, pairs[1]);
  }
}

// The same for a [K][N] weight, where a word pairs two of its rows.
template <DType kType>
struct RowsInPairs : Decoder<kType> {
  using Order = PairedOrder;
  static constexpr int kRowsPerWord = 2;
  static constexpr auto kMultiply = dot_pairs;

  JAX_FP8_INLINE void words(const char* from, int64_t stride, Columns& out) {
    pair_two_rows<kType>(from, from + stride, out);
  }
};

bool sweep_pairs(const StreamArgs& args) {
  with_fp8_or(args.weight.dtype, [&]<DType kType>() { sweep_by<RowsInPairs<kType>, kType>(args); });
  return true;
}

void pair_in_order(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kGroup) {
    store(values + i / 2, every_other<1>(load<U16>(values + i), load<U16>(values + i + kLanes)));
  }
}

template <DType kType, bool kScaled>
void widen_rows(const Window from, const RunScales scales, const Words to) {
  for (int64_t row = 0; row < from.rows; ++row) {
    float* out = to.data + row * to.row_stride;
    ScaleCursor scale(scales.data + row * scales.stride, kScaled ? scales.run : 1);
    for_each_piece<kChunk * size_of(kType)>(
        advance(from.data, kType, row * from.stride), from.cols * size_of(kType),
        [&](const char* piece, int64_t) __attribute__((always_inline)) {
          U32 pairs[2];
          if constexpr (is_fp8(kType)) {
            // Deals the codes out so that to_bf16 leaves them in order.
            const auto eights = load<Vector<uint64_t>>(piece);
            to_bf16<kType>((U8)shuffle<[](int i) { return i % 2 * 4 + i / 2; }>(eights, eights),
                           pairs);
          } else {
            __builtin_memcpy(pairs, piece, sizeof pairs);
          }
          JAX_FP8_UNROLL
          for (int v = 0; v < 2; ++v) {
            if constexpr (kScaled) pairs[v] = scale_pairs(pairs[v], splat(scale.next(kGroup)));
            store(out + v * kLanes, pairs[v]);
          }
          out += to.group_stride;
        });
  }
}

void widen_to_bf16(const Window& from, const RunScales& scales, const Words& to) {
  with_fp8_or<DType::kBF16>(from.dtype, [&]<DType kType>() {
    if (scales.data) return widen_rows<kType, true>(from, scales, to);
    widen_rows<kType, false>(from, scales, to);
  });
}

// A group of words, from a group of each of two rows.
template <DType kType>
JAX_FP8_INLINE void pair_group(const char* first, const char* second, float* out) {
  U32 pairs[2];
  if constexpr (is_fp8(kType)) {
    const U8 codes = load_halves(first, second);
    // Interleaves the rows, and deals the codes out so that to_bf16 leaves them in order.
    constexpr auto kSource = [](int i) {
      return i % 2 * kGroup + i / 8 % 2 * 16 + i / 16 * 4 + i % 8 / 2;
    };
    to_bf16<kType>(shuffle<kSource>(codes, codes), pairs);
  } else {
    const U16 a = load<U16>(first), b = load<U16>(second);
    pairs[0] = (U32)shuffle<[](int i) { return i % 2 * kGroup + i / 2; }>(a, b);
    pairs[1] = (U32)shuffle<[](int i) { return i % 2 * kGroup + i / 2 + kLanes; }>(a, b);
  }
  store(out, pairs[0]);
  store(out + kLanes, pairs[1]);
}

void pair_rows(const Window& window, int64_t rows, const Words& words) {
  with_fp8_or<DType::kBF16>(window.dtype, [&]<DType kType>() {
    constexpr int64_t kBytes = kGroup * size_of(kType);
    const Window from = window;
    const Words to = words;
    for (int64_t row = 0; row < rows; row += 2) {
      const auto* first = static_cast<const char*>(advance(from.data, kType, row * from.stride));
      const int64_t stride = from.stride * size_of(kType), bytes = from.cols * size_of(kType);
      float* out = to.data + row / 2 * to.row_stride;
      int64_t done = 0;
      for (; row + 1 < from.rows && done + kBytes <= bytes;
           done += kBytes, out += to.group_stride) {
        pair_group<kType>(first + done, first + stride + done, out);
      }
      for (; done < bytes; done += kBytes, out += to.group_stride) {
        alignas(64) char tails[2][kBytes] = {};
        for (int64_t i = 0; i < 2 && row + i < from.rows; ++i) {
          __builtin_memcpy(tails[i], first + i * stride + done, lesser(kBytes, bytes - done));
        }
        pair_group<kType>(tails[0], tails[1], out);
      }
    }
  });
}

template <int kTerm, bool kAcrossRows>
void pair_term(const Window from, const Words to) {
  const int64_t rows = kAcrossRows ? from.rows / 2 : from.rows;
  const int64_t words = kAcrossRows ? from.cols : from.cols / 2;
  for (int64_t row = 0; row < rows; ++row) {
    const float* in = static_cast<const float*>(from.data) + row * from.stride * (1 + kAcrossRows);
    const auto term = [&](int64_t at) { return bf16_term(load(in + at), kTerm); };
    for (size_t i = 0; i < size_t(words); i += kLanes) {
      const U32 pairs = kAcrossRows
                            ? term(i) >> 16 | term(from.stride + i)
                            : (U32)every_other<1>((U16)term(2 * i), (U16)term(2 * i + kLanes));
      store(to.data + row * to.row_stride + i / kGroup * to.group_stride + i % kGroup, pairs);
    }
  }
}

void pair_terms(const Window& from, int term, bool across_rows, const Words& to) {
  with_count<3>(term + 1, [&]<int kCount>() {
    across_rows ? pair_term<kCount - 1, true>(from, to) : pair_term<kCount - 1, false>(from, to);
  });
}

constexpr Bf16Kernels with_tile(TileKernel tile, StreamKernel tiled_along_k = {},
                                StreamKernel tiled_along_n = {}) {
  return {.tile = tile,
          .widen = widen_to_bf16,
          .pair_rows = pair_rows,
          .pair_terms = pair_terms,
          .stream_along_k = {stream_pairs, pair_for_stream},
          .stream_along_n = {sweep_pairs, pair_in_order},
          .tiled_along_k = tiled_along_k,
          .tiled_along_n = tiled_along_n};
}

template <TileStyle kStyle>
constexpr TileKernel kPairTile = {
    multiply_strip<BroadcastStep<dot_pairs, dot_pairs_word, kStyle>, true>, kRegisterRows};

}  // namespace

extern constinit const Bf16Kernels JAX_FP8_KERNELS(kAvx512Bf16) =
    with_tile(kPairTile<kBalancedTile>);
extern constinit const Bf16Kernels JAX_FP8_KERNELS(kZen4Bf16) = with_tile(kPairTile<kZen4Tile>);
extern constinit const Bf16Kernels JAX_FP8_KERNELS(kAmx) = with_tile(kAmxKernel, kAmxAlongK,
                                                                     kAmxAlongN);

}  // namespace jax_fp8::cpu
