// Interprets a program on a few rows at a time, which stay in cache from its first step to its
// last.
#include <algorithm>

#include "cpu/runtime/gather.h"
#include "cpu/runtime/scratch.h"
#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

// Elements that each step handles at once, unless one row is longer.
constexpr int64_t kBlock = 1024;
// Elements of a task, which is worth a thread.
constexpr int64_t kTask = 16 << 10;

class RowRunner {
 public:
  RowRunner(const RowsProblem& p, const Kernels& kernels, int64_t block_rows, Arena& arena)
      : p_(p), kernels_(kernels), block_rows_(block_rows) {
    for (size_t i = 0; i < p.widths.size(); ++i) {
      values_[i] = arena.take(round_up(block_rows * stride(i), kPadding));
    }
    widest_ = round_up(std::ranges::max(p.widths), kPadding);
    ones_ = arena.take(widest_);
    for (float*& each : spread_) each = arena.take(block_rows * widest_);
  }

  // Loads what is the same in every row.
  void start() {
    std::fill_n(ones_, widest_, 1.f);
    for (size_t i = 0; i < p_.program.constants.size(); ++i) {
      std::fill_n(values_[p_.program.first_constant() + i], kPadding, p_.program.constants[i]);
    }
    load_operands({0, block_rows_}, true);
  }

  void run(Range rows) {
    rows_ = rows.count;
    load_operands(rows, false);
    for (size_t i = 0; i < p_.steps.size(); ++i) run_step(i);
    const int value = p_.program.results[0].value;
    const int64_t width = p_.widths[value];
    // Rows with no padding between them go at once.
    const int64_t together = width == stride(value) ? rows_ : 1;
    for (int64_t i = 0; i < rows_; i += together) {
      kernels_.narrow(row(value, i), together * width, p_.result_dtype,
                      advance(p_.result, p_.result_dtype, (rows.start + i) * width));
    }
  }

 private:
  // A value with one number a row has them side by side.
  int64_t stride(int value) const {
    return p_.widths[value] == 1 ? 1 : round_up(p_.widths[value], kPadding);
  }
  float* row(int value, int64_t i) const { return values_[value] + i * stride(value); }

  void load_operands(Range rows, bool constant) const {
    for (int value = 1; value <= p_.program.sides; ++value) {
      const MappedArray& x = p_.operands[value - 1];
      if (x.rows.is_constant() != constant) continue;
      if (p_.widths[value] == 1) {
        gather(kernels_, x.dtype, x.data, x.rows, rows, values_[value]);
      } else {
        gather(kernels_, x.dtype, x.data, x.rows, rows, x.cols, {0, p_.widths[value]},
               values_[value], stride(value));
      }
    }
  }

  void run_step(int number) const {
    const auto& [op, in] = p_.program.steps[number];
    const auto [kind, start] = p_.steps[number];
    const int out = p_.program.first_step() + number;
    if (kind == RowOp::kElementwise) return apply(op, in, out);
    const int64_t first = p_.widths[in[0]], width = p_.widths[out];
    for (int64_t i = 0; i < rows_; ++i) {
      if (kind == RowOp::kSum) {
        *row(out, i) = kernels_.sum(row(in[0], i), first);
      } else if (kind == RowOp::kSlice) {
        std::copy_n(row(in[0], i) + start, width, row(out, i));
      } else {
        std::copy_n(row(in[1], i), width - first, std::copy_n(row(in[0], i), first, row(out, i)));
      }
    }
  }

  void apply(Op op, const uint8_t (&in)[3], int out) const {
    const int64_t length = stride(out);
    const float* inputs[3];
    for (int i = 0; i < 3; ++i) {
      // An unused input is value 0.
      inputs[i] = in[i] == 0 ? inputs[0] : values_[in[i]];
      if (in[i] == 0 || stride(in[i]) == length) continue;
      kernels_.scale_sums(
          {{DType::kF32, ones_, rows_, length, 0}, inputs[i], nullptr, spread_[i], length});
      inputs[i] = spread_[i];
    }
    kernels_.apply(op, inputs[0], inputs[1], inputs[2], rows_ * length, values_[out]);
  }

  const RowsProblem& p_;
  const Kernels& kernels_;
  const int64_t block_rows_;
  int64_t widest_, rows_ = 0;
  float *values_[kMaxValues], *ones_, *spread_[3];
};

}  // namespace

Kernel choose_kernel(const RowsProblem&, const Kernels&) { return Kernel::kRows; }

void run(const RowsProblem& p, const Kernels& kernels, const Pool& pool) {
  if (p.rows == 0) return;
  count_launch(Kernel::kRows);
  const int64_t widest = round_up(std::ranges::max(p.widths), kPadding);
  const int64_t block_rows = std::clamp<int64_t>(kBlock / widest, 1, p.rows);
  const int64_t task_rows = round_up(ceil_div(kTask, widest), block_rows);
  const int64_t tasks = ceil_div(p.rows, task_rows);
  run_tasks(pool, tasks, tasks, [&](TaskQueue& queue) {
    RowRunner runner =
        lay_out_scratch([&](Arena& arena) { return RowRunner(p, kernels, block_rows, arena); });
    runner.start();
    while (const auto task = queue.take()) {
      const Range rows = piece({0, p.rows}, task_rows, *task);
      for (int64_t i = 0; i * block_rows < rows.count; ++i) runner.run(piece(rows, block_rows, i));
    }
  });
}

}  // namespace jax_fp8::cpu
