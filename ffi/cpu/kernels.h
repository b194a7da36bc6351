// The contract between the drivers, which are baseline code, and each level's inner loops.
//
// word   32 bits of an operand, ready to multiply: one f32, or two bf16 that are neighbours along
// K. group  Two vectors of words: the width of a register tile. chunk  Two groups of elements: what
// a stream kernel decodes at once. strip  A few rows of one operand, packed along K. Its words are
// broadcast. panel  A group of columns of the other operand, packed across K. Its words fill
// vectors. slice  The part of K that is packed at once. run    Consecutive elements, usually along
// K, that share one scale. term   One of the two or three bf16 whose sum is exactly an f16 or an
// f32. few    The smaller operand, where a stream kernel reads the larger straight from memory.
#pragma once

#include "cpu/tuning.h"
#include "epilogue.h"
#include "formats.h"
#include "score_program.h"

namespace jax_fp8::cpu {

// The formats that recipes give to weights and caches, which are worth kernels of their own.
JAX_FP8_INLINE constexpr bool is_weight_format(DType t) {
  return t == DType::kE4M3FN || t == DType::kE3M4;
}

// A 2-D window of an array. Columns are contiguous, and kernels read nothing outside it.
struct Window {
  DType dtype;
  const void* data;
  int64_t rows, cols, stride;
};

// Where 32-bit words go. Columns come in groups of Kernels::group, so the same loops write plain
// rows (group_stride == group) and the panels of a blocked product. Kernels write whole groups.
struct Words {
  float* data;
  int64_t row_stride, group_stride;
};

// Lines that will be read next. A kernel asks for them a few at a time between its multiplies.
struct Lookahead {
  const char* row = nullptr;
  int64_t rows = 0, row_bytes = 0, stride_bytes = 0, position = 0;
};

// A scale for each `run` of K. Rows of `data` are `stride` apart, and null means no scales.
struct RunScales {
  const float* data = nullptr;
  int64_t stride = 0, run = 0;
};

inline constexpr int kMaxStreamRows = 4;
// MXFP8's block and NVFP4's, which every stream kernel takes even where its chunk is longer.
inline constexpr int64_t kMxRun = 32, kNvRun = 16;

// out += few x weight, reading the weight once, straight from memory.
struct StreamArgs {
  // f32 rows of length K. They are zero-padded to whole chunks, and arranged. Along N
  // they are kStripStride apart, so K is at most kMaxDepth.
  const float* few;
  int64_t few_rows, few_stride;
  Window weight;     // FP8 or bf16.
  RunScales scales;  // [n][run] along K, else [run][n].
  float* out;
  int64_t out_stride;
  float* partial;     // Along N: room like `out`'s, and one row more.
  int64_t l2_floats;  // For staged_along_k: how much of `few` stays in cache.
  int terms;          // With pack_tiles: the bf16 terms of each row.
  bool in_order;      // For stream_along_k: Tuning::streams_in_order.
};

struct StreamKernel {
  // Returns false if it read a NaN or an infinity as a number, which keeps that test off the fast
  // path.
  bool (*run)(const StreamArgs&);
  // Puts whole chunks of a row of `few` into the form that `run` reads, in place. May be null.
  void (*arrange)(float* values, int64_t count) = nullptr;
  // If set, `few` is instead AMX tiles, with each term of each row apart. This packs them from f32
  // rows of whole chunks, in order of K.
  void (*pack_tiles)(const Window& rows, int terms, float* to) = nullptr;
  // A faster kernel for a weight format, if the CPU multiplies subnormals at full speed. May be
  // null.
  const StreamKernel* by_subnormals = nullptr;
};

// The most terms, over all rows, that pack_tiles takes.
inline constexpr int64_t kMaxTiledColumns = 64;

JAX_FP8_INLINE constexpr int64_t tiled_words(int64_t columns, int64_t k) {
  return round_up(columns, 16) * round_up(k, 64) / 2;
}

// StreamKernel::by_subnormals scales `few` up, so it takes only magnitudes under this.
inline constexpr float kSubnormalStreamLimit = 0x1p16f;

// The longest slice of K that a blocked product packs at once, in words.
inline constexpr int64_t kMaxDepth = 1024;
// Eleven lines more than that, which spreads a strip's rows evenly over the 64 sets of L1.
inline constexpr int64_t kStripStride = kMaxDepth + 11 * 16;

// The widest square that any level transposes, and the widest group.
inline constexpr int64_t kPadding = 32;

// Room for `count` floats that kernels may overrun, sized so that rows miss each other's cache
// sets.
JAX_FP8_INLINE constexpr int64_t padded_stride(int64_t count) {
  return round_up(count, 2 * kPadding) + 16;
}

// Pairs of bf16 are padded with zeros to whole AMX tiles.
JAX_FP8_INLINE constexpr int64_t depth_in_words(bool paired, int64_t k) {
  return paired ? round_up(k, 32) / 2 : k;
}

// out (+)= strip x panels.
struct TileArgs {
  const float* strip;   // [rows][kStripStride]
  const float* panels;  // [cols / group][depth][group], panel_stride apart.
  int64_t rows, cols, depth, panel_stride;
  // bf16 kernels only. If set, each run's sums are multiplied by row_scales[run][i], then by
  // col_scales[run][j]. Both have the same run, in words.
  RunScales row_scales, col_scales;
  float* out;  // Has room for TileKernel::rows rows and whole groups.
  int64_t out_stride;
  bool accumulate;
  // By priority: each panel works on the first that has lines left. There is at least one.
  Lookahead* lookaheads;
  int64_t lookahead_count;
};

struct TileKernel {
  void (*run)(const TileArgs&);
  int rows;  // MR
  // If set, they bracket a task's calls: XLA uses the tile registers on the same threads.
  void (*begin)() = nullptr;
  void (*end)() = nullptr;
};

// How elements combine in a reduction. A sum decodes them to f32. An extreme maps each code to an
// unsigned key, with NaN on top, and keeps the greatest; a format supplies only these numbers.
// Either way a partial result starts as zero bits.
struct Fold {
  bool sum = false;
  uint32_t negative_xor = 0, negative_add = 0, positive_xor = 0, positive_add = 0;
  uint32_t nan_code = ~0u;  // Maps to the greatest key.
};

inline constexpr int64_t kShortRun = 128;

// One row of a quantization: codes = saturate(values * factors[i / run]).
struct EncodeArgs {
  DType from_dtype, to_dtype;
  const void* from;
  uint8_t* to;
  int64_t count;
  const float* factors;  // Readable up to a multiple of kEncodePiece.
  int64_t run;
  bool clips;  // Infinities saturate instead of becoming NaN.
};
inline constexpr int kEncodePiece = 32;

// A block of a tile's sums on its way to the epilogue: out = sums * row_scales * col_scales.
struct ScaleArgs {
  Window sums;                           // Whole groups.
  const float *row_scales, *col_scales;  // Either may be null.
  float* out;
  int64_t out_stride;
};

// The most rows of scores that any level multiplies at once.
inline constexpr int64_t kMaxStripRows = 32;

// One head's vectors often lie far apart, where the hardware's prefetcher does not follow. This
// many take about as long to multiply as memory takes to answer.
inline constexpr int kVectorsAhead = 32;

// A product of a few f32 rows with attention's keys or values, which are read straight from memory.
struct FewArgs {
  const float* few;  // Zero-padded to whole groups.
  int64_t rows, few_stride;
  Window vectors;
  float* out;  // Has room for whole groups.
  int64_t out_stride;
  // If the vectors lie in pages: where each begins, and then kVectorsAhead more to prefetch.
  const char* const* places = nullptr;
};

// A key whose score cannot be above this is hidden, and left out.
inline constexpr float kHiddenScore = -1000;

// One row's softmax over the keys so far. `sum` is of exp(score - max).
struct RunningSoftmax {
  float max = -kInfinity, sum = 0;
  float hidden = -kInfinity;  // The most that a key which was left out might score.
};

// Of a row's ceilings: the span of the keys that are not hidden, in multiples of kPadding, and the
// greatest ceiling among those that are.
struct Survey {
  int64_t first, end;
  float hidden;
};

// A strip of scores on their way into the softmax.
struct WeighArgs {
  float* scores;  // kStripStride apart, with room for whole groups.
  int64_t rows, count;
  const float* const* ceilings;            // One for each row, or null if no key is hidden.
  const float *key_scales, *value_scales;  // Either may be null.
  RunningSoftmax* softmax;
  float* decays;  // The factor by which each row's earlier weights decay.
};

// All but the first two work on whole vectors.
struct AttentionKernels {
  void (*dot_vectors)(const FewArgs&);  // out = few x the transpose of vectors.
  void (*mix_vectors)(const FewArgs&);  // out = few x vectors.
  // A truth is the float 0 or 1, and an integer is its bits.
  void (*apply_condition)(ConditionOp, const float* a, const float* b, int64_t count, float* out);
  void (*apply_score_step)(ScoreOp, float constant, const float* input, int64_t count,
                           float* scores);
  Survey (*survey)(const float* ceilings, int64_t count);
  // Turns scores into weights times the values' scales, zero-padded to whole groups.
  void (*weigh)(const WeighArgs&);
  // total = total * decay + part * weight.
  void (*blend)(float* total, float decay, const float* part, float weight, int64_t count);
};

// What a level with bf16 multiplies adds.
struct Bf16Kernels {
  TileKernel tile;
  // FP8 or bf16 rows to bf16 rows. Any scales are [row][run], powers of two, and multiplied in.
  void (*widen)(const Window& from, const RunScales& scales, const Words& to);
  // FP8 or bf16 rows to bf16, each paired with the next. Rows up to `rows` are read as zeros.
  void (*pair_rows)(const Window& from, int64_t rows, const Words& to);
  // Term `term` of the exact split of f32 values into bf16, paired along or across the rows.
  void (*pair_terms)(const Window& from, int term, bool across_rows, const Words& to);
  StreamKernel stream_along_k, stream_along_n;  // For an FP8 weight, and rows that bf16 holds.
  // For an FP8 weight. Only AMX has them. Runs along K are whole chunks, or MXFP8's, and along N
  // they are multiples of 32.
  StreamKernel tiled_along_k, tiled_along_n;
};

struct Kernels {
  int group, chunk;

  void (*widen)(const Window& from, const Words& to);
  // For FP8, with scales as [row][run] and runs of whole groups.
  void (*widen_scaled)(const Window& from, const RunScales& scales, const Words& to);
  // Rounds to nearest even. Overflow gives infinity, or NaN in a format without one.
  void (*narrow)(const float* from, int64_t count, DType dtype, void* to);
  // Reads whole vectors and squares of `from`, which must have room for that.
  void (*transpose)(const Window& from, const Words& to);
  // values[i] *= scales[i / run].
  void (*scale_runs)(float* values, int64_t count, const float* scales, int64_t run);
  void (*scale_sums)(const ScaleArgs&);
  // One epilogue step, on whole groups.
  void (*apply)(Op op, const float* a, const float* b, const float* c, int64_t count, float* out);
  // The bits of the largest magnitude, which are a NaN's if there is one.
  uint32_t (*absmax)(const float* values, int64_t count);
  float (*sum)(const float* values, int64_t count);

  StreamKernel stream_along_k, stream_along_n;  // The weight is [N][K], and [K][N].
  // As stream_along_k, for any number of rows. `out` has room for whole groups.
  StreamKernel staged_along_k;
  TileKernel fma;

  // Folds the rows of `from` into partials[col]. `partials` has room for whole vectors.
  void (*fold_columns)(const Window& from, const Fold& fold, void* partials);
  // Folds each `run` of one row into partials[col / run]. For a run under kShortRun, `scratch`
  // holds a partial for each column, and two vectors more.
  void (*fold_runs)(const Window& from, int64_t run, const Fold& fold, void* partials,
                    void* scratch);
  // Turns largest magnitudes into scales that `scale_dtype` holds exactly, on whole vectors.
  void (*make_scales)(float* values, int64_t count, float inverse_largest, DType scale_dtype);
  void (*encode)(const EncodeArgs&);
  void (*transpose_bytes)(const Window& from, uint8_t* to, int64_t to_stride);

  AttentionKernels attention;

  const Bf16Kernels* bf16;  // Null if the level has none.
  Tuning tuning;
};

}  // namespace jax_fp8::cpu
