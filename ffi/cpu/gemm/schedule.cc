#include "cpu/gemm/schedule.h"

#include <algorithm>
#include <cmath>

#include "cpu/gemm/tile_product.h"

namespace jax_fp8::cpu {
namespace {

// This many cores, at 10 GB/s each, read all that any socket's memory gives.
constexpr double kThreadsThatMemoryFeeds = 64;

// Calls body(batches, rows, k) for the whole batch, or for each group and the rows after the last.
template <typename Body>
void for_each_product(const GemmProblem& p, Body&& body) {
  const auto visit = [&](Range batches, Range rows, Range k) {
    if (batches.count > 0 && rows.count > 0 && p.n > 0) body(batches, rows, k);
  };
  if (p.groups_cut_k) {
    for_each_group(p.group_sizes, p.batch, p.k, [&](int64_t group, int64_t first, int64_t count) {
      visit({group, 1}, {0, p.m}, {first, count});
    });
  } else if (p.grouped) {
    const int64_t end = for_each_group(p.group_sizes, p.batch, p.m,
                                       [&](int64_t group, int64_t first, int64_t count) {
                                         visit({group, 1}, {first, count}, {0, p.k});
                                       });
    visit({0, 1}, {end, p.m - end}, {0, 0});
  } else {
    visit({0, p.batch}, {0, p.m}, {0, p.k});
  }
}

int64_t useful_threads(std::span<const GemmProblem> products, const Tuning& tuning,
                       int64_t available) {
  double bytes = 0, multiplies = 0;
  for (const GemmProblem& p : products) {
    for_each_product(p, [&](Range batches, Range rows, Range k) {
      // Storing a result costs about as much as 32 more of K.
      const double depth = batches.count * std::max<double>(k.count, 32), n = p.weights() * p.n;
      bytes += depth * (rows.count * size_of(p.lhs.dtype) + n * size_of(p.rhs.dtype));
      multiplies += depth * rows.count * n;
    });
  }
  // Arithmetic, as the bytes that would take as long.
  const double arithmetic = multiplies / tuning.multiplies_per_byte;
  const double most = kThreadsThatMemoryFeeds * std::max(arithmetic / std::max(bytes, 1.), 1.);
  const double worth = std::min(std::max(bytes, arithmetic) / tuning.bytes_per_thread, most);
  return std::clamp<double>(worth, 1, std::max<int64_t>(available, 1));
}

// Products of one lhs are cut as one with all their columns would be. Their tasks are then alike,
// and so is the form in which they want the lhs.
int64_t all_columns(std::span<const GemmProblem> products) {
  int64_t n = 0;
  for (const GemmProblem& p : products) n += p.n;
  return n;
}

// Whether the earlier section has packed all the panels that the later one needs.
bool can_lend_panels(const Section& earlier, const Section& later) {
  return earlier.problem != later.problem && later.shares_lhs() && earlier.plan == later.plan &&
         earlier.problem->batch == 1 && later.problem->batch == 1 &&
         earlier.cols.count == later.cols.count;
}

class Scheduler {
 public:
  Scheduler(Schedule& schedule, int64_t group)
      : schedule_(schedule), group_(group), limit_(shared_floats_limit(schedule.threads)) {}

  // Splits a section until each part fits the shared block.
  void add(const Section& whole) {
    if (!whole.plan.uses_shared_block()) return round_.push_back(whole);
    Section part = whole;
    if (!round_.empty() && can_lend_panels(round_.back(), whole)) {
      part.shared_offset = round_.back().shared_offset;
      part.borrows_panels = true;
      return round_.push_back(part);
    }
    const int64_t column_floats = whole.column_floats(group_);
    const int64_t fit = limit_ / column_floats, columns = whole.col_tiles();
    const int64_t batches_at_once = std::max<int64_t>(fit / columns, 1);
    const int64_t cols_at_once = ceil_div(columns, ceil_div(columns, fit)) * whole.plan.tile_cols;
    for (int64_t b = 0; b * batches_at_once < whole.batches.count; ++b) {
      for (int64_t c = 0; c * cols_at_once < whole.cols.count; ++c) {
        part.batches = piece(whole.batches, batches_at_once, b);
        part.cols = piece(whole.cols, cols_at_once, c);
        const int64_t floats = part.batches.count * part.col_tiles() * column_floats;
        if (used_ + floats > limit_) end_round();
        part.shared_offset = used_;
        used_ += floats;
        round_.push_back(part);
      }
    }
  }

  void end_round() {
    for (Section section : round_) {
      section.fills = true;
      if (section.plan.uses_shared_block() && !section.borrows_panels) append(section);
    }
    if (used_ > 0) schedule_.stage_ends.push_back(tasks_);
    for (const Section& section : round_) append(section);
    schedule_.stage_ends.push_back(tasks_);
    schedule_.shared_floats = std::max(schedule_.shared_floats, used_);
    round_.clear();
    used_ = 0;
  }

 private:
  void append(Section section) {
    section.first_task = tasks_;
    tasks_ += section.tasks();
    section.end_task = tasks_;
    schedule_.sections.push_back(section);
  }

  Schedule& schedule_;
  const int64_t group_, limit_;
  std::vector<Section> round_;
  int64_t used_ = 0, tasks_ = 0;
};

}  // namespace

int64_t Section::weight_floats(int64_t group) const {
  if (plan.k_part) return slices() * plan.tile_rows * padded_stride(plan.tile_cols);
  return PanelLayout(plan, k, group).floats();
}

Schedule schedule_gemm(std::span<const GemmProblem> products, const Kernels& kernels,
                       int64_t available_threads) {
  Schedule schedule{useful_threads(products, kernels.tuning, available_threads), {}, {}};
  Scheduler scheduler(schedule, kernels.group);
  for (const GemmProblem& p : products) {
    // A group of K is planned as a product of its own length.
    std::optional<GemmProblem> group;
    if (p.groups_cut_k) group = p;
    for_each_product(p, [&](Range batches, Range rows, Range k) {
      const double part = group ? (k.count + 1.0) / (p.k + p.batch) : 1.0 * rows.count / p.m;
      const int64_t threads = std::ceil(schedule.threads * part / batches.count);
      if (group) group->k = k.count;
      GemmPlan plan =
          plan_gemm(group ? *group : p, rows.count, all_columns(products), kernels, threads);
      if (k.count == 0) plan.shares_panels = false, plan.k_part = 0;
      const Range all_n{0, p.n};
      scheduler.add({plan, batches, plan.swapped ? all_n : rows, plan.swapped ? rows : all_n,
                     k.count, k.start, &p});
    });
  }
  scheduler.end_round();
  return schedule;
}

GemmPlan first_plan(std::span<const GemmProblem> products, const Kernels& kernels) {
  const GemmProblem& p = products.front();
  const int64_t n = std::max<int64_t>(all_columns(products), 1);
  const int64_t rows = p.grouped ? ceil_div(p.m, std::max<int64_t>(p.batch, 1)) : p.m;
  return plan_gemm(p, std::max<int64_t>(rows, 1), n, kernels, 1);
}

}  // namespace jax_fp8::cpu
