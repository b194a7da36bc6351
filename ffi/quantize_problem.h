// A validated call to jax_fp8_quantize. Describing reads no buffer's contents.
#pragma once

#include <memory>

#include "row_groups.h"

namespace jax_fp8 {

enum class Direction : uint8_t { kQuantize, kDequantize };

// Converts between a wide array and FP8 codes with a scale for each block.
struct QuantizeProblem {
  Direction direction;
  Buffer input, output;
  Buffer scale;         // Its axes are in the FP8 array's order.
  bool computes_scale;  // Then `scale` is a result. Otherwise it is an operand, or absent.
  bool transposed;      // The output has the input's last two axes swapped.
  bool clips;           // Infinities saturate too, as they do under a clip. Needs a given scale.

  // For each axis of the input: the block size, at least 1, and the scale's stride.
  BlockSizes block, scale_stride;

  // A second quantization of the same input, which is transposed where this one is not.
  std::shared_ptr<const QuantizeProblem> second;

  // If the input is a matrix with its rows in groups, each of which is quantized alone.
  bool grouped;
  Buffer group_sizes;
  GroupScales group_scales;

  bool has_scale() const { return scale.dtype != DType::kOther; }
};

QuantizeProblem describe_quantize(const Call& call);

}  // namespace jax_fp8
