// Reduces windows of an array into partial results, choosing the loop that suits their shape.
#pragma once

#include "cpu/kernels.h"
#include "cpu/runtime/scratch.h"
#include "reduce_problem.h"

namespace jax_fp8::cpu {

// `op` is not kMinMax. kAbsMax also takes f32.
Fold fold_for(Reduction op, DType dtype);

class WindowFolder {
 public:
  // Partials that fit in L1: the most runs of a window, and the most columns unless it is one row
  // of long runs.
  static constexpr int64_t kBytes = 16 << 10;

  WindowFolder(const Kernels& kernels, const Fold& fold, DType dtype, Arena& arena);

  DType partial_dtype() const { return partial_dtype_; }
  int64_t capacity() const { return kBytes / size_of(partial_dtype_); }

  void clear(int64_t count);
  // Folds the window's rows, and each `run` of its columns, into the partials.
  void add(const Window& window, int64_t run);
  // Folds in partials that were saved from another folder.
  void add_partials(const Window& partials);
  const void* partials() const { return partials_; }
  void write_results(int64_t count, void* out) const;

 private:
  void add_narrow_rows(const Window& window);
  Window columns_of(const Window& window);

  const Kernels& kernels_;
  const Fold fold_, refold_;
  const DType partial_dtype_;
  float *const partials_, *const columns_, *const spare_;
};

}  // namespace jax_fp8::cpu
