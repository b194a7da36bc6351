// Calls that are large enough for several threads.
#pragma once

#include "support/request.h"

namespace jax_fp8::test {

// A call for each way that work is shared, with values whose sums depend on their order.
std::vector<Request> shared_work();

// The level, but it shares even small products between threads.
Level eager(Level level);

// The call, with new results.
Request solved(const Request& request, const Level& level, const cpu::Pool& pool = {});
bool same_results(const Request& a, const Request& b);

}  // namespace jax_fp8::test
