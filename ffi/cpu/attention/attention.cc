// Cuts attention into tasks. No cut depends on the number of threads in a way that reorders a sum.
#include "cpu/attention/tile.h"
#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/infinities.h"
#include "cpu/runtime/scratch.h"
#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

// Up to this many rows, decoding the keys again for every four beats packing them.
constexpr int64_t kStreamRows = 8;
// Up to this many rows a head is one tile, and threads share its keys instead.
constexpr int64_t kSharedRows = 48;
// Enough keys to pay for saving and merging a part, and enough parts for a large machine.
constexpr int64_t kPartKeys = 2 * kBlockKeys, kMaxParts = 32;
// Packing a block costs about as much as multiplying it by eight rows.
constexpr int64_t kMaxTileRows = 384, kMinTileRows = 48;
// A causal mask makes tiles unequal, so each thread should have several.
constexpr int64_t kTilesPerThread = 4;
// Shorter vectors take too few multiplies to pay for splitting a row into terms.
constexpr int64_t kLeastTermDepth = 64;

bool packs(const AttentionProblem& p) { return p.rows > kStreamRows; }

bool fits_bf16(const Vectors& v) {
  const bool scales_after = !v.scale.present() || v.scale.cols.is_constant();
  return (is_fp8(v.dtype) || v.dtype == DType::kBF16) && scales_after;
}

bool takes_terms(const Vectors& v) {
  return is_fp8(v.dtype) && meets_terms(v.dtype) && v.depth >= kLeastTermDepth;
}

Multiplier multiplier(const AttentionProblem& p, const Kernels& kernels) {
  if (!packs(p)) return Multiplier::kStream;
  if (!kernels.bf16 || !fits_bf16(p.key) || !fits_bf16(p.value)) return Multiplier::kF32;
  if (p.bf16_weights && p.query.dtype == DType::kBF16) return Multiplier::kBf16;
  const bool splits = kernels.tuning.splits_f32 && takes_terms(p.key) && takes_terms(p.value);
  return splits ? Multiplier::kBf16Terms : Multiplier::kF32;
}

AttentionTile make_tile(const AttentionProblem& p, const Kernels& kernels, int64_t rows) {
  return lay_out_scratch(
      [&](Arena& arena) { return AttentionTile(p, kernels, multiplier(p, kernels), rows, arena); });
}

// `keys` counts those of every head.
int64_t threads_worth_waking(const AttentionProblem& p, const Tuning& tuning, double keys) {
  const double arithmetic = 1. * p.rows / tuning.multiplies_per_byte;
  const double bytes = keys * (p.key.depth + p.value.depth) * (size_of(p.key.dtype) + arithmetic);
  return std::clamp<double>(bytes / tuning.bytes_per_thread, 1, INT32_MAX);
}

// Calls body(tile, task) for each task. Weights fall to zero through the subnormals, which many
// CPUs are very slow to multiply, so they are flushed as XLA flushes them.
template <typename Body>
void run_tiles(const AttentionProblem& p, const Kernels& kernels, const Pool& pool, int64_t threads,
               int64_t tile_rows, std::span<const int64_t> stage_ends, Body body) {
  run_stages(pool, threads, stage_ends, [&](TaskQueue& queue) {
    const FloatMode mode(Subnormals::kFlushed);
    AttentionTile tile = make_tile(p, kernels, tile_rows);
    const TileKernel& kernel = tile_kernel(multiplier(p, kernels), kernels);
    if (kernel.begin) kernel.begin();
    while (const auto task = queue.take()) body(tile, *task);
    if (kernel.end) kernel.end();
  });
}

void share_rows(const AttentionProblem& p, const Kernels& kernels, const Pool& pool) {
  const int64_t threads =
      std::min(pool.threads, threads_worth_waking(p, kernels.tuning, 1. * p.heads * p.length));
  const int64_t wanted =
      std::max(ceil_div(threads * kTilesPerThread, p.heads), ceil_div(p.rows, kMaxTileRows));
  const int64_t tile_rows = round_up(std::max(ceil_div(p.rows, wanted), kMinTileRows),
                                     tile_kernel(multiplier(p, kernels), kernels).rows);
  const int64_t tiles = ceil_div(p.rows, tile_rows), tasks[] = {p.heads * tiles};
  run_tiles(p, kernels, pool, threads, tile_rows, tasks, [&](AttentionTile& tile, int64_t task) {
    // Later rows see more keys, and so go first.
    tile.start(task / tiles, piece({0, p.rows}, tile_rows, tiles - 1 - task % tiles));
    tile.attend({0, p.length});
    tile.finish();
  });
}

// The keys that a head's rows see, and how they are cut.
struct HeadKeys {
  Range visible;
  float hidden;
  int64_t part_keys, parts, first_saved;
};

bool has_masks_of_previous(const AttentionProblem& p, int64_t head) {
  const auto is_same = [&](const MappedArray& side) {
    return side.batch.offset(head) == side.batch.offset(head - 1);
  };
  return head > 0 && std::ranges::all_of(p.masks, is_same) &&
         std::ranges::all_of(p.biases, is_same);
}

// Looking first lets the tasks and the threads follow the tokens, and not the cache's capacity.
std::vector<HeadKeys> find_visible_keys(const AttentionProblem& p, const Kernels& kernels) {
  const FloatMode mode(Subnormals::kFlushed);
  AttentionTile tile = make_tile(p, kernels, p.rows);
  std::vector<HeadKeys> heads;
  HeadKeys found{};
  for (int64_t head = 0, saved = 0; head < p.heads; ++head) {
    if (!has_masks_of_previous(p, head)) {
      tile.start(head, {0, p.rows});
      found.visible = tile.visible_keys();
      found.hidden = tile.hidden();
      found.part_keys =
          std::max(kPartKeys, round_up(ceil_div(found.visible.count, kMaxParts), kBlockKeys));
      found.parts = std::max<int64_t>(ceil_div(found.visible.count, found.part_keys), 1);
    }
    found.first_saved = saved;
    if (found.parts > 1) saved += found.parts;
    heads.push_back(found);
  }
  return heads;
}

void share_keys(const AttentionProblem& p, const Kernels& kernels, const Pool& pool) {
  struct Task {
    int64_t head, part;
  };
  const std::vector<HeadKeys> heads = find_visible_keys(p, kernels);
  std::vector<Task> tasks;
  double keys = 0;
  int64_t saved_parts = 0;
  // The heads of one position often lie side by side, so their tasks do too.
  const int64_t most_parts = std::ranges::max(heads, {}, &HeadKeys::parts).parts;
  for (int64_t part = 0; part < most_parts; ++part) {
    for (int64_t head = 0; head < p.heads; ++head) {
      if (part < heads[head].parts) tasks.push_back({head, part});
    }
  }
  const int64_t attending = tasks.size();
  for (int64_t head = 0; head < p.heads; ++head) {
    keys += heads[head].visible.count;
    if (heads[head].parts == 1) continue;
    saved_parts += heads[head].parts;
    tasks.push_back({head, 0});
  }

  const int64_t part_floats = AttentionTile::saved_floats(p);
  const SharedScratch saved(saved_parts * part_floats);
  const int64_t ends[] = {attending, std::ssize(tasks)};
  const auto run_task = [&](AttentionTile& tile, int64_t number) {
    const auto [head, part] = tasks[number];
    const HeadKeys& own = heads[head];
    const auto place = [&](int64_t i) {
      return saved.data() + (own.first_saved + i) * part_floats;
    };
    tile.start(head, {0, p.rows});
    if (number < attending) {
      tile.attend(piece(own.visible, own.part_keys, part));
      if (own.parts > 1) return tile.save(place(part));
    } else {
      for (int64_t i = 0; i < own.parts; ++i) tile.merge(place(i));
    }
    tile.note_hidden(own.hidden);
    tile.finish();
  };
  run_tiles(p, kernels, pool, threads_worth_waking(p, kernels.tuning, keys), p.rows,
            std::span(ends).first(saved_parts > 0 ? 2 : 1), run_task);
}

}  // namespace

Kernel choose_kernel(const AttentionProblem& p, const Kernels& kernels) {
  if (multiplier(p, kernels) == Multiplier::kBf16) return Kernel::kAttentionBf16;
  return packs(p) ? Kernel::kAttentionBlocked : Kernel::kAttentionStream;
}

void run(const AttentionProblem& p, const Kernels& kernels, const Pool& pool) {
  if (p.heads == 0 || p.rows == 0) return;
  count_launch(choose_kernel(p, kernels));
  (p.rows <= kSharedRows ? share_keys : share_rows)(p, kernels, pool);
}

}  // namespace jax_fp8::cpu
