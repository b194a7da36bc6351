#include "runtime/shared_work.h"

#include <algorithm>

#include "attention/attention.h"
#include "gemm/product.h"
#include "quantize/conversion.h"
#include "reduce/reduction.h"

namespace jax_fp8::test {

std::vector<Request> shared_work() {
  const Scaling rowwise{kF32, 1, 0}, blocks{kF32, 1, 128};
  Product blocked = random_product({135, 141, 131, {true, false}, kE4M3FN, kE5M2, rowwise, blocks});
  blocked.sides = {random_array(kF32, {141}, Values::kReal)};
  blocked.epilogue = "add acc s0; out v0; absmax v0";
  blocked.outputs = {{}, {.absmax = true}};

  Product grouped = random_product({24, 301, 301});
  grouped.rhs = {random_array(kE4M3FN, {3, 301, 301}, Values::kReal), {2}};
  grouped.rhs.add_scale(kF32, {1, 1, 128}, Values::kPositive);
  grouped.group_sizes = array_of(kS32, {3}, {2, 9, 1});

  const Array stack = random_array(kBF16, {5, 251, 251}, Values::kReal);
  const Product batched{{random_array(kF32, {5, 1, 251}, Values::kReal), {2}, {0}},
                        {stack, {2}, {0}}};
  Conversion widened{grouped.rhs.data, kBF16, {1, 128, 128}, true};
  widened.give_scale(kF32);

  // Threads share the keys of the first two, and the rows of the last. One row sees no key.
  Attend decoding = random_attention({2, 1, 3, 2100, 8}),
         drafting = random_attention({1, 7, 2, 1100, 8});
  Attend prefill = random_attention({1, 70, 2, 300, 64});
  add_window(decoding, 40, 2000);
  add_window(drafting, 0, 1090);
  add_window(prefill, -60, -1);

  return {decoding.request(),
          drafting.request(),
          prefill.request(),
          blocked.request(),
          random_product({16, 200, 300, {true, true}, kBF16}).request(),
          grouped.request(),
          batched.request(),
          random_product({1, 1031, 301, {true, true}, kF32, kE4M3FN, {}, blocks}).request(),
          random_product({2, 1031, 301, {true, false}, kF32, kE4M3FN, {}, blocks}).request(),
          Reduce{"sum", stack, {0, 0, 0}}.request(),
          Reduce{"sum", stack, {0, 0, 1}}.request(),
          Reduce{"minmax", stack, {1, 1, 0}}.request(),
          Conversion{stack, kE4M3FN, {1, 1, 32}, true, kE8M0}.request(),
          Conversion{stack, kE5M2, {0, 0, 0}, false, kF32}.request(),
          widened.request()};
}

Level eager(Level level) {
  level.kernels.tuning.bytes_per_thread = 1 << 10;
  return level;
}

Request solved(const Request& request, const Level& level, const cpu::Pool& pool) {
  const Request fresh = request.with_fresh_results();
  run(fresh.target, fresh.call(), level, pool);
  return fresh;
}

bool same_results(const Request& a, const Request& b) {
  return std::equal(a.results.begin(), a.results.end(), b.results.begin(), b.results.end(),
                    same_bits);
}

}  // namespace jax_fp8::test
