// Products that share a call give what each gives alone. Their sums are exact, in any order.
#include <cmath>

#include "cpu/gemm/schedule.h"
#include "gemm/product.h"
#include "multi_gemm_problem.h"
#include "runtime/shared_work.h"
#include "runtime/thread_pool.h"

namespace jax_fp8::test {
namespace {

struct Member {
  Product product;
  Operand gate = {};
};

// All have the first one's lhs. A gate multiplies its product.
Request shared_call(const std::vector<Member>& members) {
  Request request{Target::kMultiGemm};
  std::string roles;
  const auto add = [&](const std::string& role, const Operand& x, const std::string& suffix) {
    const std::string name = role == "gate" ? "rhs" : role;
    roles += " " + role + (x.scale.present() ? " " + role + "_scale" : "");
    request.operands.push_back(x.data);
    request.attributes[name + "_contracting" + suffix] = x.contracting;
    if (!x.scale.present()) return;
    request.operands.push_back(x.scale);
    request.attributes[name + "_block" + suffix] = x.block;
  };
  add("lhs", members[0].product.lhs, "");
  for (size_t i = 0; i < members.size(); ++i) {
    const auto& [product, gate] = members[i];
    const std::string suffix = "_" + std::to_string(i);
    roles += ";";
    add("rhs", product.rhs, suffix);
    if (gate.data.present()) add("gate", gate, suffix);
    request.attributes["epilogue" + suffix] =
        gate.data.present() ? "mul acc s0; out v0; absmax acc" : "out acc; absmax acc";
    request.results.push_back(allocate(kF32, product.shape()));
    request.results.push_back(allocate(kF32, {}));
  }
  request.attributes["operands"] = roles;
  request.attributes["result_counts"] = Shape(members.size(), 2);
  return request;
}

std::vector<Member> members_of(Matrices sizes, const Shape& widths, size_t gated) {
  std::vector<Member> members;
  sizes.exact = true;
  for (const int64_t n : widths) {
    sizes.n = n;
    members.push_back({random_product(sizes)});
    members.back().product.lhs = members[0].product.lhs;
    if (members.size() == gated + 1) members.back().gate = random_product(sizes).rhs;
  }
  return members;
}

void check_against_parts(const std::vector<Member>& members, const Level& level, int64_t threads) {
  TestPool pool(threads, Helpers::kAlongside);
  const Request request = solved(shared_call(members), eager(level), pool);
  for (size_t i = 0; i < members.size(); ++i) {
    Product alone = members[i].product;
    const Array product = solved(alone.request(), level).results[0];
    Array gate;
    if (members[i].gate.data.present()) {
      alone.rhs = members[i].gate;
      gate = solved(alone.request(), level).results[0];
    }
    double largest = 0;
    for (int64_t j = 0; j < product.size(); ++j) {
      const float expected = product.get(j) * (gate.present() ? gate.get(j) : 1);
      CHECK(identical(request.results[2 * i].get(j), expected) ||
                (expected == 0 && request.results[2 * i].get(j) == 0),
            "element ", j, " of product ", i, " in ", request);
      largest = std::max(largest, std::abs(product.get(j)));
    }
    CHECK(std::isinf(largest) || request.results[2 * i + 1].get(0) == largest, request);
  }
}

LEVEL_TEST(every_kernel_with_and_without_a_gate) {
  const Scaling rows{kF32, 1, 0}, blocks{kF32, 1, 64};
  const int64_t threads = guard == Guard::kAfter ? 1 : 3;
  for (const int64_t m : {1, 7, 70}) {
    for (const bool along_k : {true, false}) {
      const Layout layout{true, along_k};
      check_against_parts(members_of({m, 0, 70, layout, kBF16, kE3M4, {}, rows}, {50, 1, 19}, 2),
                          level, threads);
      check_against_parts(members_of({m, 0, 70, layout, kE4M3FN, kE4M3FN, rows, blocks}, {37}, 0),
                          level, threads);
    }
  }
  // The weights are the few rows.
  check_against_parts(members_of({90, 0, 40, {true, true}, kBF16}, {2, 1}, 0), level, threads);
}

TEST(a_gate_in_the_shared_block) {
  const Level& level = cpu::current_level();
  // As parts of K, as the weights' panels, and behind the lhs's panels.
  for (const Matrices& sizes :
       {Matrices{2, 300, 1100, {true, false}, kF32}, Matrices{200, 70, 40, {true, false}, kBF16},
        Matrices{70, 150, 600, {true, true}, kBF16}}) {
    const auto members = members_of(sizes, {sizes.n, sizes.n - 3}, 1);
    const MultiGemmProblem p = describe_multi_gemm(shared_call(members).call());
    CHECK(cpu::schedule_gemm(p.products, eager(level).kernels, 4).shared_floats > 0, sizes.m);
    check_against_parts(members, level, 4);
  }
}

TEST(an_infinity_in_a_gate) {
  const auto members = members_of({1, 0, 70, {true, true}, kF32, kE3M4}, {20, 20}, 1);
  members[1].gate.data.set(75, INFINITY);
  check_against_parts(members, cpu::current_level(), 1);
}

LEVEL_TEST(same_bits_on_any_number_of_threads) {
  for (const int64_t m : {1, 40}) {
    std::vector<Member> members;
    for (const int64_t n : {500, 130}) members.push_back({random_product({m, n, 140})});
    members[1].gate = random_product({m, 130, 140}).rhs;
    const Request request = shared_call(members);
    TestPool pool(guard == Guard::kAfter ? 2 : 64, Helpers::kAlongside);
    CHECK(same_results(solved(request, eager(level), pool), solved(request, level)), request);
  }
}

// q, k and v of a model of 8B.
TEST(the_lhs_is_packed_once_and_every_core_has_tasks) {
  for (const int64_t m : {1, 256}) {
    Request request{Target::kMultiGemm, {{kBF16, {m, 4096}}}};
    for (const int64_t n : {4096, 1024, 1024}) {
      request.attributes["rhs_contracting_" + std::to_string(request.results.size())] = Shape{1};
      request.operands.push_back({kE3M4, {n, 4096}});
      request.results.push_back({kBF16, {m, n}});
    }
    request.attributes["lhs_contracting"] = Shape{1};
    request.attributes["operands"] = "lhs; rhs; rhs; rhs";
    request.attributes["result_counts"] = Shape{1, 1, 1};
    const MultiGemmProblem p = describe_multi_gemm(request.call());
    for (const int64_t cores : {16, 64, 128}) {
      const auto schedule = cpu::schedule_gemm(p.products, cpu::current_level().kernels, cores);
      int64_t tiles = 0, packings = 0;
      for (const cpu::Section& s : schedule.sections) {
        (s.fills ? packings : tiles) += s.fills ? 1 : s.tasks();
      }
      CHECK(schedule.threads >= std::min<int64_t>(cores, 64) && tiles >= 2 * schedule.threads,
            tiles, " tiles for ", schedule.threads, " threads");
      CHECK(packings == (m > 1), packings);
    }
  }
}

TEST(refusals) {
  const Request valid = shared_call(members_of({2, 0, 3}, {4, 5}, 1));
  const auto check = [&](const std::string& name, const Request::Value& value, const char* reason) {
    Request request = valid;
    request.attributes[name] = value;
    CHECK(refusal(request).find(reason) != std::string::npos, "got '", refusal(request), "'");
  };
  CHECK(refusal(valid).empty(), refusal(valid));
  check("result_counts", Shape{1, 1, 1, 1, 0}, "1 to 4 entries");
  check("result_counts", Shape{2, 3}, "more results than");
  check("result_counts", Shape{2, -1}, "more results than");
  check("epilogue_2", "out acc", "unknown attribute 'epilogue_2'");
  check("lhs_batch", Shape{0}, "unknown attribute 'lhs_batch'");
  check("operands", "lhs rhs; rhs gate", "'rhs' cannot be shared");
  check("operands", "lhs; rhs; rhs gate side", "more operands than");
  check("operands", "lhs; rhs; rhs gate; rhs", "those of 2 products");
  check("operands", "lhs; rhs; rhs gate_scale", "must name 'gate'");
  Request unlike = valid;
  unlike.operands[3] = valid.operands[1];
  CHECK(refusal(unlike).find("shapes and dtypes of rhs") != std::string::npos, refusal(unlike));

  Request plain = random_product({2, 4, 3}).request();
  plain.operands.push_back(plain.operands[1]);
  plain.attributes["operands"] = "lhs rhs gate";
  CHECK(refusal(plain).find("only jax_fp8_multi_gemm") != std::string::npos, refusal(plain));
}

}  // namespace
}  // namespace jax_fp8::test
