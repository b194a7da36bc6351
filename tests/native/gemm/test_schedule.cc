// What the planner does with many cores, in counts that need none.
#include <algorithm>
#include <list>

#include "cpu/gemm/schedule.h"
#include "cpu/gemm/tile_product.h"
#include "gemm/product.h"

namespace jax_fp8::test {
namespace {

using cpu::Schedule;
using cpu::Section;

constexpr int64_t kManyThreads[] = {16, 32, 64, 128};

// bf16 rows by an FP8 weight, with no memory behind them.
Schedule schedule_of(int64_t m, int64_t n, int64_t k, const cpu::Kernels& kernels, int64_t threads,
                     bool along_k = true) {
  const Request request{Target::kGemm,
                        {{kBF16, {m, k}}, {kE4M3FN, along_k ? Shape{n, k} : Shape{k, n}}},
                        {{kF32, {m, n}}},
                        {{"version", kContractVersion},
                         {"lhs_contracting", Shape{1}},
                         {"rhs_contracting", Shape{along_k}}}};
  // A schedule points to its problem.
  static std::list<GemmProblem> problems;
  return cpu::schedule_gemm({&problems.emplace_back(describe_gemm(request.call())), 1}, kernels,
                            threads);
}

struct Counts {
  int64_t results = 0, tiles = 0, packed_panel_rows = 0, packed_strip_rows = 0;
};

Counts count(const Schedule& schedule) {
  Counts counts;
  for (const Section& s : schedule.sections) {
    if (s.fills) {
      counts.packed_panel_rows += s.cols.count;
      continue;
    }
    counts.results += s.rows.count * s.cols.count;
    counts.tiles += s.tasks();
    counts.packed_strip_rows += s.rows.count * s.col_tiles();
    if (!s.plan.shares_panels) counts.packed_panel_rows += s.cols.count * s.row_tiles();
  }
  return counts;
}

struct Size {
  int64_t m, n, k;
};

LEVEL_TEST(every_thread_gets_several_tiles_in_each_round) {
  for (const auto [m, n, k] : {Size{1, 14336, 4096},
                               {16, 14336, 4096},
                               {128, 4096, 4096},
                               {2048, 2048, 2048},
                               {512, 4096, 14336},
                               {8192, 14336, 4096}}) {
    for (const int64_t threads : kManyThreads) {
      const Schedule schedule = schedule_of(m, n, k, level.kernels, threads);
      CHECK(count(schedule).results == m * n);
      CHECK(schedule.threads >= std::min<int64_t>(threads, 64), m, " rows on ", threads);
      for (const Section& section : schedule.sections) {
        CHECK(section.fills || section.tasks() >= 2 * schedule.threads, section.tasks(),
              " tiles for ", m, " rows on ", threads);
      }
    }
  }
}

LEVEL_TEST(one_row_by_a_kn_weight_gives_many_threads_long_pieces_of_its_rows) {
  for (const int64_t threads : kManyThreads) {
    const Schedule schedule = schedule_of(1, 4096, 14336, level.kernels, threads, false);
    const Section& parts = schedule.sections.front();
    CHECK(parts.fills && parts.tasks() >= schedule.threads, parts.tasks(), " on ", threads);
    CHECK(parts.plan.tile_cols >= 1024, "on ", threads);
  }
}

LEVEL_TEST(a_shared_operand_is_packed_once) {
  for (const int64_t threads : kManyThreads) {
    for (const bool along_k : {true, false}) {
      const Counts cubed = count(schedule_of(2048, 2048, 2048, level.kernels, threads, along_k));
      // Once, or by each of three tall tiles.
      CHECK(cubed.packed_panel_rows <= (threads > 32 ? 1 : 3) * 2048, "on ", threads);
      // A strip is packed for no fewer than 64 columns.
      CHECK(cubed.packed_strip_rows <= 2048 * 2048 / 64, "on ", threads);
    }
    const Counts narrow = count(schedule_of(128, 4096, 4096, level.kernels, threads));
    CHECK(narrow.packed_panel_rows == 128 && narrow.packed_strip_rows <= 2 * 4096, "on ", threads);
    // On the fewer threads, a full-width column of these panels is larger than the shared block.
    const Counts deep = count(schedule_of(512, 4096, 14336, level.kernels, threads));
    CHECK(deep.packed_panel_rows == 512, "on ", threads);
  }
}

LEVEL_TEST(a_kernel_that_outruns_l3_shares_only_narrow_panels_on_few_threads) {
  if (!level.kernels.tuning.outruns_l3) return;
  const auto shares = [&](int64_t m, int64_t n) {
    return schedule_of(m, n, 2048, level.kernels, 2).sections.front().plan.shares_panels;
  };
  CHECK(!shares(2048, 2048));
  CHECK(shares(128, 14336) && shares(512, 8192));
}

LEVEL_TEST(no_more_threads_than_the_bytes_can_feed) {
  const auto threads_for = [&](int64_t m, int64_t n, int64_t k) {
    return schedule_of(m, n, k, level.kernels, 128).threads;
  };
  CHECK(threads_for(8, 8, 8) == 1);
  CHECK(threads_for(1, 768, 768) == 4);
  CHECK(threads_for(1, 3072, 768) == 18);
  CHECK(threads_for(1, 14336, 4096) == 64);
  CHECK(threads_for(2048, 2048, 2048) == 128);
}

LEVEL_TEST(scratch_is_a_few_cache_blocks_and_one_shared_block) {
  for (const auto [m, n, k] : {Size{16, 14336, 400000},
                               {24, 4096, 16384},
                               {128, 4096, 4096},
                               {20000, 20000, 2048},
                               {2048, 2048, 200000}}) {
    for (const int64_t threads : {1, 2, 16, 128}) {
      const Schedule schedule = schedule_of(m, n, k, level.kernels, threads);
      const int64_t mebibytes = std::clamp<int64_t>(threads, 8, 64);
      CHECK(schedule.shared_floats * 4 <= mebibytes << 20);
      for (const Section& s : schedule.sections) {
        cpu::Arena arena;
        arena.take(s.plan.tile_rows * s.plan.tile_cols);
        if (s.plan.stream) {
          cpu::StreamScratch(s.plan, k, arena);
        } else {
          cpu::BlockedScratch(level.kernels, s.plan, k, arena);
        }
        const int64_t floats = arena.floats_taken();
        CHECK(floats * 4 <= (1 << 20) + 2 * level.kernels.tuning.caches.l2, m, " by ", n);
      }
    }
  }
}

LEVEL_TEST(tiles_follow_the_caches_and_sums_follow_neither_those_nor_the_threads) {
  cpu::Kernels small = level.kernels, large = level.kernels;
  small.tuning.caches = {16 << 10, 256 << 10};
  large.tuning.caches = {128 << 10, 2 << 20};
  const auto plan = [](int64_t m, const cpu::Kernels& kernels, int64_t threads, bool along_k) {
    return schedule_of(m, 4096, 4096, kernels, threads, along_k).sections.front().plan;
  };
  CHECK(plan(4096, large, 1, true).tile_cols >= 4 * plan(4096, small, 1, true).tile_cols);
  for (const int64_t m : {1, 4, 7, 16, 19, 128, 300, 4096}) {
    for (const bool along_k : {true, false}) {
      const cpu::GemmPlan a = plan(m, small, 1, along_k), b = plan(m, large, 128, along_k);
      CHECK(a.kernel == b.kernel && a.swapped == b.swapped && a.k_step == b.k_step, m);
      CHECK(a.k_part == b.k_part, m);
    }
  }
}

}  // namespace
}  // namespace jax_fp8::test
