#include "quantize_problem.h"

#include <algorithm>

namespace jax_fp8 {
namespace {

void swap_last_two(BlockSizes& values, int rank) { std::swap(values[rank - 2], values[rank - 1]); }

bool read_flag(const Call& call, std::string_view name) {
  const int64_t value = call.integer(name).value_or(0);
  require(value == 0 || value == 1, "'", name, "' must be 0 or 1, not ", value);
  return value;
}

void read_blocks(std::optional<Ints> block, QuantizeProblem& p) {
  require(p.has_scale() || !block, "'block' is given without a scale");
  p.block.fill(1);
  if (!p.has_scale()) return;
  const bool quantizing = p.direction == Direction::kQuantize;
  const Ints dims = (quantizing ? p.output : p.input).dims;
  p.block = p.grouped ? check_group_scale("the scale", p.scale, dims, block,
                                          check_group_sizes(p.group_sizes), p.group_scales)
                      : check_scale("the scale", p.scale, dims, block);
  for (int axis = 0; axis < p.scale.rank(); ++axis) p.scale_stride[axis] = p.scale.stride(axis);
  if (quantizing && p.transposed) {
    swap_last_two(p.block, p.input.rank());
    swap_last_two(p.scale_stride, p.input.rank());
  }
}

// Checks a problem that has its buffers and its flags, and gives it a direction and blocks.
void complete(QuantizeProblem& p, bool scaled, std::optional<Ints> block) {
  require(!scaled || is_scale(p.scale.dtype), "the scale must be f32, bf16, f16 or e8m0, not ",
          name_of(p.scale.dtype));

  const bool quantizing = is_wide(p.input.dtype) && is_fp8(p.output.dtype);
  require(quantizing || (is_fp8(p.input.dtype) && is_wide(p.output.dtype)),
          "expected bf16, f16 or f32 on one side and FP8 on the other, not ",
          name_of(p.input.dtype), " and ", name_of(p.output.dtype));
  p.direction = quantizing ? Direction::kQuantize : Direction::kDequantize;
  require(!quantizing || scaled, "quantizing needs a scale, as a second operand or result");
  require(quantizing || !p.computes_scale, "dequantizing has one result");

  require(!p.clips || (quantizing && !p.computes_scale),
          "'clips' is for quantizing by a given scale");
  const int rank = p.input.rank();
  require(!p.transposed || rank >= 2, "'transposed' needs at least two axes");
  BlockSizes sizes{};
  std::ranges::copy(p.input.dims, sizes.begin());
  if (p.transposed) swap_last_two(sizes, rank);
  const Ints expected(sizes.data(), rank);
  require(std::ranges::equal(p.output.dims, expected), "the result has shape ", List{p.output.dims},
          " but must have shape ", List{expected});
  require(!p.grouped || (rank == 2 && !p.transposed),
          "group_sizes needs a matrix, and no 'transposed'");
  read_blocks(block, p);
}

QuantizeProblem describe_second(const Call& call, const QuantizeProblem& first) {
  require(!first.transposed, "of two quantizations the second is transposed, and not the first");
  QuantizeProblem p{};
  p.input = first.input;
  p.output = call.results[2];
  p.scale = call.results[3];
  p.computes_scale = p.transposed = true;
  complete(p, true, call.integers("second_block"));
  return p;
}

}  // namespace

QuantizeProblem describe_quantize(const Call& call) {
  call.check_envelope({"block", "transposed", "clips", "second_block"});
  const size_t operands = call.operands.size(), results = call.results.size();
  const bool has_second = operands == 1 && results == 4;
  QuantizeProblem p{};
  p.grouped = operands == 2 && results == 2 && call.operands[1].dtype == DType::kS32;
  require(has_second || p.grouped || (operands > 0 && results > 0 && operands + results <= 3),
          "expected an array and its converted form, with a scale as a second operand or result");
  require(has_second || !call.integers("second_block"), "'second_block' needs four results");
  p.input = call.operands[0];
  p.output = call.results[0];
  p.computes_scale = results > 1;
  if (p.computes_scale) p.scale = call.results[1];
  if (operands == 2) (p.grouped ? p.group_sizes : p.scale) = call.operands[1];
  p.transposed = read_flag(call, "transposed");
  p.clips = read_flag(call, "clips");
  complete(p, operands + results > 2, call.integers("block"));
  if (has_second) p.second = std::make_shared<QuantizeProblem>(describe_second(call, p));
  return p;
}

}  // namespace jax_fp8
