#include "write_problem.h"

#include <algorithm>
#include <utility>

namespace jax_fp8 {

WriteProblem describe_write(const Call& call) {
  call.check_envelope({"axes"});
  require(call.operands.size() == 3, "expected 3 operands, not ", call.operands.size());
  require(call.results.size() == 1, "expected 1 result, not ", call.results.size());
  const Buffer &array = call.operands[0], &update = call.operands[1], &starts = call.operands[2];
  const Buffer& result = call.results[0];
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

}  // namespace jax_fp8
