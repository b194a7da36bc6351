#include "cpu/attention/mask.h"

#include <cstring>
#include <utility>

namespace jax_fp8::cpu {
namespace {

// Far past any score whose softmax means something: here f32 counts in eights.
constexpr float kLargestScore = 0x1p26f;

bool is_masking(const ScoreStep& step) {
  return step.op == ScoreOp::kWhere || step.op == ScoreOp::kPenalty;
}

bool hides_when_false(const ScoreStep& step) {
  const float kept = step.op == ScoreOp::kPenalty ? kLargestScore : 0;
  return is_masking(step) && kept + step.constant <= kHiddenScore;
}

template <typename T>
std::pair<T, T> extremes(const T* values, int64_t count) {
  T low = values[0], high = values[0];
  for (int64_t i = 0; i < count; ++i) {
    low = std::min(low, values[i]);
    high = std::max(high, values[i]);
  }
  return {low, high};
}

}  // namespace

AttentionMask::AttentionMask(const AttentionProblem& problem, const Kernels& kernels, Arena& arena)
    : p_(problem),
      kernels_(kernels),
      sides_(p_.masks.size() + p_.biases.size()),
      only_masks_(std::ranges::all_of(p_.program.steps, is_masking)),
      masks_hide_(std::ranges::all_of(p_.program.steps, hides_when_false)),
      bias_(arena.take(kBlockKeys)),
      ceilings_(arena.take(kMaxStripRows * kBlockKeys)),
      values_(arena.take((p_.masks.size() + p_.program.conditions.size()) * kBlockKeys)) {}

void AttentionMask::start_tile(int64_t head, Range rows) {
  offsets_.clear();
  twins_.clear();
  for (int64_t i = 0; i < rows.count; ++i) {
    for (const auto* sides : {&p_.masks, &p_.biases}) {
      for (const MappedArray& side : *sides)
        offsets_.push_back(side.batch.offset(head) + side.rows.offset(rows.start + i));
    }
    const auto own = offsets_.end() - sides_;
    twins_.push_back(i > 0 && std::equal(own - sides_, own, own) ? twins_.back() : i);
  }
}

const void* AttentionMask::side_row(const MappedArray& side, int64_t number, int64_t row) const {
  const int64_t col = side.cols.is_constant() ? 0 : block_.start;
  return advance(side.data, side.dtype, offsets_[row * sides_ + number] + col);
}

AttentionMask::Bounds AttentionMask::bounds_of_mask(int64_t number, Range strip) {
  const MappedArray& mask = p_.masks[number];
  const int64_t count = mask.cols.is_constant() ? 1 : block_.count;
  Scanned& scanned = scanned_[number];
  Bounds all{INT32_MAX, INT32_MIN};
  for (int64_t row = strip.start; row < strip.start + strip.count; ++row) {
    const void* first = side_row(mask, number, row);
    if (first != scanned.first || count != scanned.count) {
      if (mask.dtype == DType::kBool) {
        const auto [low, high] = extremes(static_cast<const uint8_t*>(first), count);
        scanned = {first, count, {low != 0, high != 0}};
      } else {
        const auto [low, high] = extremes(static_cast<const int32_t*>(first), count);
        scanned = {first, count, {low, high}};
      }
    }
    all = {std::min(all.low, scanned.bounds.low), std::max(all.high, scanned.bounds.high)};
  }
  return all;
}

// The least and the most that the strip can score in the block, by interval arithmetic. That
// settles all but the blocks that a mask's edge runs through. Sets conditions_hold_.
AttentionMask::Interval AttentionMask::bound_scores(Range strip) {
  Bounds values[kMaxScoreSides + kMaxConditionSteps];
  int64_t count = 0;
  for (; count < std::ssize(p_.masks); ++count) values[count] = bounds_of_mask(count, strip);
  for (const ConditionStep& step : p_.program.conditions) {
    const Bounds a = values[step.a], b = values[step.b];
    const bool same = a.low == b.high && a.high == b.low, apart = a.high < b.low || b.high < a.low;
    const Bounds result = [&]() -> Bounds {
      switch (step.op) {
        case ConditionOp::kAdd:
          return {a.low + b.low, a.high + b.high};
        case ConditionOp::kSub:
          return {a.low - b.high, a.high - b.low};
        case ConditionOp::kAbs:
          return {std::max({a.low, -a.high, int64_t{0}}), std::max(-a.low, a.high)};
        case ConditionOp::kLt:
          return {a.high < b.low, a.low < b.high};
        case ConditionOp::kLe:
          return {a.high <= b.low, a.low <= b.high};
        case ConditionOp::kEq:
          return {same, !apart};
        case ConditionOp::kNe:
          return {apart, !same};
        case ConditionOp::kAnd:
          return {a.low & b.low, a.high & b.high};
        case ConditionOp::kOr:
          return {a.low | b.low, a.high | b.high};
        default:
          return {!a.high, !a.low};
      }
    }();
    const bool may_wrap = result.low < INT32_MIN || result.high > INT32_MAX;
    values[count++] = may_wrap ? Bounds{INT32_MIN, INT32_MAX} : result;
  }

  conditions_hold_ = true;
  float floor = -kLargestScore, ceiling = kLargestScore;
  for (const ScoreStep& step : p_.program.steps) {
    const float c = step.constant;
    if (step.op == ScoreOp::kMul) {
      floor *= c, ceiling *= c;
    } else if (step.op == ScoreOp::kTanh) {
      floor = -1, ceiling = 1;
    } else if (step.op == ScoreOp::kMin) {
      floor = std::min(floor, c), ceiling = std::min(ceiling, c);
    } else if (step.op == ScoreOp::kMax) {
      floor = std::max(floor, c), ceiling = std::max(ceiling, c);
    } else if (step.op == ScoreOp::kRoundF16) {
      floor = -kInfinity;
      ceiling = ceiling <= kHiddenScore ? ceiling * (1 - 0x1p-11f) : kInfinity;
    } else if (step.op == ScoreOp::kAdd) {
      floor = -kInfinity, ceiling = kInfinity;
    } else if (const Bounds truth = values[step.input]; !truth.low) {
      conditions_hold_ = false;
      const auto if_false = [&](float x) { return step.op == ScoreOp::kWhere ? c : x + c; };
      floor = truth.high && if_false(floor) >= floor ? floor : if_false(floor);
      ceiling = truth.high && if_false(ceiling) <= ceiling ? ceiling : if_false(ceiling);
    }
  }
  return {floor, ceiling};
}

Range AttentionMask::look_at_all(Range strip, Range block) {
  strip_ = strip;
  block_ = block;
  conditions_hold_ = hides_ = false;
  evaluated_row_ = -1;
  return block;
}

Range AttentionMask::look(Range strip, Range block, RunningSoftmax* softmax) {
  look_at_all(strip, block);
  const int64_t end_row = strip.start + strip.count;
  if (const float ceiling = bound_scores(strip).ceiling; ceiling <= kHiddenScore) {
    for (int64_t row = strip.start; row < end_row; ++row)
      softmax[row].hidden = std::max(softmax[row].hidden, ceiling);
    return {block.start, 0};
  }
  if (conditions_hold_ && p_.biases.empty()) return block;

  hides_ = true;
  const int64_t padded = round_up(block.count, kPadding);
  int64_t first = padded, end = 0;
  Survey found{};
  for (int64_t row = strip.start; row < end_row; ++row) {
    if (row == strip.start || twins_[row] == row) {
      float* ceilings = ceilings_ + (row - strip.start) * kBlockKeys;
      std::fill_n(ceilings, padded, kLargestScore);
      apply(row, block, ceilings);
      std::fill(ceilings + block.count, ceilings + padded, -kInfinity);
      found = kernels_.attention.survey(ceilings, padded);
    }
    softmax[row].hidden = std::max(softmax[row].hidden, found.hidden);
    first = std::min(first, found.first);
    end = std::max(end, found.end);
  }
  return {block.start + first, std::max<int64_t>(std::min(end, block.count) - first, 0)};
}

bool AttentionMask::scores_only(float score, int64_t row, Range block) {
  look_at_all({row, 1}, block);
  const auto [floor, ceiling] = bound_scores({row, 1});
  if (floor == score && ceiling == score) return true;
  // No step reverses an order, so whatever lies between these two ends as they do.
  for (const float extreme : {-kLargestScore, kLargestScore}) {
    std::fill_n(ceilings_, round_up(block.count, kPadding), extreme);
    apply(row, block, ceilings_);
    if (std::count(ceilings_, ceilings_ + block.count, score) != block.count) return false;
  }
  return true;
}

const float* AttentionMask::ceilings(int64_t row, Range keys) const {
  if (!hides_) return nullptr;
  const int64_t stored = std::max<int64_t>(twins_[row] - strip_.start, 0);
  return ceilings_ + stored * kBlockKeys + (keys.start - block_.start);
}

// A truth is held as the float 0 or 1, and an integer as its bits.
void AttentionMask::evaluate_conditions(int64_t row) {
  if (std::exchange(evaluated_row_, twins_[row]) == twins_[row]) return;
  int64_t count = 0;
  for (const MappedArray& mask : p_.masks) {
    const void* first = side_row(mask, count, row);
    float* out = value(count++);
    if (mask.dtype == DType::kBool) {
      gather(kernels_, mask.dtype, first, mask.cols, {0, block_.count}, out);
    } else if (mask.cols.is_constant()) {
      std::fill_n(reinterpret_cast<int32_t*>(out), block_.count,
                  *static_cast<const int32_t*>(first));
    } else {
      std::memcpy(out, first, block_.count * sizeof(int32_t));
    }
  }
  for (const ConditionStep& step : p_.program.conditions) {
    kernels_.attention.apply_condition(step.op, value(step.a), value(step.b), block_.count,
                                       value(count++));
  }
}

void AttentionMask::apply(int64_t row, Range keys, float* scores) {
  const Range part{keys.start - block_.start, keys.count};
  for (const ScoreStep& step : p_.program.steps) {
    const float* input = nullptr;
    if (step.op == ScoreOp::kAdd) {
      const MappedArray& bias = p_.biases[step.input];
      const void* first = side_row(bias, p_.masks.size() + step.input, row);
      gather(kernels_, bias.dtype, first, bias.cols, part, bias_);
      input = bias_;
    } else if (is_masking(step)) {
      if (conditions_hold_) continue;
      evaluate_conditions(row);
      input = value(step.input) + part.start;
    }
    kernels_.attention.apply_score_step(step.op, step.constant, input, keys.count, scores);
  }
}

}  // namespace jax_fp8::cpu
