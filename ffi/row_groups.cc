#include "row_groups.h"

namespace jax_fp8 {

int64_t check_group_sizes(const Buffer& sizes) {
  require(sizes.dtype == DType::kS32 && sizes.rank() == 1,
          "group_sizes must be a vector of int32, not ", name_of(sizes.dtype), " of shape ",
          List{sizes.dims});
  return sizes.dims[0];
}

BlockSizes check_group_scale(std::string_view name, const Buffer& scale, Ints matrix,
                             std::optional<Ints> block, int64_t groups, GroupScales& layout) {
  require(block && block->size() == 2 && (*block)[0] >= 0 && scale.rank() == 2, name,
          " of rows in groups must be a matrix, with a block of two sizes");
  layout = {(*block)[0], scale.dims[1]};
  const int64_t rows = (layout.block ? matrix[0] / layout.block : 0) + groups;
  require(scale.dims[0] == rows, name, " has ", scale.dims[0], " rows, but ", matrix[0],
          " rows in ", groups, " groups and in blocks of ", List{*block}, " need ", rows);
  const int64_t ungrouped[] = {layout.block ? ceil_div(matrix[0], layout.block) : 1, scale.dims[1]};
  return check_scale(name, {scale.dtype, scale.data, ungrouped}, matrix, block);
}

}  // namespace jax_fp8
