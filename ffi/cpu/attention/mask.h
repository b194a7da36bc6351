// Runs attention's score program, and finds which keys it hides without reading them.
//
// A score's ceiling is what the program would make of kLargestScore. A key is hidden from a row if
// that is at most kHiddenScore, whether a `where`, a penalty or a bias brought it there.
#pragma once

#include "attention_problem.h"
#include "cpu/runtime/gather.h"
#include "cpu/runtime/scratch.h"

namespace jax_fp8::cpu {

// Keys that go through the softmax at once. Packed, they and their values stay in L2.
inline constexpr int64_t kBlockKeys = 256;

class AttentionMask {
 public:
  AttentionMask(const AttentionProblem& problem, const Kernels& kernels, Arena& arena);

  // Later rows count from the first of these.
  void start_tile(int64_t head, Range rows);

  // The part of a block that some row of the strip sees, from a multiple of kPadding into it.
  // Raises each softmax[row].hidden to the ceilings of the keys that are hidden from that row.
  Range look(Range strip, Range block, RunningSoftmax* softmax);
  // The same, with no key hidden.
  Range look_at_all(Range strip, Range block);

  // Whether every key of the block scores this in the row, whatever the key is.
  bool scores_only(float score, int64_t row, Range block);

  // Whether apply() has anything to do in the last block that was looked at.
  bool changes_scores() const {
    return !(conditions_hold_ && only_masks_) && !(hides_ && masks_hide_);
  }

  // These two are about a row of the last strip that was looked at, and the keys that it sees.
  void apply(int64_t row, Range keys, float* scores);
  // Null if none of the keys is hidden.
  const float* ceilings(int64_t row, Range keys) const;

 private:
  struct Bounds {
    int64_t low, high;
  };
  struct Interval {
    float floor, ceiling;
  };
  // A mask operand's bounds in the row and block that were last scanned.
  struct Scanned {
    const void* first = nullptr;
    int64_t count = 0;
    Bounds bounds = {};
  };

  const void* side_row(const MappedArray& side, int64_t number, int64_t row) const;
  Bounds bounds_of_mask(int64_t mask, Range strip);
  Interval bound_scores(Range strip);
  void evaluate_conditions(int64_t row);
  float* value(int64_t number) const { return values_ + number * kBlockKeys; }

  const AttentionProblem& p_;
  const Kernels& kernels_;
  const int64_t sides_;
  const bool only_masks_;
  // Whether each score either stays as it is or is hidden, which its ceiling then says.
  const bool masks_hide_;
  float *const bias_, *const ceilings_, *const values_;

  std::vector<int64_t> offsets_;  // [row][side], with the masks before the biases.
  std::vector<int64_t> twins_;    // For each row, the first of the run of rows with its offsets.
  Scanned scanned_[kMaxScoreSides];

  Range strip_ = {}, block_ = {};
  bool conditions_hold_ = true, hides_ = false;
  int64_t evaluated_row_ = -1;
};

}  // namespace jax_fp8::cpu
