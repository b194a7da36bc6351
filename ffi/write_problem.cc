#include "write_problem.h"

#include <algorithm>
#include <utility>

#include "scale_blocks.h"

namespace jax_fp8 {
namespace {

WriteProblem describe_copy(const Call& call, const Buffer& array, const Buffer& update,
                           const Buffer& result) {
  const Buffer& starts = call.operands[2];
  const int rank = array.rank();
  require(is_float(array.dtype), "the array must be FP8, bf16, f16 or f32, not ",
          name_of(array.dtype));
  require(update.dtype == array.dtype && result.dtype == array.dtype,
          "the update and the result must be ", name_of(array.dtype), ", as the array is");
  require(std::ranges::equal(result.dims, array.dims), "the result must have shape ",
          List{array.dims}, ", not ", List{result.dims});
  require(update.rank() == rank + 1, "the update of shape ", List{update.dims},
          " must have one axis more than the array");
  const auto axes = call.integers("axes");
  require(axes.has_value(), "attribute 'axes' is missing");
  require(starts.dtype == DType::kS32, "the starts must be int32, not ", name_of(starts.dtype));
  require(starts.rank() == rank + 2 && starts.dims[0] == update.dims[0] &&
              starts.dims.back() == std::ssize(*axes),
          "the starts of shape ", List{starts.dims}, " must have the update's first axis, then ",
          rank, " axes, and then one of size ", axes->size());

  WriteProblem p;
  p.dtype = array.dtype;
  p.array = array.data;
  p.update = update.data;
  p.result = result.data;
  p.size = array.size();
  p.starts = static_cast<const int32_t*>(starts.data);
  const Ints window = update.dims.subspan(1), varying = starts.dims.subspan(1);
  bool is_placed[kMaxRank] = {};
  for (int64_t axis : *axes) {
    require(axis >= 0 && axis < rank, "axis ", axis, " is out of range for shape ",
            List{array.dims});
    require(!std::exchange(is_placed[axis], true), "axis ", axis, " is named twice");
    p.placed.push_back({array.dims[axis] - window[axis], array.stride(axis)});
  }
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = array.dims[axis];
    require(is_placed[axis] ? window[axis] <= size : window[axis] == size, "windows of shape ",
            List{window}, " do not fit axis ", axis, " of shape ", List{array.dims});
    require(varying[axis] == 1 || (varying[axis] == size && !is_placed[axis]),
            "the starts of shape ", List{starts.dims}, " cannot vary along axis ", axis,
            " of shape ", List{array.dims});
  }

  p.windows = update.size() == 0 ? 0 : update.dims[0];
  p.window_from.append(update.dims[0], 1, update.stride(0));
  p.window_to.append(update.dims[0], 1, 0);
  // The innermost axes are one run, up to the first that a window does not fill.
  int outer = rank;
  for (bool is_whole = true; is_whole && outer > 0 && varying[outer - 1] == 1; --outer) {
    p.run *= window[outer - 1];
    is_whole = window[outer - 1] == array.dims[outer - 1];
  }
  for (int axis = 0; axis < outer; ++axis) {
    const bool varies = varying[axis] != 1;
    (varies ? p.windows : p.runs) *= window[axis];
    (varies ? p.window_from : p.run_from).append(window[axis], 1, update.stride(axis + 1));
    (varies ? p.window_to : p.run_to).append(window[axis], 1, array.stride(axis));
  }
  return p;
}

MappedArray map_offset(const Buffer& offset, Ints update) {
  require(offset.dtype == DType::kF32, "the offset must be f32, not ", name_of(offset.dtype));
  check_blocks("the offset", offset, update, std::nullopt);
  MappedArray array{offset.dtype, offset.data, {}, {}, {}};
  for (int axis = 0; axis < offset.rank(); ++axis) {
    IndexMap& map = axis + 1 < offset.rank() ? array.rows : array.cols;
    map.append(update[axis], 1, offset.dims[axis] == 1 ? 0 : offset.stride(axis));
  }
  return array;
}

WriteProblem describe_quantizing(const Call& call) {
  const Buffer &codes = call.operands[0], &update = call.operands[1], &scales = call.operands[3];
  const Buffer& new_codes = call.results[0];
  require(is_fp8(codes.dtype) && is_wide(update.dtype) && scales.dtype == DType::kF32,
          "a write that quantizes needs an FP8 array, a wide update and f32 scales");
  require(new_codes.dtype == codes.dtype && std::ranges::equal(new_codes.dims, codes.dims),
          "the first result must have the array's dtype, and shape ", List{codes.dims});
  const int64_t depth = codes.rank() > 0 ? codes.dims.back() : 0;
  require(depth > 0 && update.rank() > 0 && update.dims.back() == depth, "the update of shape ",
          List{update.dims}, " must have whole vectors of shape ", List{codes.dims});
  std::vector<int64_t> grid(codes.dims.begin(), codes.dims.end());
  std::vector<int64_t> update_grid(update.dims.begin(), update.dims.end());
  grid.back() = update_grid.back() = 1;
  require(std::ranges::equal(scales.dims, grid), "the scales must have shape ", List{grid},
          ", not ", List{scales.dims});
  WriteProblem p =
      describe_copy(call, scales, {DType::kF32, update.data, update_grid}, call.results[1]);
  p.vectors = {codes.dtype, update.dtype, codes.data, new_codes.data, depth, {}};
  if (call.operands.size() == 5) p.vectors->offset = map_offset(call.operands[4], update.dims);
  return p;
}

}  // namespace

WriteProblem describe_write(const Call& call) {
  call.check_envelope({"axes"});
  const size_t operands = call.operands.size(), results = operands == 3 ? 1 : 2;
  require(operands >= 3 && operands <= 5, "expected 3 operands, or 4 or 5 to quantize, not ",
          operands);
  require(call.results.size() == results, "expected ", results == 1 ? "1 result" : "2 results",
          ", not ", call.results.size());
  if (operands > 3) return describe_quantizing(call);
  return describe_copy(call, call.operands[0], call.operands[1], call.results[0]);
}

}  // namespace jax_fp8
