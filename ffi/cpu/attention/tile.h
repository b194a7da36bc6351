// Attention for a tile of one head's rows: block after block of keys goes from scores through a
// running softmax to the rows' totals, so no score matrix is ever in memory.
#pragma once

#include "cpu/attention/vectors.h"

namespace jax_fp8::cpu {

class AttentionTile {
 public:
  AttentionTile(const AttentionProblem& problem, const Kernels& kernels, Multiplier multiplier,
                int64_t max_rows, Arena& arena);

  void start(int64_t head, Range rows);
  // From the first key that some row sees to the last. It reads no key.
  Range visible_keys();
  // The most that a hidden key might score, in any row.
  float hidden() const;
  void note_hidden(float ceiling);

  void attend(Range keys);

  // Threads that share a head's keys each save their part, and one merges them in order.
  static int64_t saved_floats(const AttentionProblem& problem);
  void save(float* part) const;
  void merge(const float* part);

  // Writes the results.
  void finish();

 private:
  void clear();
  void load_queries();
  // `look` takes a strip and a block, and gives the keys to attend to.
  template <typename Look>
  void walk(Range keys, Look look);
  void attend_strip(Range strip, Range keys);
  // Writes those that weigh every key alike, and returns the others.
  std::vector<int64_t> write_means(const std::vector<int64_t>& rows);
  void write_row(int64_t row);
  float* totals(int64_t row) const { return totals_ + row * value_stride_; }

  const AttentionProblem& p_;
  const Kernels& kernels_;
  const int64_t strip_rows_, query_stride_, value_stride_;
  // The program's leading factor goes into the queries, unless those must stay bf16.
  const float query_factor_, key_factor_;
  float *const queries_, *const totals_, *const scores_, *const mixed_;
  AttentionMask mask_;
  VectorProduct keys_, values_;

  int64_t head_ = 0;
  Range rows_ = {};
  std::vector<RunningSoftmax> softmax_;
};

}  // namespace jax_fp8::cpu
