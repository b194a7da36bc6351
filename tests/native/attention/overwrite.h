// A case for jax_fp8_write, and its oracle.
#pragma once

#include "support/request.h"

namespace jax_fp8::test {

struct Overwrite {
  Array array, update, starts;
  Shape axes;
  bool in_place = true;

  Request request() const;
};

// Runs it. The bits must be those of writing one element at a time.
void check(const Overwrite& write, const Level& level);

}  // namespace jax_fp8::test
