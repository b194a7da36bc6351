// Calls at the limits are accepted. Those past them, or malformed, are refused with the reason.
#include "epilogue.h"
#include "support/request.h"

namespace jax_fp8::test {
namespace {

#define CHECK_ACCEPTED(request) CHECK(refusal(request).empty(), refusal(request))
#define CHECK_REFUSED(request, reason) \
  CHECK(refusal(request).find(reason) != std::string::npos, "got '", refusal(request), "'")

// These arrays have no memory: validation must not read any.
Request gemm(const Shape& lhs = {2, 3}, const Shape& rhs = {4, 3}, const Shape& result = {2, 4}) {
  Request request{Target::kGemm, {{kE4M3FN, lhs}, {kE5M2, rhs}}, {{kF32, result}}};
  request.attributes["lhs_contracting"] = Shape{std::ssize(lhs) - 1};
  request.attributes["rhs_contracting"] = Shape{std::ssize(rhs) - 1};
  request.attributes["operands"] = "lhs rhs";
  return request;
}

Request reduce(const Shape& dims = {2, 3}) {
  Request request{Target::kReduce, {{kE4M3FN, dims}}, {{kE4M3FN, Shape(dims.size(), 1)}}};
  request.attributes["op"] = "max";
  request.attributes["block"] = Shape(dims.size(), 0);
  return request;
}

Request quantize(const Shape& dims = {2, 3}) {
  return {Target::kQuantize, {{kF32, dims}}, {{kE4M3FN, dims}, {kF32, Shape(dims.size(), 1)}}};
}

Request attention() {
  Request request{Target::kAttention,
                  {{kF32, {2, 3, 8}}, {kE4M3FN, {2, 1, 5, 8}}, {kBF16, {2, 1, 5, 4}}},
                  {{kF32, {2, 3, 4}}}};
  request.attributes["operands"] = "query key value";
  request.attributes["constants"] = std::vector<float>{2, -1};
  return request;
}

Request write() {
  Request request{Target::kWrite,
                  {{kBF16, {2, 9, 4}}, {kBF16, {3, 2, 1, 4}}, {kS32, {3, 2, 1, 1, 1}}},
                  {{kBF16, {2, 9, 4}}}};
  request.attributes["axes"] = Shape{1};
  return request;
}

Request with_operand(Request request, int position, const Array& array) {
  request.operands[position] = array;
  return request;
}

Request with(Request request, const std::string& name, const Request::Value& value) {
  request.attributes[name] = value;
  return request;
}

Request without(Request request, const std::string& name) {
  request.attributes.erase(name);
  return request;
}

Request with_role(Request request, const std::string& role, const Array& array) {
  std::get<std::string>(request.attributes["operands"]) += " " + role;
  request.operands.push_back(array);
  return request;
}

Request with_arrays(Request request, const std::vector<Array>& operands,
                    const std::vector<Array>& results) {
  request.operands = operands;
  request.results = results;
  return request;
}

std::string repeated(const std::string& text, int count) {
  return count ? text + repeated(text, count - 1) : "";
}

TEST(the_envelope) {
  for (const Request& valid : {gemm(), reduce(), quantize(), attention(), write()}) {
    CHECK_ACCEPTED(valid);
    CHECK_REFUSED(without(valid, "version"), "'version' is missing");
    CHECK_REFUSED(with(valid, "version", kContractVersion + 1), "is not supported");
    CHECK_REFUSED(with(valid, "version", "1"), "must be an integer");
    CHECK_REFUSED(with(valid, "colour", 1), "unknown attribute 'colour'");
  }
}

TEST(attentions_arrays) {
  const Request valid = attention();
  CHECK_REFUSED(with(valid, "operands", "query key bias"), "must name 'value'");
  CHECK_REFUSED(with_operand(valid, 0, {kE4M3FN, {2, 3, 8}}), "query must be bf16");
  CHECK_REFUSED(with_operand(valid, 0, {kF32, {}}), "an axis for its depth");
  CHECK_REFUSED(with_operand(valid, 1, {kS32, {2, 1, 5, 8}}), "key must be FP8");
  CHECK_REFUSED(with_operand(valid, 1, {kF32, {2, 5, 8}}), "one axis more than the query");
  CHECK_REFUSED(with_operand(valid, 1, {kF32, {2, 2, 5, 8}}), "where the query has 3");
  CHECK_REFUSED(with_operand(valid, 1, {kF32, {2, 1, 5, 7}}), "8 in query and 7 in key");
  CHECK_REFUSED(with_operand(valid, 2, {kF32, {2, 1, 6, 4}}), "5 positions and value has 6");
  CHECK_REFUSED(with_operand(valid, 2, {kF32, {2, 1, 5, 3}}), "must have shape [2, 3, 3]");
  const Request short_key = with_operand(valid, 1, {kF32, {5, 8, 2}});
  CHECK_REFUSED(with(short_key, "key_axes", Shape{2, 3, 0}), "innermost axis of key");
  CHECK_REFUSED(with(short_key, "key_axes", Shape{2, 3}), "one entry for each axis");
  CHECK_REFUSED(with(short_key, "key_axes", Shape{2, 3, 3}), "named twice");
  CHECK_REFUSED(with(short_key, "key_axes", Shape{2, 3, 4}), "out of range");
  CHECK_REFUSED(with(valid, "key_block", Shape{1, 1, 1, 0}), "without key_scale");
  CHECK_REFUSED(with_role(valid, "key_scale", {kF32, {2, 1, 4, 1}}), "does not broadcast");
  CHECK_REFUSED(with_role(valid, "key_index", {kS32, {1}}), "int32 scalar");
  CHECK_REFUSED(with_role(valid, "bias", {kBool, {1, 1, 5}}), "a bias must be");
  CHECK_REFUSED(with_role(valid, "mask", {kF32, {1, 1, 5}}), "a mask must be");
  CHECK_REFUSED(with_role(valid, "mask", {kBool, {1, 1, 4}}), "does not broadcast");
  const Array result = valid.results[0];
  CHECK_ACCEPTED(with_arrays(valid, valid.operands, {result, {kF32, {2, 3}}}));
  CHECK_REFUSED(with_arrays(valid, valid.operands, {result, {kBF16, {2, 3}}}), "must be f32");
  CHECK_REFUSED(with_arrays(valid, valid.operands, {result, result}), "must have shape [2, 3]");
  CHECK_REFUSED(with_arrays(valid, valid.operands, {}), "expected 1 or 2 results");
}

TEST(attentions_pages) {
  const Request pool = with_operand(attention(), 1, {kF32, {7, 2, 1, 1, 8}});
  const auto paged = [&](const Array& table) { return with_role(pool, "key_pages", table); };
  const Request valid = paged({kS32, {2, 1, 5}});
  CHECK_ACCEPTED(valid);
  CHECK_ACCEPTED(with(valid, "key_stray", "nan"));
  CHECK_REFUSED(with(valid, "key_stray", "drop"), "must be clamp, zeros or nan");
  CHECK_REFUSED(with(valid, "value_stray", "nan"), "without value_pages");
  CHECK_REFUSED(with_operand(valid, 1, {kF32, {2, 1, 1, 8}}), "two axes more than the query");
  CHECK_REFUSED(with_operand(valid, 1, {kF32, {0, 2, 1, 1, 8}}), "has no page");
  CHECK_REFUSED(paged({kF32, {2, 1, 5}}), "must be int32");
  CHECK_REFUSED(paged({kS32, {}}), "as many axes as the query");
  CHECK_REFUSED(paged({kS32, {3, 1, 5}}), "does not broadcast");
  CHECK_REFUSED(paged({kS32, {2, 1, 4}}), "4 positions and value has 5");
}

TEST(attentions_programs) {
  const Request valid =
      with_role(with_role(attention(), "mask", {kS32, {1, 1, 5}}), "mask", {kBool, {1, 3, 1}});
  CHECK_ACCEPTED(with(valid, "scores", "mul c1; tanh; mul c0; where m1 c1;"));
  CHECK_ACCEPTED(with(valid, "scores", repeated("tanh;", kMaxScoreSteps)));
  CHECK_REFUSED(with(valid, "scores", repeated("tanh;", kMaxScoreSteps + 1)), "more than 16");
  CHECK_REFUSED(with(valid, "scores", "tanh; mul c1"), "must be positive");
  CHECK_ACCEPTED(with(valid, "scores", "min c0; max c1"));
  CHECK_REFUSED(with(valid, "scores", "exp"), "unknown op 'exp'");
  CHECK_REFUSED(with(valid, "scores", "add b0"), "cannot read 'b0'");
  CHECK_REFUSED(with(valid, "scores", "where m0 c0"), "must be a truth");
  CHECK_REFUSED(with(valid, "scores", "where m1"), "too few inputs");
  CHECK_REFUSED(with(valid, "scores", "tanh c0"), "too many inputs");
  CHECK_ACCEPTED(with(valid, "conditions", repeated("not m1;", kMaxConditionSteps)));
  CHECK_REFUSED(with(valid, "conditions", repeated("not m1;", kMaxConditionSteps + 1)),
                "more than");
  CHECK_REFUSED(with(valid, "conditions", "le m0 m1"), "must be an integer");
  CHECK_REFUSED(with(valid, "conditions", "abs v0"), "cannot read 'v0'");
  CHECK_REFUSED(with(valid, "conditions", "mul m0 m0"), "unknown op 'mul'");
}

TEST(writes) {
  CHECK_REFUSED(without(write(), "axes"), "'axes' is missing");
  CHECK_REFUSED(with(write(), "axes", Shape{3}), "out of range");
  CHECK_REFUSED(with(write(), "axes", Shape{2}), "do not fit axis 1");
  CHECK_REFUSED(with(write(), "axes", Shape{1, 2}), "one of size 2");
  CHECK_REFUSED(with_operand(write(), 0, {kBF16, {2, 8, 4}}), "the result must have shape");
  CHECK_REFUSED(with_operand(write(), 1, {kF16, {3, 2, 1, 4}}), "must be bf16, as the array is");
  CHECK_REFUSED(with_operand(write(), 1, {kBF16, {2, 1, 4}}), "one axis more");
  CHECK_REFUSED(with_operand(write(), 1, {kBF16, {3, 2, 10, 4}}), "do not fit axis 1");
  CHECK_REFUSED(with_operand(write(), 2, {kF32, {3, 2, 1, 1, 1}}), "must be int32");
  CHECK_REFUSED(with_operand(write(), 2, {kS32, {3, 2, 9, 1, 1}}), "cannot vary along axis 1");
}

TEST(the_limit_on_rank) {
  const Shape most(kMaxRank, 2), too_many(kMaxRank + 1, 2);
  CHECK_ACCEPTED(reduce(most));
  CHECK_ACCEPTED(quantize(most));
  CHECK_ACCEPTED(gemm(most, {2, 2}, most));
  CHECK_REFUSED(reduce(too_many), "past the limit");
  CHECK_REFUSED(quantize(too_many), "past the limit");
  CHECK_REFUSED(gemm(too_many, {2}, most), "past the limit");
  CHECK_REFUSED(with(gemm(most, most, {}), "epilogue", "absmax acc"), "past the limit");
}

TEST(the_limit_on_size) {
  constexpr int64_t kHuge = int64_t{1} << 28;
  CHECK_ACCEPTED(reduce({kHuge, kHuge}));
  CHECK_REFUSED(reduce({kHuge, kHuge, 2}), "too large");
  CHECK_REFUSED(quantize({0, INT64_MAX, INT64_MAX}), "too large");
  CHECK_ACCEPTED(with(gemm({kHuge, 0}, {kHuge, 0}, {}), "epilogue", "absmax acc"));
  CHECK_REFUSED(with(gemm({kHuge, 0}, {2 * kHuge, 0}, {}), "epilogue", "absmax acc"), "too large");
}

TEST(the_limits_of_the_epilogue) {
  const auto steps = [](int n) {
    return with(gemm(), "epilogue", repeated("neg acc;", n) + "out v0");
  };
  const auto constants = [](int n) { return with(gemm(), "constants", std::vector<float>(n)); };
  const auto sides = [](int n) {
    Request request = gemm();
    for (int i = 0; i < n; ++i) request = with_role(request, "side", {kF32});
    return request;
  };
  const auto results = [](int n) {
    Request request = with(gemm(), "epilogue", repeated("out acc;", n));
    request.results.resize(n, {kF32, {2, 4}});
    return request;
  };
  CHECK_ACCEPTED(steps(kMaxSteps));
  CHECK_ACCEPTED(constants(kMaxConstants));
  CHECK_ACCEPTED(sides(kMaxSides));
  CHECK_ACCEPTED(results(kMaxResults));
  CHECK_REFUSED(steps(kMaxSteps + 1), std::to_string(kMaxSteps) + " steps");
  CHECK_REFUSED(constants(kMaxConstants + 1), std::to_string(kMaxConstants) + " constants");
  CHECK_REFUSED(sides(kMaxSides + 1), std::to_string(kMaxSides) + " side operands");
  CHECK_REFUSED(results(kMaxResults + 1), "more than " + std::to_string(kMaxResults) + " results");
}

TEST(malformed_epilogues) {
  const char* const cases[][2] = {{"neg acc", "no 'out'"},
                                  {";", "no 'out'"},
                                  {"sin acc; out v0", "unknown epilogue step 'sin'"},
                                  {"add acc; out v0", "too few inputs"},
                                  {"out acc acc", "too many inputs"},
                                  {"neg v0; out v0", "not defined"},
                                  {"out s0", "not defined"},
                                  {"out c0", "not defined"},
                                  {"neg acc; out v", "not defined"},
                                  {"neg acc; out v-1", "not defined"},
                                  {"neg acc; out v256", "not defined"},
                                  {"neg acc; out v18446744073709551616", "not defined"},
                                  {"out acc; out acc", "has 2 results"},
                                  {"absmax acc", "must have shape []"}};
  for (const auto& [text, reason] : cases) CHECK_REFUSED(with(gemm(), "epilogue", text), reason);
}

TEST(malformed_products) {
  CHECK_REFUSED(gemm({2, 3}, {4, 5}), "contracting axes differ");
  CHECK_REFUSED(gemm({2, 3}, {4, 3}, {4, 2}), "must have shape [2, 4]");
  CHECK_REFUSED(without(gemm(), "rhs_contracting"), "is missing");
  CHECK_REFUSED(with(gemm(), "lhs_contracting", Shape{2}), "out of range");
  CHECK_REFUSED(with(gemm(), "lhs_contracting", Shape{-1}), "out of range");
  CHECK_REFUSED(with(gemm(), "lhs_contracting", Shape{1, 0}), "adjacent");
  CHECK_REFUSED(with(gemm(), "lhs_batch", Shape{1}), "named twice");
  CHECK_REFUSED(with(gemm(), "lhs_batch", Shape{0}), "differ in length");
  CHECK_REFUSED(with(with(gemm(), "lhs_batch", Shape{0}), "rhs_batch", Shape{0}), "differ in size");
  CHECK_REFUSED(with(gemm(), "precision", "BEST"), "unknown precision");
  CHECK_REFUSED(with(gemm(), "operands", "lhs"), "names 1 operands");
  CHECK_REFUSED(with(gemm(), "operands", "lhs rhs side"), "more than the 2");
  CHECK_REFUSED(with(gemm(), "operands", "lhs lhs"), "twice");
  CHECK_REFUSED(with(gemm(), "operands", "lhs side"), "must name both");
  CHECK_REFUSED(with_arrays(gemm(), {{kS32, {2, 3}}, {kE5M2, {4, 3}}}, {{kF32, {2, 4}}}), "int32");
  CHECK_REFUSED(with_arrays(gemm(), gemm().operands, {{kE8M0, {2, 4}}}), "not e8m0");
}

TEST(malformed_scales_sides_groups_and_stacks) {
  const Request scaled = with_role(gemm(), "lhs_scale", {kF32, {2, 2}});
  CHECK_ACCEPTED(with(scaled, "lhs_block", Shape{1, 2}));
  CHECK_REFUSED(scaled, "does not broadcast");
  CHECK_REFUSED(with(scaled, "lhs_block", Shape{1, 3}), "does not fit");
  CHECK_REFUSED(with(scaled, "lhs_block", Shape{1, -2}), "negative");
  CHECK_REFUSED(with(scaled, "lhs_block", Shape{2}), "one entry for each axis");
  CHECK_REFUSED(with(gemm(), "lhs_block", Shape{1, 2}), "without lhs_scale");
  CHECK_REFUSED(with_role(gemm(), "lhs_scale", {kF32, {2}}), "must have the rank");
  CHECK_REFUSED(with_role(gemm(), "lhs_scale", {kE5M2, {1, 1}}), "not e5m2");
  CHECK_REFUSED(with_role(gemm(), "bias", {kF32}), "unknown role");
  CHECK_REFUSED(with_role(gemm(), "side", {kF32, {2}}), "does not broadcast");
  CHECK_REFUSED(with_role(gemm(), "side", {kF32, {1, 2, 4}}), "does not broadcast");
  CHECK_REFUSED(with_role(gemm(), "side", {kS32}), "not int32");

  const Request groups = gemm({2, 3}, {5, 4, 3});
  CHECK_ACCEPTED(with_role(groups, "group_sizes", {kS32, {5}}));
  CHECK_REFUSED(with_role(groups, "group_sizes", {kS32, {4}}), "int32 of shape [5]");
  CHECK_REFUSED(with_role(gemm(), "group_sizes", {kS32, {4}}), "rank-3 rhs");
  CHECK_REFUSED(with_role(gemm(), "rhs_index", {kS32, {1}}), "int32 scalar");
  CHECK_REFUSED(with_role(gemm({2, 3}, {0, 4, 3}), "rhs_index", {kS32}), "needs a stack");
}

TEST(malformed_reductions) {
  CHECK_REFUSED(without(reduce(), "op"), "'op' is missing");
  CHECK_REFUSED(without(reduce(), "block"), "'block' is missing");
  CHECK_REFUSED(with(reduce(), "op", "mean"), "unknown op");
  CHECK_REFUSED(with(reduce(), "op", "minmax"), "expected 2 results");
  CHECK_REFUSED(with(reduce(), "op", "sum"), "must be f32");
  CHECK_REFUSED(with(reduce(), "block", Shape{1, 0}), "does not fit");
  CHECK_REFUSED(reduce({2, 0}), "no identity");
  CHECK_REFUSED(reduce({2, -1}), "negative size");
  CHECK_REFUSED(with_arrays(reduce(), {}, reduce().results), "expected 1 operand");
  CHECK_REFUSED(with_arrays(reduce(), {{kF32, {2, 3}}}, {{kF32, {1, 1}}}), "not f32");
}

TEST(malformed_conversions) {
  const Array wide{kF32, {2, 3}}, codes{kE4M3FN, {2, 3}}, scale{kF32, {1, 1}};
  const Request widen = with_arrays(quantize(), {codes}, {wide});
  CHECK_ACCEPTED(widen);
  CHECK_REFUSED(with(widen, "block", Shape{0, 0}), "without a scale");
  CHECK_REFUSED(with(quantize(), "transposed", 1), "must have shape [3, 2]");
  CHECK_REFUSED(with(quantize(), "transposed", 2), "must be 0 or 1");
  CHECK_REFUSED(with(quantize({3}), "transposed", 1), "at least two axes");
  CHECK_REFUSED(with(quantize(), "clips", 1), "by a given scale");
  CHECK_REFUSED(with_arrays(quantize(), {wide}, {codes}), "needs a scale");
  CHECK_REFUSED(with_arrays(quantize(), {codes}, {wide, scale}), "one result");
  CHECK_REFUSED(with_arrays(quantize(), {wide, scale}, {wide}), "FP8 on the other");
  CHECK_REFUSED(with_arrays(quantize(), {wide, scale}, {codes, scale}), "expected an array");
  CHECK_REFUSED(with_arrays(quantize(), {codes, {kOther, {1, 1}}}, {wide}), "the scale must be");
}

}  // namespace
}  // namespace jax_fp8::test
