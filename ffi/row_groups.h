// Consecutive groups of a matrix's rows, such as each expert's tokens, and scales that keep to
// them.
#pragma once

#include <algorithm>

#include "scale_blocks.h"

namespace jax_fp8 {

// Calls visit(group, first row, rows) for each group, and returns the first row past the last one.
template <typename Visit>
int64_t for_each_group(const int32_t* sizes, int64_t groups, int64_t rows, Visit&& visit) {
  int64_t row = 0;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t count = std::clamp<int64_t>(sizes[group], 0, rows - row);
    visit(group, row, count);
    row += count;
  }
  return row;
}

// Blocks of rows start afresh in each group. A group's first scales are in row
// `first row / block + group` of their array, which leaves room for its partial last block.
struct GroupScales {
  int64_t block = 0;    // 0 if a block is a whole group.
  int64_t columns = 0;  // Of the scale.

  int64_t offset(int64_t group, int64_t first_row) const {
    return ((block ? first_row / block : 0) + group) * columns;
  }
};

// The number of groups.
int64_t check_group_sizes(const Buffer& sizes);

// check_scale, for a matrix whose rows are in groups.
BlockSizes check_group_scale(std::string_view name, const Buffer& scale, Ints matrix,
                             std::optional<Ints> block, int64_t groups, GroupScales& layout);

}  // namespace jax_fp8
