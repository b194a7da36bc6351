// The few-row kernels for a [K][N] weight: their passes, slabs and parts of K.
#include "cpu/gemm/plan.h"
#include "gemm/product.h"
#include "runtime/shared_work.h"
#include "runtime/thread_pool.h"

namespace jax_fp8::test {
namespace {

constexpr Layout kKN{true, false};
constexpr Launches kAlongN = just(Kernel::kStreamAlongN) | just(Kernel::kStagedAlongN);

void check_runs_along_n(const Product& product, const Level& level) {
  CHECK((check(product, level) | kAlongN) == kAlongN, product.request());
}

// NEON's blocked kernel takes over sooner than the others.
int64_t most_rows(const Level& level) { return level.name == "neon" ? 5 : 17; }

int64_t part_of_k(const Product& product, const Level& level) {
  const Request request = product.request();
  const GemmProblem problem = describe_gemm(request.call());
  return cpu::plan_gemm(problem, problem.m, problem.n, level.kernels, 1).k_part;
}

// K ends within a slab, and on either row of a pair. N ends within a chunk.
LEVEL_TEST(every_count_of_rows_with_each_kind_of_scale) {
  constexpr Scaling kScalings[] = {
      {kF32, 1, 0}, {kF32, 128, 128}, {kE8M0, 1, 32}, {kBF16, 3, 16}, {kF32, 1, 24}};
  for (int64_t m = 1; m <= most_rows(level); ++m) {
    for (const DType lhs : {kBF16, kF32}) {
      const Matrices c{m, 126, 131 + m, kKN, lhs, any_of(kFp8Types), {}, kScalings[m % 5], true};
      const Launches launches = check(random_product(c), level);
      // With more rows, a blocked bf16 product may take what the few-row bf16 kernels cannot.
      CHECK(m > 8 || (launches | kAlongN) == kAlongN, m);
    }
    check_runs_along_n(random_product({m, 128, 70, kKN, kBF16, kE4M3FN, {}, {kF32, 1, 64}}), level);
  }
}

LEVEL_TEST(a_bf16_weight_and_a_weight_on_the_left) {
  for (const int64_t m : {1, 3, 5}) {
    check_runs_along_n(random_product({m, 125, 77, kKN, kF32, kBF16}), level);
    check_runs_along_n(random_product({125, m, 77, {false, true}, kE4M3FN, kBF16, {kF32, 1, 32}}),
                       level);
    check_runs_along_n(random_product({125, m, 77, {false, false}, kE5M2FNUZ, kF16}), level);
  }
}

LEVEL_TEST(long_rows_take_shallow_slabs) {
  check_runs_along_n(random_product({1, 8200, 19, kKN, kBF16, kE4M3FN, {}, {}, true}), level);
  for (const int64_t m : {1, 5}) {
    check_runs_along_n(random_product({m, 2113, 43, kKN, kBF16, kE4M3FN, {}, {kF32, 1, 32}, true}),
                       level);
  }
}

// Each count of tiles, whole and part filled, and a row whose terms lie in two of them.
LEVEL_TEST(rows_go_on_tiles_while_their_terms_fit) {
  if (!level.kernels.bf16 || !level.kernels.bf16->tiled_along_n.run) return;
  for (const auto& [lhs, terms] : {std::pair{kBF16, 1}, {kF16, 2}, {kF32, 3}}) {
    for (const int64_t all_terms : {9, 16, 18, 35, 48, 64, 67}) {
      const Scaling scale = any_of({Scaling{}, {kF32, 16, 96}, {kE8M0, 1, 32}});
      const Matrices c{
          all_terms / terms, 131, any_of({129, 160, 191}), kKN, lhs, kE4M3FN, {}, scale};
      CHECK(check(random_product(c), level) ==
                just(all_terms <= 64 ? Kernel::kStagedAlongN : Kernel::kBlockedBF16),
            c.m);
    }
  }
}

LEVEL_TEST(parts_of_k_add_up_and_give_the_same_bits_on_any_threads) {
  for (Matrices c : {Matrices{1, 530, 515, kKN, kBF16, kE4M3FN, {}, {kF32, 1, 0}},
                     {2, 125, 1301, kKN, kF32, kE4M3FN, {}, {kF32, 128, 128}},
                     {5, 125, 1283, kKN, kBF16, kE5M2, {}, {kE8M0, 1, 32}},
                     {61, 1, 2400, {false, true}, kE4M3FN, kF32, {kF32, 1, 1096}}}) {
    const Request rounding = random_product(c).request();
    for (const int64_t threads : {2, 7}) {
      TestPool pool(threads, Helpers::kAlongside);
      CHECK(same_results(solved(rounding, eager(level), pool), solved(rounding, level)), rounding);
      CHECK(pool.scheduled() > 0, rounding);
    }
    c.exact = true;
    const Product exact = random_product(c);
    CHECK(part_of_k(exact, level) > 0, rounding);
    check_runs_along_n(exact, level);
  }
}

LEVEL_TEST(each_batch_and_group_has_its_own_parts_and_a_nan_stays_in_its_column) {
  const Array weights = random_array(kE4M3FN, {2, 520, 260}, Values::kIntegers);
  weights.set(400 * 260 + 7, kNaN);
  const Product batched{
      {random_array(kBF16, {2, 1, 520}, Values::kIntegers), {2}, {0}}, {weights, {1}, {0}}, true};
  CHECK(part_of_k(batched, level) > 0);
  check_runs_along_n(batched, level);

  Product grouped{{random_array(kBF16, {4, 520}, Values::kIntegers), {1}}, {weights, {1}}, true};
  grouped.group_sizes = array_of(kS32, {2}, {2, 1});
  check_runs_along_n(grouped, level);
}

}  // namespace
}  // namespace jax_fp8::test
