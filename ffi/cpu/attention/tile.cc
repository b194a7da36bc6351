#include "cpu/attention/tile.h"

#include <cmath>
#include <cstring>
#include <iterator>

namespace jax_fp8::cpu {
namespace {

// A score this far under the greatest has a weight of exactly zero in f32.
constexpr float kNegligible = 104;
// The start of a saved row holds its RunningSoftmax.
constexpr int64_t kSavedHeader = 16;

// Whether the hidden keys might have had any weight, as they do when a row sees no key at all.
bool needs_hidden_keys(const RunningSoftmax& softmax) {
  return softmax.hidden > -kInfinity && softmax.max - softmax.hidden < kNegligible;
}

}  // namespace

AttentionTile::AttentionTile(const AttentionProblem& p, const Kernels& kernels,
                             Multiplier multiplier, int64_t max_rows, Arena& arena)
    : p_(p),
      kernels_(kernels),
      strip_rows_(multiplier == Multiplier::kStream ? kMaxStripRows
                                                    : tile_kernel(multiplier, kernels).rows),
      query_stride_(padded_stride(p.key.depth)),
      value_stride_(padded_stride(p.value.depth)),
      query_factor_(multiplier == Multiplier::kBf16 ? 1 : p.program.scale),
      key_factor_(multiplier == Multiplier::kBf16 ? p.program.scale : 1),
      queries_(arena.take(max_rows * query_stride_)),
      totals_(arena.take(max_rows * value_stride_)),
      scores_(arena.take(kMaxStripRows * kStripStride)),
      mixed_(arena.take(kMaxStripRows * value_stride_)),
      mask_(p, kernels, arena),
      keys_(kernels, p.key, p.length, VectorProduct::Sums::kOverDepth, multiplier, arena),
      values_(kernels, p.value, p.length, VectorProduct::Sums::kOverPositions, multiplier, arena) {}

void AttentionTile::start(int64_t head, Range rows) {
  head_ = head;
  rows_ = rows;
  mask_.start_tile(head, rows);
  keys_.start_head(head);
  values_.start_head(head);
  clear();
}

void AttentionTile::clear() {
  softmax_.assign(rows_.count, {});
  std::fill_n(totals_, rows_.count * value_stride_, 0.f);
}

Range AttentionTile::visible_keys() {
  int64_t first = p_.length, end = 0;
  const auto sees = [&](int64_t block) {
    bool any = false;
    for (int64_t i = 0; i * strip_rows_ < rows_.count; ++i) {
      const Range seen = mask_.look(piece({0, rows_.count}, strip_rows_, i),
                                    piece({0, p_.length}, kBlockKeys, block), softmax_.data());
      if (seen.count == 0) continue;
      first = std::min(first, seen.start);
      end = std::max(end, seen.start + seen.count);
      any = true;
    }
    return any;
  };
  int64_t front = 0, back = ceil_div(p_.length, kBlockKeys) - 1;
  while (front <= back && !sees(front)) ++front;
  while (back > front && !sees(back)) --back;
  return {first, std::max<int64_t>(end - first, 0)};
}

float AttentionTile::hidden() const {
  return std::ranges::max(softmax_, {}, &RunningSoftmax::hidden).hidden;
}

void AttentionTile::note_hidden(float ceiling) {
  for (RunningSoftmax& each : softmax_) each.hidden = std::max(each.hidden, ceiling);
}

void AttentionTile::load_queries() {
  const MappedArray& query = p_.query;
  const int64_t depth = p_.key.depth, first = query.batch.offset(head_);
  for (int64_t i = 0; i < rows_.count; ++i) {
    const void* from = advance(query.data, query.dtype, first + query.rows.offset(rows_.start + i));
    float* row = queries_ + i * query_stride_;
    kernels_.widen({query.dtype, from, 1, depth, 0}, {row, 0, kernels_.group});
    if (query_factor_ == 1) continue;
    kernels_.attention.apply_score_step(ScoreOp::kMul, query_factor_, nullptr, depth, row);
  }
}

template <typename Look>
void AttentionTile::walk(Range keys, Look look) {
  load_queries();
  for (int64_t b = 0; b * kBlockKeys < keys.count; ++b) {
    const Range block = piece(keys, kBlockKeys, b);
    keys_.start_block(block);
    values_.start_block(block);
    for (int64_t i = 0; i * strip_rows_ < rows_.count; ++i) {
      const Range strip = piece({0, rows_.count}, strip_rows_, i), seen = look(strip, block);
      if (seen.count > 0) attend_strip(strip, seen);
    }
  }
}

void AttentionTile::attend(Range keys) {
  walk(keys, [&](Range strip, Range block) { return mask_.look(strip, block, softmax_.data()); });
}

void AttentionTile::attend_strip(Range strip, Range keys) {
  const AttentionKernels& kernels = kernels_.attention;
  const Rows scores{scores_, strip.count, kStripStride}, mixed{mixed_, strip.count, value_stride_};
  keys_.multiply({queries_ + strip.start * query_stride_, strip.count, query_stride_}, keys,
                 scores);

  const float* key_scales = keys_.scales(keys, key_factor_);
  const float* ceilings[kMaxStripRows];
  for (int64_t i = 0; i < strip.count; ++i) {
    ceilings[i] = mask_.ceilings(strip.start + i, keys);
    if (!mask_.changes_scores()) continue;
    float* own = scores_ + i * kStripStride;
    if (key_scales) kernels_.apply(Op::kMul, own, key_scales, key_scales, keys.count, own);
    mask_.apply(strip.start + i, keys, own);
  }
  float decays[kMaxStripRows];
  kernels.weigh({scores_, strip.count, keys.count, ceilings[0] ? ceilings : nullptr,
                 mask_.changes_scores() ? nullptr : key_scales, values_.scales(keys),
                 &softmax_[strip.start], decays});

  values_.multiply(scores, keys, mixed);
  for (int64_t i = 0; i < strip.count; ++i) {
    const int64_t row = strip.start + i;
    float* own = mixed_ + i * value_stride_;
    // A hidden value has a weight of zero, which is not enough if it is NaN or infinite.
    if (ceilings[i] && kernels_.absmax(own, p_.value.depth) >= bits_of(kInfinity))
      values_.mix_visible(scores_ + i * kStripStride, keys, ceilings[i], own);
    kernels.blend(totals(row), decays[i], own, 1, p_.value.depth);
  }
}

int64_t AttentionTile::saved_floats(const AttentionProblem& p) {
  return p.rows * (kSavedHeader + round_up(p.value.depth, kPadding));
}

void AttentionTile::save(float* part) const {
  for (int64_t row = 0; row < rows_.count; ++row, part += saved_floats(p_) / p_.rows) {
    std::memcpy(part, &softmax_[row], sizeof(RunningSoftmax));
    std::copy_n(totals(row), round_up(p_.value.depth, kPadding), part + kSavedHeader);
  }
}

void AttentionTile::merge(const float* part) {
  for (int64_t row = 0; row < rows_.count; ++row, part += saved_floats(p_) / p_.rows) {
    RunningSoftmax &own = softmax_[row], other;
    std::memcpy(static_cast<void*>(&other), part, sizeof other);
    const float top = std::max(own.max, other.max), shift = top == -kInfinity ? 0 : top;
    const float decay = std::exp(own.max - shift), weight = std::exp(other.max - shift);
    own = {top, own.sum * decay + other.sum * weight, std::max(own.hidden, other.hidden)};
    kernels_.attention.blend(totals(row), decay, part + kSavedHeader, weight, p_.value.depth);
  }
}

void AttentionTile::write_row(int64_t row) {
  const auto place = [&](const MappedArray& array) {
    const int64_t offset = array.batch.offset(head_) + array.rows.offset(rows_.start + row);
    return advance(array.data, array.dtype, offset);
  };
  const RunningSoftmax& softmax = softmax_[row];
  // A sum over no keys is zero. One over keys that all score minus infinity is NaN.
  const float factor = p_.length == 0 ? 0 : 1 / softmax.sum;
  kernels_.attention.apply_score_step(ScoreOp::kMul, factor, nullptr, p_.value.depth, totals(row));
  kernels_.narrow(totals(row), p_.value.depth, p_.result.dtype, place(p_.result));
  if (p_.logsumexp.present())
    *static_cast<float*>(place(p_.logsumexp)) = softmax.max + std::log(softmax.sum);
}

// A row of padding sees no key, and a finite fill makes its result the mean of the values. Such
// rows share one pass over those, and read no key.
std::vector<int64_t> AttentionTile::write_means(const std::vector<int64_t>& rows) {
  const int64_t blocks = ceil_div(p_.length, kBlockKeys), depth = p_.value.depth;
  std::vector<int64_t> even = rows, others;
  std::erase_if(even, [&](int64_t row) { return softmax_[row].max != -kInfinity; });
  for (int64_t b = 0; b < blocks && !even.empty(); ++b) {
    const Range block = piece({0, p_.length}, kBlockKeys, b);
    std::erase_if(
        even, [&](int64_t row) { return !mask_.scores_only(softmax_[row].hidden, row, block); });
  }
  std::ranges::set_difference(rows, even, std::back_inserter(others));
  if (even.empty()) return others;

  float* sum = totals(even[0]);
  std::fill_n(sum, value_stride_, 0.f);
  for (int64_t b = 0; b < blocks; ++b) {
    values_.start_block(piece({0, p_.length}, kBlockKeys, b));
    values_.add_up(scores_, mixed_);
    kernels_.attention.blend(sum, 1, mixed_, 1, depth);
  }
  for (size_t i = 1; i < even.size(); ++i) std::copy_n(sum, value_stride_, totals(even[i]));
  for (const int64_t row : even) {
    softmax_[row].max = softmax_[row].hidden;
    softmax_[row].sum = p_.length;
    write_row(row);
  }
  return others;
}

void AttentionTile::finish() {
  std::vector<int64_t> again;
  for (int64_t row = 0; row < rows_.count; ++row) {
    if (needs_hidden_keys(softmax_[row])) {
      again.push_back(row);
    } else {
      write_row(row);
    }
  }
  if (!again.empty()) again = write_means(again);
  if (again.empty()) return;
  clear();
  walk({0, p_.length}, [&](Range strip, Range block) {
    const auto next = std::ranges::lower_bound(again, strip.start);
    const bool is_needed = next != again.end() && *next < strip.start + strip.count;
    return is_needed ? mask_.look_at_all(strip, block) : Range{};
  });
  for (int64_t row : again) write_row(row);
}

}  // namespace jax_fp8::cpu
