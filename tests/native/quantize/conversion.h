// A case for jax_fp8_quantize, in either direction, and its oracle.
#pragma once

#include "support/request.h"

namespace jax_fp8::test {

struct Conversion {
  Array input;
  DType to;
  Shape block = {};  // In the order of the FP8 array's axes.
  bool transposed = false;
  DType computed_scale = kOther;
  Array given_scale = {};
  bool clips = false;

  Shape output_dims() const;
  Shape fp8_dims() const { return is_fp8(to) ? output_dims() : input.dims; }
  void give_scale(DType dtype, Values values = Values::kPositive);
  Request request() const;
};

// Runs the conversion. Its scales and its output must match exactly.
void check(const Conversion& conversion, const Level& level);

}  // namespace jax_fp8::test
