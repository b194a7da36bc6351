// Cuts a reduction into cells, each a run of neighbouring results with all of their inputs. If
// the cells are few, each is cut into slices too. The cuts depend on the shape alone, so sums
// have the same bits on any number of threads.
#include <algorithm>
#include <cstring>

#include "cpu/reduce/window_folder.h"
#include "cpu/runtime/launches.h"
#include "cpu/runtime/scratch.h"
#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

using Axis = IndexMap::Axis;

// Elements that take about as long as waking another thread. They also fit in L2, so minmax's
// second pass reads nothing from memory.
constexpr int64_t kTaskElements = 128 << 10;
constexpr int64_t kEnoughTasks = 64;

class Reducer {
 public:
  Reducer(const ReduceProblem& p, const Kernels& kernels) : p_(p), kernels_(kernels) {
    const auto axes = p.blocks.axes();
    inner_ = axes.empty() ? Axis{1, 1, 1} : axes.back();
    if (!axes.empty()) outer_ = axes.first(axes.size() - 1);
    if (p.op == Reduction::kMinMax) {
      folds_ = {fold_for(Reduction::kMin, p.dtype), fold_for(Reduction::kMax, p.dtype)};
    } else {
      folds_ = {fold_for(p.op, p.dtype)};
    }
    partial_dtype_ = p.op == Reduction::kSum ? DType::kF32 : p.dtype;
    const bool long_row = outer_.empty() && inner_.block >= kShortRun;
    piece_ = long_row ? kTaskElements : WindowFolder::kBytes / size_of(partial_dtype_);
    runs_per_cell_ = std::max<int64_t>(piece_ / inner_.block, 1);
    cells_per_row_ = ceil_div(ceil_div(inner_.size, inner_.block), runs_per_cell_);
    cells_ = cells_per_row_;
    for (const Axis& axis : outer_) cells_ *= ceil_div(axis.size, axis.block);
    slices_ =
        std::clamp<int64_t>(p.size / kTaskElements / cells_, 1, ceil_div(kEnoughTasks, cells_));
    if (slices_ > 1)
      saved_.resize(folds_.size() * slices_ * p.result_size * size_of(partial_dtype_));
  }

  void run(const Pool& pool) {
    const int64_t units = cells_ * slices_;
    const int64_t per_task = std::max<int64_t>(kTaskElements / ceil_div(p_.size, units), 1);
    run_tasks(pool, p_.size / kTaskElements, ceil_div(units, per_task), [&](TaskQueue& queue) {
      std::vector<WindowFolder> folders = make_folders();
      while (const auto task = queue.take()) {
        for (int64_t unit = *task * per_task; unit < std::min(units, (*task + 1) * per_task);
             ++unit) {
          reduce_slice(folders, unit / slices_, unit % slices_);
        }
      }
    });
    if (slices_ > 1) run_tasks(pool, 1, 1, [&](TaskQueue&) { join_slices(); });
  }

 private:
  std::vector<WindowFolder> make_folders() const {
    return lay_out_scratch([&](Arena& arena) {
      std::vector<WindowFolder> folders;
      for (const Fold& fold : folds_) folders.emplace_back(kernels_, fold, p_.dtype, arena);
      return folders;
    });
  }

  void* saved(size_t fold, int64_t slice, int64_t result) {
    return advance(saved_.data(), partial_dtype_,
                   (fold * slices_ + slice) * p_.result_size + result);
  }

  void reduce_slice(std::span<WindowFolder> folders, int64_t cell, int64_t slice) {
    const int64_t first_run = cell % cells_per_row_ * runs_per_cell_;
    const int64_t first_col = first_run * inner_.block;
    const int64_t cols = std::min(runs_per_cell_ * inner_.block, inner_.size - first_col);
    const int64_t runs = ceil_div(cols, inner_.block);

    // The cell's inputs are a box of rows.
    int64_t result = first_run, corner = first_col, rows = 1, stride = inner_.size;
    int64_t extents[kMaxRank + 1] = {1}, strides[kMaxRank + 1] = {stride};
    cell /= cells_per_row_;
    for (size_t i = 0; i < outer_.size(); ++i) {
      const Axis& axis = outer_[outer_.size() - 1 - i];
      const int64_t count = ceil_div(axis.size, axis.block), index = cell % count;
      cell /= count;
      result += index * axis.stride;
      corner += index * axis.block * stride;
      extents[i] = std::min(axis.block, axis.size - index * axis.block);
      strides[i] = stride;
      rows *= extents[i];
      stride *= axis.size;
    }

    for (WindowFolder& folder : folders) folder.clear(runs);
    // A slice is a range of the rows of one piece after another.
    const int64_t total = rows * ceil_div(cols, piece_), share = ceil_div(total, slices_);
    const int64_t rows_at_once = ceil_div(kTaskElements, std::min(cols, piece_));
    for (int64_t at = slice * share, end = std::min(total, at + share); at < end;) {
      const int64_t col = at / rows * piece_;
      int64_t row = at % rows, offset = corner + col;
      const int64_t count = std::min({extents[0] - row % extents[0], end - at, rows_at_once});
      for (size_t i = 0; i < outer_.size(); row /= extents[i++])
        offset += row % extents[i] * strides[i];
      const Window window{p_.dtype, advance(p_.data, p_.dtype, offset), count,
                          std::min(piece_, cols - col), strides[0]};
      for (WindowFolder& folder : folders) folder.add(window, inner_.block);
      at += count;
    }
    for (size_t i = 0; i < folders.size(); ++i) {
      if (slices_ > 1) {
        std::memcpy(saved(i, slice, result), folders[i].partials(), runs * size_of(partial_dtype_));
      } else {
        folders[i].write_results(runs, advance(p_.results[i], partial_dtype_, result));
      }
    }
  }

  void join_slices() {
    std::vector<WindowFolder> folders = make_folders();
    for (size_t i = 0; i < folders.size(); ++i) {
      for (int64_t first = 0; first < p_.result_size; first += folders[i].capacity()) {
        const int64_t count = std::min(folders[i].capacity(), p_.result_size - first);
        folders[i].clear(count);
        folders[i].add_partials(
            {partial_dtype_, saved(i, 0, first), slices_, count, p_.result_size});
        folders[i].write_results(count, advance(p_.results[i], partial_dtype_, first));
      }
    }
  }

  const ReduceProblem& p_;
  const Kernels& kernels_;
  Axis inner_;
  std::span<const Axis> outer_;
  std::vector<Fold> folds_;
  DType partial_dtype_;
  int64_t piece_;  // The most columns folded at once.
  int64_t runs_per_cell_, cells_per_row_, cells_, slices_;
  std::vector<char> saved_;  // Each slice's partials.
};

}  // namespace

Kernel choose_kernel(const ReduceProblem&, const Kernels&) { return Kernel::kReduce; }

void run(const ReduceProblem& p, const Kernels& kernels, const Pool& pool) {
  if (p.size == 0) {
    std::fill_n(static_cast<float*>(p.results[0]), p.result_size, 0.f);
    return;
  }
  count_launch(Kernel::kReduce);
  Reducer(p, kernels).run(pool);
}

}  // namespace jax_fp8::cpu
