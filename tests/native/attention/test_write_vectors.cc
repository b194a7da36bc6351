// A write that quantizes gives the bits of a quantization and then two plain writes.
#include <cmath>

#include "support/request.h"

namespace jax_fp8::test {
namespace {

// Three windows of two positions, in a cache of (position, head, depth). One does not fit.
Request write_of(const std::vector<Array>& operands, const std::vector<Array>& like) {
  Request request{Target::kWrite, operands, like};
  request.operands.insert(request.operands.begin() + 2, array_of(kS32, {3, 1, 1, 1, 1}, {4, 8, 3}));
  request.attributes["axes"] = Shape{0};
  return request.with_fresh_results();
}

Array less(const Array& x, const Array& offset) {
  Array left = allocate(kF32, x.dims);
  for (int64_t i = 0; i < x.size(); ++i) {
    left.set(i, float(x.get(i)) - float(offset.present() ? offset.get(i % offset.size()) : 0));
  }
  return left;
}

LEVEL_TEST(it_equals_its_parts) {
  for (const int64_t depth : {1, 32, 45}) {
    for (const auto& [format, wide] : {std::pair{kE3M4, kBF16}, {kE4M3FN, kF32}, {kE5M2, kF16}}) {
      const Array codes = random_array(format, {9, 2, depth}, Values::kAnyCode);
      const Array scales = random_array(kF32, {9, 2, 1}, Values::kPositive);
      const Array update = random_array(wide, {3, 2, 2, depth}, Values::kReal);
      update.set(update.size() - 1, INFINITY);
      for (const Array& offset : {Array(), random_array(kF32, {1, 1, 2, depth}, Values::kReal)}) {
        Request fused = write_of({codes, update, scales}, {codes, scales});
        if (offset.present()) fused.operands.push_back(offset);
        CHECK(run(fused, level) == just(Kernel::kWrite));

        const Request apart{Target::kQuantize,
                            {less(update, offset)},
                            {allocate(format, update.dims), allocate(kF32, {3, 2, 2, 1})}};
        run(apart, level);
        for (const int i : {0, 1}) {
          const Request plain =
              write_of({i ? scales : codes, apart.results[i]}, {fused.results[i]});
          run(plain, level);
          CHECK(same_bits(fused.results[i], plain.results[0]), fused);
        }
      }
    }
  }
}

TEST(refusals) {
  const Array codes{kE3M4, {9, 2, 4}}, update{kF32, {3, 2, 2, 4}}, scales{kF32, {9, 2, 1}};
  const auto check = [&](const std::vector<Array>& operands, const char* reason) {
    const std::string got = refusal(write_of(operands, {codes, scales}));
    CHECK(got.find(reason) != std::string::npos, "got '", got, "'");
  };
  check({codes, update}, "expected 1 result");
  check({codes, {kE3M4, update.dims}, scales}, "a wide update");
  check({codes, {kF32, {3, 2, 2, 3}}, scales}, "whole vectors");
  check({codes, update, {kF32, {9, 1, 1}}}, "the scales must have shape [9, 2, 1]");
  check({codes, update, scales, {kBF16, {1, 1, 2, 4}}}, "the offset must be f32");
  check({codes, update, scales, {kF32, {1, 1, 3, 4}}}, "does not broadcast");
}

}  // namespace
}  // namespace jax_fp8::test
