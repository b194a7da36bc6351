// What AVX-512 BF16 with VBMI, and AMX on top of it, add to avx512f.cc. Two byte tables turn any
// FP8 code into bf16 exactly; shifting would not, because the bf16 instructions flush subnormals.
#include "cpu/levels/amx.h"
#include "cpu/levels/avx512_instructions.h"
#include "cpu/simd/stream_along_k.h"

namespace jax_fp8::cpu {
namespace {

// The two bytes of the bf16 of each positive code.
struct Bf16Table {
  alignas(64) uint8_t low[128], high[128];
};

template <DType kType>
constexpr Bf16Table kTable = [] {
  Bf16Table table{};
  for (int code = 0; code < 128; ++code) {
    table.low[code] = bits_of(decode(kType, code)) >> 16;
    table.high[code] = bits_of(decode(kType, code)) >> 24;
  }
  return table;
}();

// 64 codes to bf16. Interleaving works within 16 bytes, so out[0] gets the first eight of each
// sixteen codes, and out[1] the others.
template <DType kType>
JAX_FP8_INLINE void to_bf16(U8 codes, U32 (&out)[2]) {
  const Bf16Table& table = kTable<kType>;
  U8 low = look_up(load<U8>(table.low), load<U8>(table.low + 64), codes);
  U8 high = look_up(load<U8>(table.high), load<U8>(table.high + 64), codes) | (codes & 0x80);
  if constexpr (format_of(kType).fnuz) {
    const U8 nan = (U8)(codes == 0x80);
    low |= nan;
    high |= nan;
  }
  out[0] = (U32)shuffle<[](int i) { return i % 2 * 64 + i / 16 * 16 + i % 16 / 2; }>(low, high);
  out[1] = (U32)shuffle<[](int i) { return i % 2 * 64 + i / 16 * 16 + i % 16 / 2 + 8; }>(low, high);
}

// How a stream kernel multiplies a chunk by bf16 rows: two at a time, in to_bf16's order.
template <DType kType>
struct InPairs : Decoder<kType> {
  static constexpr int kVectors = 2, kVectorsPerScale = 2;

  JAX_FP8_INLINE void chunk(const char* from, F32 (&out)[2]) {
    U32 pairs[2];
    to_bf16<kType>(load<U8>(from), pairs);
    out[0] = (F32)pairs[0];
    out[1] = (F32)pairs[1];
  }
  static JAX_FP8_INLINE F32 multiply(F32 a, F32 b, F32 sum) { return dot_pairs(a, b, sum); }
  // In both vectors, the chunk's first block is the lower half.
  static JAX_FP8_INLINE F32 block_scales(const float* scales, int) {
    return shuffle<[](int i) { return i < 8 ? i : kLanes + i; }>(splat(scales[0]),
                                                                 splat(scales[1]));
  }
};

bool stream_pairs(const StreamArgs& args) {
  bool clean = true;
  with_fp8_or(args.weight.dtype,
              [&]<DType kType>() { clean = stream_by<InPairs<kType>, kType>(args); });
  return clean;
}

// The top halves of two vectors of values, in order.
JAX_FP8_INLINE U32 top_halves(const float* values) {
  return (U32)every_other<1>(load<U16>(values), load<U16>(values + kLanes));
}

// Each chunk becomes half as many words.
void pair_for_stream(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kChunk) {
    const U32 a = top_halves(values + i), b = top_halves(values + i + kGroup);
    store(values + i / 2, shuffle<[](int j) { return j / 4 * 8 + j % 4; }>(a, b));
    store(values + i / 2 + kLanes, shuffle<[](int j) { return j / 4 * 8 + j % 4 + 4; }>(a, b));
  }
}

// Exact for a power of two, down to where the bf16 instructions read zero anyway.
JAX_FP8_INLINE U32 scale_pairs(U32 pairs, float scale) {
  constexpr uint32_t kTop = 0xFFFF0000;
  return (U32)((F32)(pairs << 16) * scale) >> 16 | ((U32)((F32)(pairs & kTop) * scale) & kTop);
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
            store(out + v * kLanes, kScaled ? scale_pairs(pairs[v], scale.next(kGroup)) : pairs[v]);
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

// Truncating takes 8 significant bits at a time, and cannot overflow.
JAX_FP8_INLINE U32 bf16_term(F32 x, int term) {
  constexpr uint32_t kTop = 0xFFFF0000;
  if (term == 0) return (x != x ? (U32)splat(kNaN) : (U32)x) & kTop;
  x = magnitude(x) < kInfinity ? x : F32{};
  for (; term > 0; --term) x -= (F32)((U32)x & kTop);
  return (U32)x & kTop;
}

void pair_terms(const Window& from, int term, bool across_rows, const Words& to) {
  const int64_t rows = across_rows ? from.rows / 2 : from.rows;
  const int64_t words = across_rows ? from.cols : from.cols / 2;
  for (int64_t row = 0; row < rows; ++row) {
    const float* in = static_cast<const float*>(from.data) + row * from.stride * (1 + across_rows);
    for (int64_t i = 0; i < words; i += kLanes) {
      F32 first, second;
      if (across_rows) {
        first = load(in + i);
        second = load(in + from.stride + i);
      } else {
        const F32 a = load(in + 2 * i), b = load(in + 2 * i + kLanes);
        first = every_other<0>(a, b);
        second = every_other<1>(a, b);
      }
      store(to.data + row * to.row_stride + i / kGroup * to.group_stride + i % kGroup,
            bf16_term(first, term) >> 16 | bf16_term(second, term));
    }
  }
}

constexpr Bf16Kernels with_tile(TileKernel tile) {
  return {tile, widen_to_bf16, pair_rows, pair_terms, {stream_pairs, pair_for_stream}};
}

template <TileStyle kStyle>
constexpr TileKernel kPairTile = {
    multiply_strip<BroadcastStep<dot_pairs, dot_pairs_word, kStyle>, true>, kRegisterRows};

}  // namespace

extern constinit const Bf16Kernels JAX_FP8_KERNELS(kAvx512Bf16) =
    with_tile(kPairTile<kBalancedTile>);
extern constinit const Bf16Kernels JAX_FP8_KERNELS(kZen4Bf16) = with_tile(kPairTile<kZen4Tile>);
extern constinit const Bf16Kernels JAX_FP8_KERNELS(kAmx) = with_tile(kAmxKernel);

}  // namespace jax_fp8::cpu
