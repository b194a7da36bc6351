#include "cpu/gemm/plan.h"

#include <algorithm>
#include <bit>

#include "cpu/gemm/tile_product.h"

namespace jax_fp8::cpu {
namespace {

// Up to this many rows, the other operand comes from memory about as fast as it is used.
constexpr int64_t kNarrow = 128;
// A tile that packs its own panels is tall, to pay for that. Its sums are in L3.
constexpr int64_t kTallTileRows = 768;
// For a kernel that outruns L3: shared panels up to this wide still pay, and wider ones only if a
// thread has fewer sums than four tiles of 512 by 256.
constexpr int64_t kCachedPanelCols = 512, kOwnPanelSums = 4 * 512 * 256;
// With this many tasks each, threads finish within a few percent of each other.
constexpr int64_t kTasksPerThread = 8;
// Under these, starting a tile and packing its strips cost a tenth of it.
constexpr int64_t kLeastRows = 24, kLeastCols = 64;

// The size of the fewest near-equal pieces of `size` that are multiples of `unit`, at most `limit`.
int64_t even_piece(int64_t size, int64_t limit, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, std::max(limit / unit, int64_t{1}) * unit)), unit);
}

int bf16_terms(DType dtype, WidePrecision precision) {
  if (precision == WidePrecision::kBF16) return 1;
  return dtype == DType::kF32 ? 3 : dtype == DType::kF16 ? 2 : 1;
}

// The run of the scales that bf16 words cannot take in, or 0.
int64_t run_left_to_sums(const GemmOperand& operand) {
  return scales_as_packed(true, operand.scale.dtype) ? 0 : operand.scale.cols.run();
}

bool can_pair(const GemmProblem& p, const Kernels& kernels) {
  // A run must be whole AMX tiles.
  if (!kernels.bf16 || std::gcd(run_left_to_sums(p.lhs), run_left_to_sums(p.rhs)) % 32 != 0) {
    return false;
  }
  const bool splits_lhs = bf16_terms(p.lhs.dtype, p.wide_precision) > 1;
  if (!splits_lhs && bf16_terms(p.rhs.dtype, p.wide_precision) == 1) return true;
  // A zero term times an infinity would be NaN, so the other operand must have none.
  const DType other = splits_lhs ? p.rhs.dtype : p.lhs.dtype;
  return kernels.tuning.splits_f32 && !format_of(other).has_infinity;
}

bool streams_in_pairs(const GemmProblem& p, bool swapped, int64_t rows, const Kernels& kernels) {
  const GemmOperand &few = swapped ? p.rhs : p.lhs, &weight = swapped ? p.lhs : p.rhs;
  // Every pass applies the scales of runs again.
  const int64_t most = kernels.tuning.paired_stream_rows / (weight.scale.cols.run() ? 2 : 1);
  return rows <= most && is_fp8(weight.dtype) && bf16_terms(few.dtype, p.wide_precision) == 1 &&
         run_left_to_sums(few) == 0;
}

// The few rows' scales along K are multiplied in before they are split into terms.
int tiled_terms(const GemmOperand& few, WidePrecision precision) {
  return run_left_to_sums(few) ? 3 : bf16_terms(few.dtype, precision);
}

bool stages_tiles(const GemmProblem& p, bool swapped, int64_t rows, const Kernels& kernels) {
  const GemmOperand &few = swapped ? p.rhs : p.lhs, &weight = swapped ? p.lhs : p.rhs;
  if (!kernels.bf16 || !kernels.bf16->staged_along_k.pack) return false;
  if (!is_fp8(weight.dtype) || !weight.k_contiguous()) return false;
  const int64_t run = weight.scale.cols.run();
  if (run % kernels.chunk != 0 && !(run == kMxRun && run_left_to_sums(weight) == 0)) return false;
  const int terms = tiled_terms(few, p.wide_precision);
  if (terms > 1 && format_of(weight.dtype).has_infinity) return false;
  // All of K is packed at once, and every 16 rows of the weight read it again from L2.
  constexpr int64_t kMostWords = 384 << 10;
  return rows >= kernels.tuning.least_tiled_rows && rows * terms <= kMaxTiledColumns &&
         tiled_words(rows * terms, p.k) <= kMostWords;
}

bool can_stream(const GemmProblem& p, bool swapped, int64_t rows, const Kernels& kernels) {
  const GemmOperand& weight = swapped ? p.lhs : p.rhs;
  if (!is_fp8(weight.dtype) && weight.dtype != DType::kBF16) return false;
  const int64_t run = weight.scale.cols.run();
  if (!weight.k_contiguous()) return rows <= kMaxStreamRows && run % 8 == 0;
  const bool in_small_blocks = (run == kMxRun || run == kNvRun) && is_fp8(weight.dtype);
  if (run % kernels.chunk != 0 && !in_small_blocks) return false;
  if (streams_in_pairs(p, swapped, rows, kernels)) return true;
  if (can_pair(p, kernels)) return rows <= kernels.tuning.staged_rows_bf16;
  // A blocked product pays for whole vectors of rows, and is a quarter faster when they are full.
  return rows <= kernels.tuning.staged_rows || 5 * rows <= 4 * round_up(rows, kernels.group / 2);
}

// Long tasks stream best, and several a thread even the threads out. The few rows are packed once
// for all of them.
int64_t stream_task_cols(int64_t cols, int64_t k, int64_t threads) {
  const int64_t longest = (256 << 10) / std::max<int64_t>(k, 1);
  const int64_t limit = std::min(longest, cols / (kTasksPerThread * threads));
  return even_piece(cols, std::clamp<int64_t>(limit, 32, 512), 16);
}

GemmPlan plan_stream(const GemmProblem& p, bool swapped, int64_t rows, int64_t cols,
                     const Kernels& kernels, int64_t threads) {
  const GemmOperand& weight = swapped ? p.lhs : p.rhs;
  if (!weight.k_contiguous()) {
    // Long runs of each row stream best, as long as their sums stay in L1.
    const int64_t widest = kernels.tuning.caches.l1 / 8 / (rows > 2 ? 2 : 1);
    const int64_t pieces = round_up(ceil_div(cols, widest), threads);
    return {Kernel::kStreamAlongN, swapped, rows, round_up(ceil_div(cols, pieces), 64),
            weight.scale.cols.run() ? 512 : 4096};
  }
  const bool paired = streams_in_pairs(p, swapped, rows, kernels);
  // A task that reads many rows again takes more of the weight.
  const int64_t wide_task =
      even_piece(cols, std::clamp<int64_t>(ceil_div(cols, 4 * threads), 32, 128), 16);
  if (rows > kernels.tuning.stream_rows && !paired) {
    return {Kernel::kStagedAlongK, swapped, rows, wide_task, 8 << 10};
  }
  constexpr int64_t kLongestStep = 16 << 10;
  if (rows > kMaxStreamRows && p.k > kLongestStep) {
    // Every task packs the rows again. Its later passes must still find the weight in L2.
    return {Kernel::kStreamAlongK, swapped, rows, wide_task, kLongestStep / 4, paired};
  }
  const int64_t task_cols = stream_task_cols(cols, p.k, threads);
  return {Kernel::kStreamAlongK, swapped, rows, task_cols, kLongestStep, paired};
}

// Strips are packed along K by every tile that uses them, and panels across K, once. So the larger
// operand takes the role that needs no transposing, unless transposing the other operand and the
// result would move more.
bool swaps_operands(const GemmProblem& p, int64_t m) {
  if (m > p.n) return p.n <= kNarrow && !p.lhs.k_contiguous();
  const double moved_if_swapped = 1.0 * m * (p.k + p.n), moved_if_not = 1.0 * p.n * p.k;
  return p.rhs.k_contiguous() && (m <= kNarrow || moved_if_swapped < moved_if_not);
}

int64_t slice_words(int64_t rows, int64_t cols, const Tuning& tuning) {
  // With few columns the strips come from memory, where long rows stream better.
  if (cols <= kNarrow) return cols <= 64 ? tuning.narrow_slice_words : tuning.slice_words;
  // With few rows the panels do, and they lie across K.
  return rows <= kNarrow ? std::max<int64_t>(std::bit_ceil<uint64_t>(rows), 64)
                         : tuning.slice_words;
}

// Narrows the tiles until a column of panels fits the shared block. With a very long K none does,
// and the plan stays as it is.
void share_panels(GemmPlan& plan, int64_t cols, int64_t k, int64_t group, int64_t threads) {
  GemmPlan shared = plan;
  shared.shares_panels = true;
  while (PanelLayout(shared, k, group).floats() > shared_floats_limit(threads)) {
    if (shared.tile_cols <= kLeastCols) return;
    shared.tile_cols = even_piece(cols, shared.tile_cols - group, group);
  }
  plan = shared;
}

// Makes the tiles smaller until every thread has several.
void cut_for_threads(GemmPlan& plan, int64_t rows, int64_t cols, int64_t row_unit,
                     const Kernels& kernels, int64_t threads) {
  // Tiles that pack their own panels lose more by being small.
  const int64_t each = plan.shares_panels ? kTasksPerThread : kTasksPerThread / 2;
  const int64_t wanted = threads > 1 ? each * threads : 1;
  const auto cut_rows = [&](int64_t tasks) {
    const int64_t pieces = ceil_div(tasks, ceil_div(cols, plan.tile_cols));
    const int64_t limit = std::max(rows / pieces, kLeastRows);
    plan.tile_rows = even_piece(rows, std::min(plan.tile_rows, limit), row_unit);
  };
  const auto cut_cols = [&](int64_t tasks) {
    const int64_t pieces = ceil_div(tasks, ceil_div(rows, plan.tile_rows));
    const int64_t limit = std::max(cols / pieces, kLeastCols);
    plan.tile_cols = even_piece(cols, std::min(plan.tile_cols, limit), kernels.group);
  };
  // With shared panels, cutting rows repeats no packing, and shortens the wait for the last tile.
  // But every tile fetches the panels again.
  if (plan.shares_panels) cut_rows(kernels.tuning.slow_l3 ? wanted : 3 * wanted);
  cut_cols(wanted);
  if (plan.shares_panels || ceil_div(cols, plan.tile_cols) < 2 * threads) cut_rows(wanted);
}

GemmPlan plan_blocked(const GemmProblem& p, int64_t m, const Kernels& kernels, int64_t threads) {
  const bool paired = can_pair(p, kernels);
  GemmPlan plan{paired ? Kernel::kBlockedBF16 : Kernel::kBlockedF32, swaps_operands(p, m)};
  const int64_t rows = plan.swapped ? p.n : m, cols = plan.swapped ? m : p.n;
  const int64_t words = slice_words(rows, cols, kernels.tuning);
  const int64_t longest_slice = paired ? 2 * words : words;
  // A slice starts on the edge of a block of scales.
  plan.k_step =
      even_piece(std::max<int64_t>(p.k, 1), longest_slice, std::min<int64_t>(longest_slice, 128));
  if (paired) {
    plan.paired = true;
    plan.strip_terms = bf16_terms((plan.swapped ? p.rhs : p.lhs).dtype, p.wide_precision);
    plan.panel_terms = bf16_terms((plan.swapped ? p.lhs : p.rhs).dtype, p.wide_precision);
    const int64_t run = std::gcd(run_left_to_sums(p.lhs), run_left_to_sums(p.rhs));
    if (run) plan.scaled_run = std::gcd(run, plan.k_step);
  }

  // A slice of panels takes half of L2.
  const int64_t l2_floats = kernels.tuning.caches.l2 / sizeof(float);
  plan.tile_cols = even_piece(cols, l2_floats / 2 / (words * plan.panel_terms), kernels.group);

  // Panels are shared if they fit, unless there are enough tall tiles to pack them cheaply, or
  // the few rows all go in one tile.
  const int64_t tall_tiles = ceil_div(rows, kTallTileRows) * ceil_div(cols, plan.tile_cols);
  const bool enough_tall_tiles =
      threads == 1 || (paired && kernels.tuning.outruns_l3
                           ? cols > kCachedPanelCols && rows * cols >= kOwnPanelSums * threads
                           : tall_tiles >= kTasksPerThread * threads);
  const bool few_rows =
      rows <= kNarrow || (rows < cols && rows <= kTallTileRows && tall_tiles >= threads);
  if (!enough_tall_tiles && !few_rows) share_panels(plan, cols, p.k, kernels.group, threads);
  const int64_t row_unit = paired ? kernels.bf16->tile.rows : kernels.fma.rows;
  const int64_t tallest = plan.shares_panels ? kernels.tuning.shared_tile_rows : kTallTileRows;
  plan.tile_rows = even_piece(rows, tallest, row_unit);
  cut_for_threads(plan, rows, cols, row_unit, kernels, threads);
  return plan;
}

}  // namespace

int64_t shared_floats_limit(int64_t threads) {
  // About the share of L3 that a core has, and enough for every thread to get tiles from it.
  constexpr int64_t kMebibyte = (1 << 20) / sizeof(float);
  return std::clamp<int64_t>(threads, 8, 64) * kMebibyte;
}

GemmPlan plan_gemm(const GemmProblem& p, int64_t m, const Kernels& kernels, int64_t threads) {
  const bool lhs_is_large = m > p.n;
  const int64_t few = std::min(m, p.n), many = std::max(m, p.n);
  if (stages_tiles(p, lhs_is_large, few, kernels)) {
    const int64_t k = std::max<int64_t>(p.k, 1);
    return {.kernel = Kernel::kStagedAlongK,
            .swapped = lhs_is_large,
            .tile_rows = few,
            .tile_cols = stream_task_cols(many, k, threads),
            .k_step = k,
            .paired = true,
            .strip_terms = tiled_terms(lhs_is_large ? p.rhs : p.lhs, p.wide_precision)};
  }
  if (can_stream(p, lhs_is_large, few, kernels)) {
    return plan_stream(p, lhs_is_large, few, many, kernels, threads);
  }
  return plan_blocked(p, m, kernels, threads);
}

}  // namespace jax_fp8::cpu
