// Attention's two kernels: every tail, layout and format, and what a mask leaves unread.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>

#include "attention/attention.h"
#include "runtime/shared_work.h"

namespace jax_fp8::test {
namespace {

constexpr Launches kStreamed = just(Kernel::kAttentionStream);
constexpr Launches kBlocked = just(Kernel::kAttentionBlocked);

LEVEL_TEST(every_count_of_rows) {
  for (int64_t rows = 1; rows <= 25; ++rows) {
    const Attend attend =
        random_attention({1, rows, 1, 30 + rows, 33, 70 - rows}, kE4M3FN, rows % 5);
    CHECK(check(attend, level) == (rows <= 8 ? kStreamed : kBlocked));
  }
}

LEVEL_TEST(every_tail_in_both_layouts) {
  for (const int64_t size : {1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 96, 97}) {
    for (const bool along_depth : {true, false}) {
      for (const int64_t rows : {2, 9}) {
        check(random_attention({1, rows, 1, size, 5, 3}, kE4M3FN, along_depth), level);
        check(random_attention({2, rows, 1, 6, size}, kBF16, along_depth), level);
      }
    }
  }
  check(random_attention({1, 9, 1, 3, cpu::kMaxDepth + 6, 2}), level);
  check(random_attention({2, 3, 1, 0, 4}), level);
}

LEVEL_TEST(every_format_and_kind_of_scale) {
  for (const DType dtype : {kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ, kE3M4, kBF16, kF16, kF32}) {
    for (const int64_t rows : {3, 10}) {
      Attend attend = random_attention({2, rows, 1, 40, 72}, dtype, random_bits() % 2);
      attend.key.add_scale(any_of({kE8M0, kBF16}), any_of<Shape>({{0, 0, 0}, {1, 32, 32}}));
      attend.value.add_scale(kF16, any_of<Shape>({{0, 1, 1}, {1, 1, 0}, {7, 7, 7}}));
      attend.result = any_of({kF32, kBF16, kF16});
      check(attend, level);
    }
  }
}

// The windows begin and end inside blocks, and leave some rows without a key.
LEVEL_TEST(windows_across_blocks_and_parts) {
  for (const float fill : {-1e30f, -2.f, -kInfinity}) {
    for (const auto& [rows, first, last] :
         {std::tuple{1, 270, 1100}, {7, -9, -3}, {26, 250, 290}}) {
      Attend attend = random_attention({1, rows, 2, rows == 1 ? 1300 : 530, 3});
      add_window(attend, first, last, fill);
      check(attend, level);
    }
  }
}

// Whether the level's bf16 tile took part in a check.
bool runs_on_terms(const Attend& attend, const Level& level) {
  static void (*run)(const cpu::TileArgs&);
  static bool ran;
  cpu::Bf16Kernels watched = *level.kernels.bf16;
  run = watched.tile.run;
  ran = false;
  watched.tile.run = [](const cpu::TileArgs& args) {
    ran = true;
    run(args);
  };
  Level copy = level;
  copy.kernels.bf16 = &watched;
  check(attend, copy);
  return ran;
}

LEVEL_TEST(deep_fp8_vectors_meet_bf16_terms) {
  if (!level.kernels.tuning.splits_f32) return;
  for (const bool along_depth : {true, false}) {
    for (const auto& [rows, length] : {std::pair{9, 1}, {16, 33}, {17, 95}, {33, 290}, {70, 40}}) {
      Attend attend = random_attention({1, rows, 1, length, 64 + rows % 16, 97 - rows % 32},
                                       any_of({kE4M3FN, kE4M3FNUZ, kE5M2FNUZ, kE3M4}), along_depth);
      CHECK(runs_on_terms(attend, level));
      add_window(attend, length / 4 + 1, length);
      // That hides a lone key, and rows that see none take the mean.
      CHECK(runs_on_terms(attend, level) == (length > 1));
    }
  }
  CHECK(runs_on_terms(random_attention({1, 9, 1, 3, cpu::kMaxDepth + 6, 64}), level));

  Attend scaled = random_attention({2, 10, 1, 40, 72});
  scaled.key.add_scale(kF32, {1, 1, 0});
  scaled.value.add_scale(kF32, {1, 1, 0});
  CHECK(runs_on_terms(scaled, level));
  scaled.value.add_scale(kF32, {1, 1, 32});
  CHECK(!runs_on_terms(scaled, level));
  CHECK(!runs_on_terms(random_attention({2, 10, 1, 40, 72}, kE5M2), level));
}

LEVEL_TEST(infinities_of_e3m4_are_exact) {
  for (const int64_t rows : {2, 17}) {
    Attend attend = random_attention({1, rows, 1, 40, 64}, kE3M4);
    // Rows that bf16 holds have terms of zero. The first key then scores minus infinity.
    for (int64_t i = 0; i < attend.query.size(); ++i) attend.query.set(i, 0.25);
    attend.key.data.set(0, -INFINITY);
    attend.value.data.set(64 + 3, INFINITY);
    const Array result = solved(attend.request(), level).results[0];
    for (int64_t i = 0; i < result.size(); ++i)
      CHECK(i % 64 == 3 ? result.get(i) == INFINITY : std::isfinite(result.get(i)));
  }
}

LEVEL_TEST(a_hidden_nan_stays_out_of_a_strip_that_multiplies_it) {
  Attend attend = random_attention({1, 17, 1, 95, 64});
  add_window(attend, 1, 95);
  const Array clean = solved(attend.request(), level).results[0];
  attend.key.data.set(0, NAN);
  attend.value.data.set(0, NAN);
  const Array result = solved(attend.request(), level).results[0];
  // Such a row is summed again, in another order.
  for (int64_t i = 0; i < clean.size(); ++i) CHECK(std::abs(result.get(i) - clean.get(i)) < 1e-5);
}

// Makes the pages that lie wholly within these positions fault.
void forbid(const Array& array, int64_t first, int64_t end) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), base = uintptr_t(array.memory.get());
  const int64_t bytes = array.buffer().stride(0) * size_of(array.dtype);
  const uintptr_t low = round_up(base + first * bytes, page);
  const uintptr_t high = (base + end * bytes) / page * page;
  CHECK(low < high && mprotect(reinterpret_cast<void*>(low), high - low, PROT_NONE) == 0);
}

LEVEL_TEST(masked_blocks_are_never_read) {
  constexpr int64_t kLength = 6144;
  for (const int64_t rows : {1, 12, 50}) {
    for (const std::string kind : {"window", "truths", "penalty", "bias"}) {
      Attend attend = random_attention({1, rows, 1, kLength, 16});
      std::vector<double> truths(kLength), bias(kLength, -1e9);
      for (const int64_t seen : {2100, 2101, 4200}) truths[seen] = 1, bias[seen] = 0;
      if (kind == "window") {
        add_window(attend, 2100, 2200);
      } else if (kind == "bias") {
        attend.biases = {array_of(kF32, {1, 1, 1, kLength}, bias)};
        attend.scores += "; add b0";
      } else {
        attend.masks = {array_of(kBool, {1, 1, 1, kLength}, truths)};
        attend.add_step(kind == "truths" ? "where m0" : "penalty m0", -1e9);
      }
      const Request request = attend.request(), expected = solved(request, level);
      for (const Array& array : {attend.key.data, attend.value.data}) {
        forbid(array, 0, 2048);
        forbid(array, 2400, 4096);
        forbid(array, 4500, kLength);
      }
      CHECK(same_results(solved(request, level), expected), request);
      CHECK(std::isfinite(expected.results[0].get(0)));
    }
  }
}

LEVEL_TEST(pages_of_every_size_and_order) {
  for (const int64_t page : {1, 5, 16, 256}) {
    for (const Shape& axes : {Shape{0, 4, 1, 5}, {1, 0, 4, 5}, {0, 1, 5, 4}}) {
      const Sizes sizes{2, any_of({1, 3, 17}), 1, page * (300 / page + 1), any_of({7, 64})};
      std::vector<double> entries(sizes.length / page);
      for (double& entry : entries) entry = any_of({0, 1, 2, 3, 3, 4, -1});
      Attend attend = random_attention(sizes);
      for (Stored* each : {&attend.key, &attend.value}) {
        *each = paged_vectors(any_of({kE4M3FN, kE3M4, kBF16}), sizes, 4, axes, entries);
        each->stray = any_of({"clamp", "zeros"});
      }
      add_window(attend, 35, 290);
      check(attend, level);
    }
  }
}

LEVEL_TEST(a_stray_page_of_nan_reaches_only_the_rows_that_see_it) {
  for (const DType dtype : {kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ, kE3M4, kBF16, kF16, kF32}) {
    const Sizes sizes{1, 2, 1, 32, 8};
    Attend attend = random_attention(sizes);
    attend.value = paged_vectors(dtype, sizes, 3, {0, 4, 5}, {2, 3});
    attend.value.stray = "nan";
    add_window(attend, 0, 15);
    const Array result = solved(attend.request(), level).results[0];
    for (int64_t i = 0; i < result.size(); ++i) CHECK(std::isnan(result.get(i)) == (i >= 8));
  }
}

LEVEL_TEST(pages_that_no_row_sees_are_never_read) {
  const Sizes sizes{1, 2, 1, 1024, 64};
  Attend attend = random_attention(sizes);
  for (Stored* each : {&attend.key, &attend.value})
    *each = paged_vectors(kE4M3FN, sizes, 8, {0, 4, 5}, {7, 0, 3, 2});
  add_window(attend, 0, 400);
  const Request request = attend.request(), expected = solved(request, level);
  for (const Array& array : {attend.key.data, attend.value.data}) forbid(array, 1, 7);
  CHECK(same_results(solved(request, level), expected), request);
}

LEVEL_TEST(a_row_that_sees_no_key_reads_no_key) {
  for (const std::string kind : {"where m0", "penalty m0", "add b0"}) {
    for (const int64_t rows : {2, 60}) {
      Attend attend = random_attention({1, rows, 1, 2048, 16});
      // Only the last row sees a key.
      std::vector<double> truths(rows * 2048), bias(rows * 2048, -1e30);
      truths.end()[-2048] = 1, bias.end()[-2048] = 0;
      if (kind == "add b0") {
        attend.biases = {array_of(kF32, {1, rows, 1, 2048}, bias)};
        attend.scores += "; add b0";
      } else {
        attend.masks = {array_of(kBool, {1, rows, 1, 2048}, truths)};
        attend.add_step(kind, -1e30f);
      }
      check(attend, level);
      const Request request = attend.request(), expected = solved(request, level);
      forbid(attend.key.data, 256, 2048);
      CHECK(same_results(solved(request, level), expected), request);
    }
  }
}

LEVEL_TEST(bf16_queries_and_weights_take_one_term) {
  const Kernel expected = level.kernels.bf16 ? Kernel::kAttentionBf16 : Kernel::kAttentionBlocked;
  for (const DType dtype : {kE3M4, kE5M2, kBF16}) {
    for (const bool along_depth : {true, false}) {
      Attend attend = random_attention({1, 19, 3, 270, 40, 21}, dtype, along_depth);
      attend.constants = {0.05};
      attend.bf16_weights = true;
      add_window(attend, 100, 250);
      attend.query = random_array(kF32, attend.query.dims, Values::kReal);
      CHECK(check(attend, level) == just(Kernel::kAttentionBlocked));
      attend.query = random_array(kBF16, attend.query.dims, Values::kReal);
      CHECK(check(attend, level) == just(expected));
      attend.bf16_weights = false;
      CHECK(check(attend, level) == just(Kernel::kAttentionBlocked));
    }
  }
}

}  // namespace
}  // namespace jax_fp8::test
