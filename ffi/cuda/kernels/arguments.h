// The one parameter of every kernel, shared by the host and the device. Shapes and strides are
// compiled into a kernel, apart from the number of rows, which changes with every prompt.
#pragma once

namespace jax_fp8::cuda {

// The driver's CUtensorMap.
struct alignas(128) TensorMap {
  unsigned char opaque[128];
};

struct OperandPointers {
  const void* data;
  const void* scale;
  const int* index;
};

struct Extents {
  int rows = 0;  // Of a product: M, and the tiles along it.
  unsigned tile_rows = 0;
  long long count = 0;  // Of all tiles, or of the cells of a reduction or a quantization.
};

struct Arguments {
  TensorMap lhs_map, rhs_map;
  OperandPointers lhs, rhs;
  const int* group_sizes;
  const void* sides[16];
  void* results[8];

  const void* input;  // Of a reduction or a quantization.
  void* scale;
  void* workspace;
  Extents extents;
};

}  // namespace jax_fp8::cuda
