// A validated call to jax_fp8_write, which copies windows into an array. Describing reads no
// buffer's contents.
#pragma once

#include "index_map.h"

namespace jax_fp8 {

// Window number w starts at starts[w * placed.size()] and on.
struct WriteProblem {
  DType dtype;
  const void *array, *update;
  void* result;  // The same as `array`, if the caller aliased them.
  int64_t size;

  const int32_t* starts;
  struct Placed {
    int64_t last_start, stride;
  };
  std::vector<Placed> placed;

  int64_t windows = 1;
  IndexMap window_from, window_to;  // In the update, and in the array before the starts move it.
  // A window is `runs` contiguous runs of `run` elements.
  int64_t runs = 1, run = 1;
  IndexMap run_from, run_to;

  // If the call quantizes, the fields above describe the write to the scales. Each element of that
  // stands for one vector of the wide update, and for one of the codes.
  struct Vectors {
    DType format, update_dtype;
    const void* codes;
    void* new_codes;
    int64_t depth;
    MappedArray offset;  // By the update's vector, and by depth. It may be absent.
  };
  std::optional<Vectors> vectors;
};

void for_each_address(WriteProblem& p, auto visit) {
  visit(p.array), visit(p.update), visit(p.result), visit(p.starts);
  if (p.vectors)
    visit(p.vectors->codes), visit(p.vectors->new_codes), visit(p.vectors->offset.data);
}

WriteProblem describe_write(const Call& call);

}  // namespace jax_fp8
