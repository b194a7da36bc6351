// What reductions and quantization share on the host: the constants of kernels/cells.cuh.
#pragma once

#include "cuda/plan.h"
#include "cuda/source.h"

namespace jax_fp8::cuda {

// An axis of a dense input, cut into blocks. Strides are in elements.
struct CellAxis {
  int64_t size, block;
  int64_t cell_stride;
  int64_t input_stride = 0, output_stride = 0;
};

struct CellGrid {
  static constexpr int kThreads = 256;

  Source source;
  int64_t cells, blocks;
  int parts;  // Blocks that share a cell.
  int slots;  // Cells that a thread sees at once.

  // `values` is how many a team combines for each slot.
  Launch launch(const char* entry, int values) const {
    return {entry, blocks, kThreads, 4 * values * slots * kThreads};
  }
};

std::vector<CellAxis> axes_of(const IndexMap& map);

// Shares out an input that is not empty. If `transposed`, the output has the last two axes swapped.
CellGrid share_cells(std::vector<CellAxis> axes, DType dtype, bool transposed,
                     const Hardware& hardware);

}  // namespace jax_fp8::cuda
