// When the few-row kernels apply, and how they cut a weight into tasks.
#include <bit>

#include "cpu/gemm/candidates.h"
#include "cpu/runtime/infinities.h"

namespace jax_fp8::cpu {
namespace {

bool has_streamed_format(const ProductShape& s) {
  return is_fp8(s.weight().dtype) || s.weight().dtype == DType::kBF16;
}

// Whether bf16 holds the few rows, with their scales, and tables decode the weight.
bool can_stream_pairs(const ProductShape& s) {
  return s.kernels.bf16 && is_fp8(s.weight().dtype) &&
         bf16_terms(s.few().dtype, s.p.wide_precision) == 1 && run_left_to_sums(s.few()) == 0;
}

// The few rows' scales along K are multiplied in before they are split into terms.
int tiled_terms(const ProductShape& s) {
  return run_left_to_sums(s.few()) ? 3 : bf16_terms(s.few().dtype, s.p.wide_precision);
}

bool terms_fit_tiles(const ProductShape& s) {
  const DType weight = s.weight().dtype;
  return is_fp8(weight) && (tiled_terms(s) == 1 || meets_terms(weight)) &&
         s.rows() * tiled_terms(s) <= kMaxTiledColumns;
}

GemmPlan stream_plan(const ProductShape& s, Kernel name, const StreamKernel& kernel,
                     int64_t tile_cols, int64_t k_step) {
  return {.kernel = name,
          .swapped = s.weight_is_lhs(),
          .tile_rows = s.rows(),
          .tile_cols = tile_cols,
          .k_step = k_step,
          .strip_terms = kernel.pack_tiles ? tiled_terms(s) : 1,
          .stream = &kernel};
}

bool lies_along_k(const ProductShape& s) {
  const int64_t run = s.weight_run();
  const bool in_small_blocks = (run == kMxRun || run == kNvRun) && is_fp8(s.weight().dtype);
  return has_streamed_format(s) && s.weight().k_contiguous() && s.rows() <= kMostFewRows &&
         (run % s.kernels.chunk == 0 || in_small_blocks);
}

// Every pass applies the scales of runs again, and blocks of 16 are spread across lanes first.
float cost_of_scaling_pairs(const ProductShape& s) {
  return s.weight_run() == 0 ? 1 : s.weight_run() == kNvRun ? 2.3 : 1.4;
}

bool tiles_along_k(const ProductShape& s) {
  if (!s.kernels.bf16 || !s.kernels.bf16->tiled_along_k.run) return false;
  const int64_t run = s.weight_run();
  const bool is_mx = run == kMxRun && run_left_to_sums(s.weight()) == 0;
  // All of K is packed at once, and every 16 rows of the weight read it again from L2.
  constexpr int64_t kMostWords = 384 << 10;
  return s.weight().k_contiguous() && (run % s.kernels.chunk == 0 || is_mx) && terms_fit_tiles(s) &&
         tiled_words(s.rows() * tiled_terms(s), s.p.k) <= kMostWords;
}

// Long tasks stream best, and several a thread even the threads out. The few rows are packed once
// for all of them.
int64_t long_task_cols(const ProductShape& s, int64_t threads) {
  const int64_t longest = (256 << 10) / std::max<int64_t>(s.p.k, 1);
  const int64_t limit = std::min(longest, s.cols() / (kTasksPerThread * threads));
  return even_piece(s.cols(), std::clamp<int64_t>(limit, 32, 512), 16);
}

// A task that reads many rows again takes more of the weight.
int64_t wide_task_cols(const ProductShape& s, int64_t threads) {
  return even_piece(s.cols(), std::clamp<int64_t>(ceil_div(s.cols(), 4 * threads), 32, 128), 16);
}

GemmPlan plan_along_k(const ProductShape& s, const StreamKernel& kernel, int64_t threads) {
  constexpr int64_t kLongestStep = 16 << 10;
  if (s.rows() > kMaxStreamRows && s.p.k > kLongestStep) {
    // Every task packs the rows again. Its later passes must still find the weight in L2.
    return stream_plan(s, Kernel::kStreamAlongK, kernel, wide_task_cols(s, threads),
                       kLongestStep / 4);
  }
  return stream_plan(s, Kernel::kStreamAlongK, kernel, long_task_cols(s, threads), kLongestStep);
}

bool lies_along_n(const ProductShape& s) {
  return has_streamed_format(s) && !s.weight().k_contiguous() && s.rows() <= kMostFewRows &&
         s.weight_run() % 8 == 0;
}

bool tiles_along_n(const ProductShape& s) {
  return s.kernels.bf16 && s.kernels.bf16->tiled_along_n.run && lies_along_n(s) &&
         s.weight_run() % 32 == 0 && terms_fit_tiles(s);
}

// The last chunk of columns costs as much as a whole one.
float padding_along_n(const ProductShape& s) {
  return 1.f * round_up(s.cols(), s.kernels.chunk) / s.cols();
}

// Threads that shared only the columns would each read a short piece of every row, which memory
// serves slowly. So K is cut too. That orders the sums, and so follows from the shape alone.
int64_t part_of_k(const ProductShape& s) {
  // More rows are bound by arithmetic.
  if (s.rows() > 16) return 0;
  // A part's sums are stored and added, which costs a few percent of a part this long.
  const int64_t shortest = std::max(128 * s.rows(), (64 << 10) / s.cols());
  // All parts' sums must fit the shared block.
  const int64_t sums = s.p.weights() * s.rows() * s.cols();
  const int64_t most = std::min<int64_t>(16, shared_floats_limit(1) / 2 / sums);
  const int64_t parts = std::bit_floor<uint64_t>(std::min(s.p.k / shortest, most));
  if (parts < 2) return 0;
  const int64_t part = round_up(ceil_div(s.p.k, parts), s.weight_run() ? s.weight_run() : 32);
  return part < s.p.k ? part : 0;
}

// L2 holds a task's sums, its scales, and two slabs, which are deeper for more rows.
int64_t widest_along_n(const ProductShape& s) {
  const bool many_scales = s.weight_run() != 0 && s.weight_run() < 128;
  const int64_t slab_bytes = s.rows() > 8 ? 512 : s.rows() > 2 || many_scales ? 256 : 64;
  return std::min<int64_t>(s.kernels.tuning.caches.l2 / std::max(slab_bytes, 16 * s.rows()),
                           16 << 10);
}

GemmPlan plan_along_n(const ProductShape& s, const StreamKernel& kernel, int64_t threads) {
  const int64_t k_part = part_of_k(s), parts = k_part ? ceil_div(s.p.k, k_part) : 1;
  const int64_t pieces = round_up(ceil_div(s.cols(), widest_along_n(s)), ceil_div(threads, parts));
  const int64_t run = s.weight_run();
  const bool stages = s.rows() > kMaxStreamRows || kernel.pack_tiles;
  GemmPlan plan = stream_plan(s, stages ? Kernel::kStagedAlongN : Kernel::kStreamAlongN, kernel,
                              round_up(ceil_div(s.cols(), pieces), 64),
                              run ? std::min(kRunsPerStep * run, kMaxDepth) : kMaxDepth);
  plan.k_part = k_part;
  return plan;
}

}  // namespace

constexpr Candidate kStreamNK = {
    .accepts = lies_along_k,
    .cost = [](const ProductShape& s) { return s.costs().stream_nk.at(s.rows()); },
    .plan = [](const ProductShape& s,
               int64_t threads) { return plan_along_k(s, s.kernels.stream_along_k, threads); }};

constexpr Candidate kPairedNK = {
    .accepts = [](const ProductShape& s) { return lies_along_k(s) && can_stream_pairs(s); },
    .cost =
        [](const ProductShape& s) {
          return s.costs().paired_nk.at(s.rows()) * cost_of_scaling_pairs(s);
        },
    .plan =
        [](const ProductShape& s, int64_t threads) {
          return plan_along_k(s, s.kernels.bf16->stream_along_k, threads);
        }};

constexpr Candidate kStagedNK = {
    .accepts = lies_along_k,
    .cost = [](const ProductShape& s) { return s.costs().staged_nk.at(s.rows()); },
    .plan =
        [](const ProductShape& s, int64_t threads) {
          return stream_plan(s, Kernel::kStagedAlongK, s.kernels.staged_along_k,
                             wide_task_cols(s, threads), 8 << 10);
        }};

constexpr Candidate kTiledNK = {
    .accepts = tiles_along_k,
    .cost = [](const ProductShape& s) { return s.costs().tiled_nk.at(s.rows()); },
    .plan =
        [](const ProductShape& s, int64_t threads) {
          return stream_plan(s, Kernel::kStagedAlongK, s.kernels.bf16->tiled_along_k,
                             long_task_cols(s, threads), std::max<int64_t>(s.p.k, 1));
        }};

constexpr Candidate kStreamKN = {
    .accepts = lies_along_n,
    .cost =
        [](const ProductShape& s) { return s.costs().stream_kn.at(s.rows()) * padding_along_n(s); },
    .plan = [](const ProductShape& s,
               int64_t threads) { return plan_along_n(s, s.kernels.stream_along_n, threads); }};

constexpr Candidate kPairedKN = {
    .accepts = [](const ProductShape& s) { return lies_along_n(s) && can_stream_pairs(s); },
    .cost =
        [](const ProductShape& s) { return s.costs().paired_kn.at(s.rows()) * padding_along_n(s); },
    .plan =
        [](const ProductShape& s, int64_t threads) {
          return plan_along_n(s, s.kernels.bf16->stream_along_n, threads);
        }};

constexpr Candidate kTiledKN = {
    .accepts = tiles_along_n,
    .cost =
        [](const ProductShape& s) { return s.costs().tiled_kn.at(s.rows()) * padding_along_n(s); },
    .plan =
        [](const ProductShape& s, int64_t threads) {
          return plan_along_n(s, s.kernels.bf16->tiled_along_n, threads);
        }};

}  // namespace jax_fp8::cpu
