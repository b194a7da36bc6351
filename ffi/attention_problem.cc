#include "attention_problem.h"

#include <algorithm>
#include <utility>

#include "scale_blocks.h"

namespace jax_fp8 {
namespace {

// The names that belong to the keys or the values, in operands and attributes.
struct VectorNames {
  std::string_view data, scale, index, pages, axes, block, stray;
};
constexpr VectorNames kKey{"key",      "key_scale", "key_index", "key_pages",
                           "key_axes", "key_block", "key_stray"};
constexpr VectorNames kValue{"value",      "value_scale", "value_index", "value_pages",
                             "value_axes", "value_block", "value_stray"};

Stray read_stray(const Call& call, std::string_view name) {
  const std::string_view text = call.text(name).value_or("clamp");
  require(text == "clamp" || text == "zeros" || text == "nan", name,
          " must be clamp, zeros or nan, not '", text, "'");
  return text == "clamp" ? Stray::kClamp : text == "zeros" ? Stray::kZeros : Stray::kNaN;
}

// The keys or the values as the caller described them. Its methods take logical axes: the query's
// outer ones, the position, and the depth. A pool's pages come before those.
class Input {
 public:
  static constexpr int kPool = -1;

  Input(const Call& call, const Roles& roles, const VectorNames& names, int rank)
      : names_(names),
        scale_(roles.optional(names.scale)),
        table_(roles.optional(names.pages)),
        data_(roles.required(names.data)),
        stray_(read_stray(call, names.stray)),
        position_(rank - 2) {
    require(is_float(data_.dtype), names.data, " must be FP8, bf16, f16 or f32, not ",
            name_of(data_.dtype));
    stack_ = take_stack(data_, names.data, roles.optional(names.index), names.index);
    read_order(call.integers(names.axes), rank + (table_ != nullptr));
    const auto block = call.integers(names.block);
    require(scale_ || !block, names.block, " is given without ", names.scale);
    if (scale_) block_ = check_scale(names.scale, *scale_, data_.dims, block);
    require(table_ || !call.text(names.stray), names.stray, " is given without ", names.pages);
  }

  int64_t size(int axis) const { return stored(axis) < 0 ? 1 : data_.dims[stored(axis)]; }
  int64_t length() const { return size(position_) * (table_ ? table_->dims.back() : 1); }
  bool varies_along(int axis) const {
    return size(axis) != 1 || (table_ && table_->dims[axis] != 1);
  }

  void check_outer(Ints outer) const {
    for (size_t axis = 0; axis < outer.size(); ++axis) {
      require(size(axis) == 1 || size(axis) == outer[axis], "axis ", stored(axis), " of ",
              names_.data, " has size ", size(axis), ", where the query has ", outer[axis]);
    }
    if (table_) check_table(outer);
  }

  Vectors describe(Ints outer, std::span<const int> head_axes) const {
    const int position = outer.size(), depth = position + 1;
    Vectors v{data_.dtype, data_.data, {}, size(depth), true, stride(position), {}, stack_};
    require(v.depth > 0, "the vectors of ", names_.data, " are empty");
    if (data_.size() > 0 && stride(depth) > 1) {
      require(stride(position) <= 1, "the innermost axis of ", names_.data,
              " must be its positions or its depth");
      v.along_depth = false;
      v.stride = stride(depth);
    }
    for (int axis : head_axes) v.heads.append(outer[axis], 1, stride(axis));
    v.pages = describe_pages(outer, head_axes);
    if (!scale_) return v;
    v.scale = {scale_->dtype, scale_->data, {}, {}, {}};
    for (int axis : head_axes) map_scale(v.scale.batch, outer[axis], axis);
    map_scale(v.scale.rows, size(position), position);
    map_scale(v.scale.cols, size(depth), depth);
    return v;
  }

 private:
  int stored(int axis) const { return stored_[axis + (table_ != nullptr)]; }

  void check_table(Ints outer) const {
    require(table_->dtype == DType::kS32, names_.pages, " must be int32, not ",
            name_of(table_->dtype));
    require(table_->rank() == std::ssize(outer) + 1, names_.pages, " of shape ", List{table_->dims},
            " must have as many axes as the query");
    std::vector<int64_t> shape(outer.begin(), outer.end());
    shape.push_back(table_->dims.back());
    check_blocks(names_.pages, *table_, shape, std::nullopt);
    require(size(kPool) > 0, "the pool of ", names_.data, " has no page");
    require(shape.back() <= INT32_MAX / std::max<int64_t>(size(position_), 1), names_.pages,
            " names more than ", INT32_MAX, " positions");
  }

  Pages describe_pages(Ints outer, std::span<const int> head_axes) const {
    Pages pages;
    pages.positions = size(position_);
    if (!table_) return pages;
    pages.table = {table_->dtype, table_->data, {}, {}, {}};
    for (int axis : head_axes)
      pages.table.batch.append(outer[axis], 1, table_->dims[axis] == 1 ? 0 : table_->stride(axis));
    pages.count = size(kPool);
    pages.stride = stride(kPool);
    pages.stray = stray_;
    if (scale_) map_scale(pages.scales, pages.count, kPool);
    return pages;
  }

  void read_order(std::optional<Ints> axes, int rank) {
    if (!axes) {
      require(data_.rank() == rank, names_.data, " of shape ", List{data_.dims}, " must have ",
              table_ ? "two axes" : "one axis", " more than the query");
      return std::iota(stored_, stored_ + rank, 0);
    }
    require(std::ssize(*axes) == data_.rank(), names_.axes, " ", List{*axes},
            " needs one entry for each axis of shape ", List{data_.dims});
    std::fill_n(stored_, rank, -1);
    for (int i = 0; i < data_.rank(); ++i) {
      const int64_t axis = (*axes)[i];
      require(axis >= 0 && axis < rank, "axis ", axis, " in ", names_.axes, " is out of range");
      require(std::exchange(stored_[axis], i) < 0, "axis ", axis, " is named twice in ",
              names_.axes);
    }
  }

  int64_t stride(int axis) const { return size(axis) == 1 ? 0 : data_.stride(stored(axis)); }

  void map_scale(IndexMap& map, int64_t count, int axis) const {
    if (size(axis) == 1) return map.append(count, 1, 0);
    map.append(count, block_[stored(axis)], scale_->stride(stored(axis)));
  }

  const VectorNames& names_;
  const Buffer *scale_, *table_;
  Buffer data_;  // Without the stack's axis.
  const Stray stray_;
  const int position_;
  Stack stack_;
  int stored_[kMaxRank + 2];  // Negative for an axis that is left out.
  BlockSizes block_ = {};
};

// The query's outer axes, as those along which keys or values vary and those that share them.
struct Split {
  Ints outer;
  std::vector<int> heads = {}, rows = {};

  // For an array that has the outer axes first, each whole or of size 1.
  MappedArray map(const Buffer& buffer) const {
    MappedArray array{buffer.dtype, buffer.data, {}, {}, {}};
    const auto append = [&](IndexMap& map, int axis) {
      map.append(outer[axis], 1, buffer.dims[axis] == 1 ? 0 : buffer.stride(axis));
    };
    for (int axis : heads) append(array.batch, axis);
    for (int axis : rows) append(array.rows, axis);
    if (buffer.rank() > std::ssize(outer)) array.cols.append(buffer.dims.back(), 1, 1);
    return array;
  }
};

Split split_axes(Ints outer, const Input& key, const Input& value,
                 std::span<const Buffer* const> sides) {
  Split split{outer};
  std::vector<int> alike;
  for (int axis = 0; axis < std::ssize(outer); ++axis) {
    const auto varies = [&](const Buffer* side) { return side->dims[axis] != 1; };
    if (key.varies_along(axis) || value.varies_along(axis)) {
      split.heads.push_back(axis);
    } else {
      (std::ranges::any_of(sides, varies) ? split.rows : alike).push_back(axis);
    }
  }
  // Rows that see the same keys go side by side, as the heads of a group at one position do.
  split.rows.insert(split.rows.end(), alike.begin(), alike.end());
  return split;
}

void check_result(const Buffer& result, std::string_view name, Ints expected) {
  require(std::ranges::equal(result.dims, expected), name, " must have shape ", List{expected},
          ", not ", List{result.dims});
}

}  // namespace

AttentionProblem describe_attention(const Call& call) {
  call.check_envelope({"operands", kKey.axes, kKey.block, kKey.stray, kValue.axes, kValue.block,
                       kValue.stray, "conditions", "scores", "constants", "bf16_weights"});
  const Roles roles(call, "query key value",
                    {"query", kKey.data, kKey.scale, kKey.index, kKey.pages, kValue.data,
                     kValue.scale, kValue.index, kValue.pages, "bias", "mask"});
  const Buffer& query = roles.required("query");
  require(is_wide(query.dtype), "query must be bf16, f16 or f32, not ", name_of(query.dtype));
  require(query.rank() > 0, "query must have an axis for its depth");
  const int rank = query.rank();
  const Ints outer = query.dims.first(rank - 1);
  const Input key(call, roles, kKey, rank + 1), value(call, roles, kValue, rank + 1);
  key.check_outer(outer);
  value.check_outer(outer);
  require(key.size(rank) == query.dims.back(), "the depth is ", query.dims.back(), " in query and ",
          key.size(rank), " in key");
  require(key.length() == value.length(), "key has ", key.length(), " positions and value has ",
          value.length());

  AttentionProblem p;
  p.length = key.length();
  p.bf16_weights = call.integer("bf16_weights").value_or(0) != 0;
  std::vector<int64_t> shape(query.dims.begin(), query.dims.end());
  shape.back() = p.length;
  const std::vector<const Buffer*> biases = roles.all("bias"), masks = roles.all("mask");
  require(std::max(biases.size(), masks.size()) <= kMaxScoreSides, "there are more than ",
          kMaxScoreSides, " biases or masks");
  std::vector<DType> mask_types;
  for (const Buffer* bias : biases) {
    require(is_wide(bias->dtype), "a bias must be bf16, f16 or f32, not ", name_of(bias->dtype));
    check_blocks("a bias", *bias, shape, std::nullopt);
  }
  for (const Buffer* mask : masks) {
    require(mask->dtype == DType::kBool || mask->dtype == DType::kS32,
            "a mask must be bool or int32, not ", name_of(mask->dtype));
    check_blocks("a mask", *mask, shape, std::nullopt);
    mask_types.push_back(mask->dtype);
  }
  p.program = read_score_program(call, mask_types, biases.size());

  require(call.results.size() == 1 || call.results.size() == 2, "expected 1 or 2 results, not ",
          call.results.size());
  const Buffer& result = call.results[0];
  require(is_wide(result.dtype), "the result must be bf16, f16 or f32, not ",
          name_of(result.dtype));
  shape.back() = value.size(rank);
  check_result(result, "the result", shape);

  const Split split = split_axes(outer, key, value, masks.empty() ? biases : masks);
  for (int axis : split.heads) p.heads *= outer[axis];
  for (int axis : split.rows) p.rows *= outer[axis];
  p.key = key.describe(outer, split.heads);
  p.value = value.describe(outer, split.heads);
  p.query = split.map(query);
  p.result = split.map(result);
  for (const Buffer* bias : biases) p.biases.push_back(split.map(*bias));
  for (const Buffer* mask : masks) p.masks.push_back(split.map(*mask));
  if (call.results.size() == 2) {
    const Buffer& logsumexp = call.results[1];
    require(logsumexp.dtype == DType::kF32, "the logsumexp must be f32, not ",
            name_of(logsumexp.dtype));
    check_result(logsumexp, "the logsumexp", outer);
    p.logsumexp = split.map(logsumexp);
  }
  return p;
}

}  // namespace jax_fp8
