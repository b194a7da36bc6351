// Reads part of a scale or a side operand as f32, through its index maps.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "index_map.h"

namespace jax_fp8::cpu {

struct Range {
  int64_t start, count;
};

// Piece number `index` of `whole`, cut into pieces of `size`. Past the end its count is not
// positive.
constexpr Range piece(Range whole, int64_t size, int64_t index) {
  return {whole.start + index * size, std::min(size, whole.count - index * size)};
}

// out[i] = data[map.offset(range.start + i)]. `out` needs room for whole groups.
void gather(const Kernels& kernels, DType dtype, const void* data, const IndexMap& map, Range range,
            float* out);

// The same over rows and columns, with the rows of `out` `stride` apart.
void gather(const Kernels& kernels, DType dtype, const void* data, const IndexMap& row_map,
            Range rows, const IndexMap& col_map, Range cols, float* out, int64_t stride);

}  // namespace jax_fp8::cpu
