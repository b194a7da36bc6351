// Calls of any rank and order of axes: batches, broadcasts, and the features in combination.
#include "targets/random_cases.h"

namespace jax_fp8::test {
namespace {

void check_many(auto choose, int count, const Level& level) {
  for (int i = 0; i < count; ++i) {
    std::string bytes(256, 0);
    for (char& byte : bytes) byte = random_bits();
    Choices choices(bytes);
    check(choose(choices), level);
  }
}

LEVEL_TEST(products) { check_many(choose_product, 200, level); }
LEVEL_TEST(reductions) { check_many(choose_reduce, 200, level); }
LEVEL_TEST(conversions) { check_many(choose_conversion, 200, level); }
LEVEL_TEST(attention) { check_many(choose_attention, 100, level); }
TEST(writes) { check_many(choose_write, 500, cpu::current_level()); }

}  // namespace
}  // namespace jax_fp8::test
