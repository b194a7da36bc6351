// Quantizes or dequantizes one tile of an array, and computes the scales of its blocks.
#pragma once

#include "cpu/reduce/window_folder.h"
#include "cpu/runtime/gather.h"
#include "quantize_problem.h"

namespace jax_fp8::cpu {

// Columns converted at once, so that their factors stay in L1.
inline constexpr int64_t kColumns = 2048;
// Transposed codes pass through a buffer of this many rows: a cache line of each column.
inline constexpr int64_t kTransposedRows = 64;
inline constexpr int64_t kStagedStride = kColumns + 64;

// The wide array as a batch of matrices. Strides are the scale's.
struct Geometry {
  IndexMap batch;
  IndexMap::Axis rows{1, 1, 0}, cols{1, 1, 0};
  int64_t matrices;
};

// Adjacent axes merge where they can, unless the rows and columns must be the `last_two_axes`.
Geometry geometry_of(const QuantizeProblem& p, bool last_two_axes);

struct Tile {
  int64_t matrix;
  Range rows, cols;
};

// Its buffers are the thread's scratch, and hold nothing from one call to the next. So a thread's
// converters may share them.
class Converter {
 public:
  Converter(const QuantizeProblem& p, const Geometry& g, const Kernels& kernels);

  // For a tile of whole blocks.
  void compute_scales(const Tile& tile);
  // From at most kColumns largest magnitudes, in the wide dtype.
  void store_scales(const void* largest, int64_t count, int64_t offset, int64_t stride);
  // Writes the largest magnitude in each of the tile's columns, in the wide dtype.
  void fold_columns(const Tile& tile, void* largest);
  void convert(const Tile& tile);

 private:
  Converter(const QuantizeProblem& p, const Geometry& g, const Kernels& kernels, Arena& arena);

  void* wide_at(int64_t matrix, int64_t row, int64_t col) const;
  int64_t scale_offset(int64_t matrix, int64_t row) const;
  // Fills factors_ for a row, and returns how many elements each one covers.
  int64_t read_factors(int64_t matrix, int64_t row, Range cols);
  void convert_part(const Tile& part);

  const QuantizeProblem& p_;
  const Geometry& g_;
  const Kernels& kernels_;
  const bool quantizing_;
  const Buffer& wide_;
  IndexMap runs_;
  float *const values_, *const factors_;
  uint8_t* const staged_;
  WindowFolder folder_;
};

}  // namespace jax_fp8::cpu
