// The register tile of a blocked product: each word of a strip is broadcast against a panel's row.
#pragma once

#include "cpu/simd/vector.h"

namespace jax_fp8::cpu {
namespace {

// MR. Two sums a row, two panel vectors and a broadcast fill the register file.
constexpr int kRegisterRows = kRegisters == 32 ? 12 : 6;

// The words of a panel that meet a strip between two stores of their sums.
struct Run {
  int64_t start, depth;
  const float *row_scales, *col_scales;
  bool accumulate;
};

// Calls body(run) for each run of scales, or once if there are none.
template <typename Body>
JAX_FP8_INLINE void for_each_run(const TileArgs& args, Body&& body) {
  const RunScales &rows = args.row_scales, &cols = args.col_scales;
  const int64_t length = rows.data ? rows.run : args.depth;
  Run run{0, 0, rows.data, cols.data, args.accumulate};
  for (; run.start < args.depth; run.start += length) {
    run.depth = lesser(length, args.depth - run.start);
    body(run);
    run.row_scales += rows.stride;
    run.col_scales += cols.stride;
    run.accumulate = true;
  }
}

JAX_FP8_INLINE Lookahead& next_lookahead(const TileArgs& args) {
  int64_t i = 0;
  while (i + 1 < args.lookahead_count && args.lookaheads[i].rows <= 0) ++i;
  return args.lookaheads[i];
}

// Left alone, GCC keeps a pointer to every vector of a tile on the stack.
template <typename T>
JAX_FP8_INLINE void step_pointer(T*& pointer, int64_t stride) {
  pointer += stride;
  asm("" : "+r"(pointer));
}

JAX_FP8_INLINE void finish_sum(const Run& run, int64_t row, int64_t col, F32 sum, float* out) {
  const F32 before = run.accumulate ? load(out) : F32{};
  if (!run.row_scales) return store(out, before + sum);
  store(out, multiply_add(sum * run.row_scales[row], load(run.col_scales + col), before));
}

// Where CPUs with the same instructions want different loops.
struct TileStyle {
  // Of each three rows, those whose multiplies broadcast the word themselves. That saves an
  // instruction and costs a load.
  int embedded_rows = 0;
  // Skylake's own prefetcher does not bring a panel from L2 in time.
  bool prefetches_panel = false;
};

// A core with two multiplies and two loads a cycle, such as Skylake or Zen 5, runs short of loads
// and of issue slots about equally.
inline constexpr TileStyle kBalancedTile = {.embedded_rows = 1};
inline constexpr TileStyle kPrefetchingTile = {.embedded_rows = 1, .prefetches_panel = true};
// Ice Lake takes a quarter longer with one row in three embedded, and gains nothing by prefetching.
inline constexpr TileStyle kIceLakeTile = {};
// A broadcast of its own takes time from Zen 4's multiplies.
inline constexpr TileStyle kZen4Tile = {.embedded_rows = 2};

// Multiplies kWords words of K into the sums. This is the spelling for a CPU that can broadcast
// a word as it loads it. `multiply_word` is for one whose multiply can do that by itself.
template <auto multiply, auto multiply_word = nullptr, TileStyle kStyle = TileStyle{}>
struct BroadcastStep {
  template <int kWords, int kRows, int kVectors>
  static JAX_FP8_INLINE void run(const float* strip, const float* panel,
                                 F32 (&sums)[kRows][kVectors]) {
    JAX_FP8_UNROLL
    for (int k = 0; k < kWords; ++k) {
      F32 columns[kVectors];
      JAX_FP8_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const float* words = panel + k * kGroup + v * kLanes;
        columns[v] = load(words);
        if (kStyle.prefetches_panel && v * kLanes % 16 == 0)
          __builtin_prefetch(words + kWordsAhead);
      }
      JAX_FP8_UNROLL
      for (int i = 0; i < kRows; ++i)
        multiply_row(i, strip[i * kStripStride + k], columns, sums[i]);
    }
  }

 private:
  static constexpr int kWordsAhead = 256;

  template <int kVectors>
  static JAX_FP8_INLINE void multiply_row([[maybe_unused]] int row, const float& word,
                                          const F32 (&columns)[kVectors], F32 (&sums)[kVectors]) {
    if constexpr (!std::is_null_pointer_v<decltype(multiply_word)>) {
      if (kVectors == 1 || row % 3 + kStyle.embedded_rows >= 3) {
        JAX_FP8_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v] = multiply_word(word, columns[v], sums[v]);
        return;
      }
    }
    const F32 words = splat(word);
    JAX_FP8_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = multiply(words, columns[v], sums[v]);
  }
};

template <typename Step, int kRows, int kVectors>
JAX_FP8_INLINE void multiply_panel(const TileArgs& args, const Run& run, int64_t col) {
  Lookahead& lookahead = next_lookahead(args);
  Lookahead ahead = lookahead;
  constexpr int kUnrolled = 8;
  // Enough for one strip to fetch all of the next FP8 panel, and one panel the next FP8 strip.
  constexpr int kLinesAhead = kRegisterRows == 12 ? 4 : 2;
  const float* panel = args.panels + col / kGroup * args.panel_stride + run.start * kGroup;
  const float* strip = args.strip + run.start;
  float* out = args.out + col;
  const int64_t stride = args.out_stride;
  F32 sums[kRows][kVectors] = {};
  const float* row = out;
  JAX_FP8_UNROLL
  for (int i = 0; i < kRows; ++i, step_pointer(row, stride)) {
    JAX_FP8_UNROLL
    for (int j = 0; j < kVectors * kLanes; j += 16) __builtin_prefetch(row + j, 1);
  }
  int64_t left = run.depth;
  for (; left >= kUnrolled; left -= kUnrolled, strip += kUnrolled, panel += kUnrolled * kGroup) {
    prefetch_lines<kLinesAhead>(ahead);
    Step::template run<kUnrolled>(strip, panel, sums);
  }
  for (; left > 0; --left, ++strip, panel += kGroup) Step::template run<1>(strip, panel, sums);
  lookahead = ahead;
  JAX_FP8_UNROLL
  for (int i = 0; i < kRows; ++i, step_pointer(out, stride)) {
    JAX_FP8_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      finish_sum(run, i, col + v * kLanes, sums[i][v], out + v * kLanes);
    }
  }
}

template <typename Step, bool kTakesScales>
void multiply_strip(const TileArgs& given) {
  with_count<kRegisterRows>(given.rows, [&]<int kRows>() __attribute__((noinline)) {
    // A copy, because the stores could alias the original.
    const TileArgs args = given;
    const auto multiply = [&](const Run& run) __attribute__((always_inline)) {
      int64_t col = 0;
      for (; col + kLanes < args.cols; col += kGroup)
        multiply_panel<Step, kRows, 2>(args, run, col);
      if (col < args.cols) multiply_panel<Step, kRows, 1>(args, run, col);
    };
    if constexpr (kTakesScales) {
      for_each_run(args, multiply);
    } else {
      multiply({0, args.depth, nullptr, nullptr, args.accumulate});
    }
  });
}

}  // namespace
}  // namespace jax_fp8::cpu
