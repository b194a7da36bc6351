#include "cpu/runtime/gather.h"

#include <algorithm>

namespace jax_fp8::cpu {

void gather(const Kernels& kernels, DType dtype, const void* data, const IndexMap& map, Range range,
            float* out) {
  if (map.is_constant()) return void(std::fill_n(out, range.count, read_element(data, dtype, 0)));
  if (map.is_linear()) {
    const int64_t stride = map.axes()[0].stride;
    data = advance(data, dtype, range.start * stride);
    if (stride == 1)
      return kernels.widen({dtype, data, 1, range.count, 0}, {out, 0, kernels.group});
    return with_float_or<DType::kE8M0, DType::kBool>(dtype, [&]<DType kType>() {
      for (int64_t i = 0; i < range.count; ++i) out[i] = read_element(data, kType, i * stride);
    });
  }
  const int64_t run = map.run();
  for (int64_t i = 0; i < range.count;) {
    const int64_t count = std::min(run - (range.start + i) % run, range.count - i);
    std::fill_n(out + i, count, read_element(data, dtype, map.offset(range.start + i)));
    i += count;
  }
}

void gather(const Kernels& kernels, DType dtype, const void* data, const IndexMap& row_map,
            Range rows, const IndexMap& col_map, Range cols, float* out, int64_t stride) {
  if (col_map.is_linear() && col_map.offset(1) == 1) {
    // All rows at once if they lie evenly, or else each run of rows that is the same.
    const bool even = row_map.is_linear();
    const int64_t run = row_map.run();
    for (int64_t i = 0; i < rows.count;) {
      const int64_t row = rows.start + i;
      const int64_t count = even ? rows.count : std::min(run - row % run, rows.count - i);
      kernels.widen({dtype, advance(data, dtype, row_map.offset(row) + cols.start), count,
                     cols.count, even ? row_map.offset(1) : 0},
                    {out + i * stride, stride, kernels.group});
      i += count;
    }
    return;
  }
  for (int64_t i = 0; i < rows.count; ++i) {
    const void* row = advance(data, dtype, row_map.offset(rows.start + i));
    gather(kernels, dtype, row, col_map, cols, out + i * stride);
  }
}

}  // namespace jax_fp8::cpu
