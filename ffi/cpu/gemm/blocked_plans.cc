// When the blocked kernels apply, and how they cut a product into tiles.
#include <bit>

#include "cpu/gemm/candidates.h"
#include "cpu/gemm/tile_product.h"
#include "cpu/runtime/infinities.h"

namespace jax_fp8::cpu {
namespace {

// Up to this many rows, the other operand comes from memory about as fast as it is used.
constexpr int64_t kNarrow = 128;
// A tile that packs its own panels is tall, to pay for that. Its sums are in L3.
constexpr int64_t kTallTileRows = 768;
// For a kernel that outruns L3: shared panels up to this wide still pay, and wider ones only if a
// thread has fewer sums than four tiles of 512 by 256.
constexpr int64_t kCachedPanelCols = 512, kOwnPanelSums = 4 * 512 * 256;
// Under these, starting a tile and packing its strips cost a tenth of it.
constexpr int64_t kLeastRows = 24, kLeastCols = 64;

bool can_pair(const GemmProblem& p, const Kernels& kernels) {
  // A run must be whole AMX tiles.
  if (!kernels.bf16 || std::gcd(run_left_to_sums(p.lhs), run_left_to_sums(p.rhs)) % 32 != 0) {
    return false;
  }
  const bool splits_lhs = bf16_terms(p.lhs.dtype, p.wide_precision) > 1;
  if (!splits_lhs && bf16_terms(p.rhs.dtype, p.wide_precision) == 1) return true;
  return kernels.tuning.splits_f32 && meets_terms(splits_lhs ? p.rhs.dtype : p.lhs.dtype);
}

// Strips are packed along K by every tile that uses them, and panels across K, once. So the larger
// operand takes the role that needs no transposing, unless transposing the other operand and the
// result would move more.
bool swaps_operands(const GemmProblem& p, int64_t m, int64_t n) {
  if (m > n) return n <= kNarrow && !p.lhs.k_contiguous();
  const double moved_if_swapped = 1.0 * m * (p.k + n), moved_if_not = 1.0 * n * p.k;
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
void share_panels(GemmPlan& plan, int64_t cols, int64_t k, int64_t group, int64_t limit) {
  GemmPlan shared = plan;
  shared.shares_panels = true;
  while (PanelLayout(shared, k, group).floats() > limit) {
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
  // But every tile fetches the panels again, and a swapped one stores a piece of every row.
  if (plan.shares_panels) cut_rows(kernels.tuning.slow_l3 || plan.swapped ? wanted : 3 * wanted);
  cut_cols(wanted);
  if (plan.shares_panels || ceil_div(cols, plan.tile_cols) < 2 * threads) cut_rows(wanted);
}

GemmPlan plan_blocked(const ProductShape& shape, bool paired, int64_t threads) {
  const auto& [p, m, n, kernels] = shape;
  GemmPlan plan{paired ? Kernel::kBlockedBF16 : Kernel::kBlockedF32, swaps_operands(p, m, n)};
  const int64_t rows = plan.swapped ? n : m, cols = plan.swapped ? m : n;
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

  // A slice of panels takes half of L2. With few rows it is short and wide, and takes a quarter,
  // because then the sums and the next slice's codes are as large.
  const int64_t panel_floats =
      kernels.tuning.caches.l2 / sizeof(float) / (rows <= kMostFewRows ? 4 : 2);
  plan.tile_cols = even_piece(cols, panel_floats / (words * plan.panel_terms), kernels.group);

  // Panels are shared if they fit, unless there are enough tall tiles to pack them cheaply, or
  // the few rows all go in one tile.
  const int64_t tall_tiles = ceil_div(rows, kTallTileRows) * ceil_div(cols, plan.tile_cols);
  const bool enough_tall_tiles =
      threads == 1 || (paired && kernels.tuning.outruns_l3
                           ? cols > kCachedPanelCols && rows * cols >= kOwnPanelSums * threads
                           : tall_tiles >= kTasksPerThread * threads);
  const bool few_rows =
      rows <= kNarrow || (rows < cols && rows <= kTallTileRows && tall_tiles >= threads);
  if (!enough_tall_tiles && !few_rows) {
    const int64_t limit = shared_floats_limit(threads) / (plan.swapped ? 1 : p.weights());
    share_panels(plan, cols, p.k, kernels.group, limit);
  }
  // A swapped tile's rows are the result's columns, which are best stored in whole vectors, as
  // long as every thread still gets two tiles.
  const int64_t strip_rows = paired ? kernels.bf16->tile.rows : kernels.fma.rows;
  const int64_t vector_rows = std::lcm(strip_rows, kernels.group / 2);
  const bool stores_vectors = plan.swapped && rows >= 2 * threads * vector_rows;
  const int64_t row_unit = stores_vectors ? vector_rows : strip_rows;
  const int64_t tallest = plan.shares_panels ? kernels.tuning.shared_tile_rows : kTallTileRows;
  plan.tile_rows = even_piece(rows, tallest, row_unit);
  cut_for_threads(plan, rows, cols, row_unit, kernels, threads);
  return plan;
}

int64_t rows_paid_for(const ProductShape& s) {
  // The few rows lie across vectors, and cost whole ones.
  if (s.weight().k_contiguous()) return round_up(s.rows(), s.kernels.group / 2);
  // The weight passes through panels in L2. Narrow tiles also pack the rows again and again.
  return s.rows() + (s.cols() <= 2048 ? 5 : 3);
}

}  // namespace

constexpr Candidate kBlockedF32 = {
    .accepts = [](const ProductShape&) { return true; },
    .cost = [](const ProductShape& s) { return s.costs().blocked_f32.at(rows_paid_for(s)); },
    .plan = [](const ProductShape& s, int64_t threads) { return plan_blocked(s, false, threads); }};

constexpr Candidate kBlockedBF16 = {
    .accepts = [](const ProductShape& s) { return can_pair(s.p, s.kernels); },
    .cost = [](const ProductShape& s) { return s.costs().blocked_bf16.at(rows_paid_for(s)); },
    .plan = [](const ProductShape& s, int64_t threads) { return plan_blocked(s, true, threads); }};

}  // namespace jax_fp8::cpu
