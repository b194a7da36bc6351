// A case for jax_fp8_gemm, and its oracle.
#pragma once

#include <functional>

#include "support/request.h"

namespace jax_fp8::test {

struct Operand {
  Array data;
  Shape contracting, batch = {};
  Array scale = {};
  Shape block = {};
  Array index = {};  // If present, `data` is a stack, and the fields above ignore its first axis.

  Shape dims() const { return {data.dims.begin() + index.present(), data.dims.end()}; }
  void add_scale(DType dtype, const Shape& scale_block, Values values);
};

struct Output {
  DType dtype = kF32;
  // What the epilogue should compute. Only an exact product may have one.
  std::function<float(float product, const float* sides)> value = {};
  bool absmax = false;
};

struct Product {
  Operand lhs, rhs;
  bool exact = false;  // No sum rounds, in whatever order it is taken.
  std::string precision = "DEFAULT";
  Array group_sizes = {};
  std::string epilogue = {};
  std::vector<Array> sides = {};
  std::vector<float> constants = {};
  std::vector<Output> outputs = {{}};

  Shape shape() const;
  Request request() const;
};

// Runs the product, and compares each element with sums in double precision.
Launches check(const Product& product, const Level& level);

// Which operands have K as their last axis.
struct Layout {
  bool lhs_along_k, rhs_along_k;
};
inline constexpr Layout kLayouts[] = {{true, true}, {true, false}, {false, true}, {false, false}};

// Blocks are (kept axis, contracted axis).
struct Scaling {
  DType dtype = kOther;
  int64_t rows = 0, k = 0;
};

struct Matrices {
  int64_t m, n, k;
  Layout layout = {true, true};
  DType lhs = kE4M3FN, rhs = kE4M3FN;
  Scaling lhs_scale = {}, rhs_scale = {};
  bool exact = false;
};

Product random_product(const Matrices& matrices);

}  // namespace jax_fp8::test
