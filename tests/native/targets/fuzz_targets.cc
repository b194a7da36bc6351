// The libFuzzer harness. It starts from a valid call, so that each mutation reaches deep: that
// call must match its oracle, and once damaged it must be refused or run within its buffers.
#include <cstdio>
#include <cstdlib>

#include "epilogue.h"
#include "targets/random_cases.h"

namespace jax_fp8::test {
namespace {

int64_t choose_integer(Choices& choices) {
  if (!choices.flag()) return choices.below(16);
  return choices.one_of<int64_t>({-1, 32, 33, 128, 1000, 1 << 28, int64_t{1} << 31,
                                  int64_t{1} << 32, int64_t{1} << 56, INT64_MAX, INT64_MIN});
}

template <typename T>
void damage_list(Choices& choices, std::vector<T>& list, const T& item) {
  const auto at = list.begin() + choices.below(list.size() + 1);
  if (at == list.end() || choices.below(4) == 3) {
    list.insert(at, item);
  } else if (choices.below(4) == 3) {
    list.erase(at);
  } else {
    *at = item;
  }
}

void damage_attribute(Choices& choices, Request& request) {
  const std::string name = choices.one_of({"epilogue",        "operands",   "lhs_contracting",
                                           "rhs_contracting", "lhs_batch",  "rhs_batch",
                                           "lhs_block",       "rhs_block",  "precision",
                                           "constants",       "op",         "block",
                                           "second_block",    "transposed", "clips",
                                           "key_axes",        "value_axes", "key_block",
                                           "value_block",     "key_stray",  "value_stray",
                                           "conditions",      "scores",     "axes",
                                           "bf16_weights",    "version",    "other"});
  Request::Value& value = request.attributes[name];
  switch (choices.below(7)) {
    case 0:
      if (!std::holds_alternative<Shape>(value)) value = Shape();
      return damage_list(choices, std::get<Shape>(value), choose_integer(choices));
    case 1:
      return void(value = std::string(choices.take(choices.below(256))));
    case 2:
      return void(value = choose_integer(choices));
    case 3:
      return void(value = std::vector<float>(choices.below(kMaxConstants + 2), 0.5f));
    case 4:
      return void(value = Shape());
    case 5:
      return void(value = std::monostate());
    default:
      request.attributes.erase(name);
  }
}

// Changes a size wherever it appears, which often leaves the call valid.
void replace_size(Request& request, int64_t from, int64_t to) {
  for (auto* arrays : {&request.operands, &request.results}) {
    for (Array& array : *arrays) {
      for (int64_t& size : array.dims) size = size == from ? to : size;
    }
  }
}

void damage(Choices& choices, Request& request) {
  std::vector<Array>& arrays = choices.flag() ? request.results : request.operands;
  if (arrays.empty()) return arrays.push_back({kF32});
  Array& array = arrays[choices.below(arrays.size())];
  switch (choices.below(5)) {
    case 0:
      return damage_attribute(choices, request);
    case 1:
      return damage_list(choices, array.dims, choose_integer(choices));
    case 2:
      return void(array.dtype = static_cast<DType>(choices.below(static_cast<int>(kOther) + 1)));
    case 3:
      return damage_list(choices, arrays, Array(array));
    default:
      if (array.dims.empty()) return;
      const int64_t size = array.dims[choices.below(array.dims.size())];
      replace_size(request, size, choose_integer(choices));
  }
}

// The elements of an array; with `skip_empty_axes`, of the axes that are not empty.
double extent(const Array& array, bool skip_empty_axes) {
  double elements = 1;
  for (const int64_t size : array.dims) elements *= size == 0 && skip_empty_axes ? 1 : size;
  return elements;
}

bool is_small(const Request& request) {
  bool writes_an_array = false;
  for (const Array& result : request.results) writes_an_array |= !result.dims.empty();
  // With only an absmax as its result, no buffer's size bounds a product's work.
  const bool unbounded = request.target == Target::kGemm && !writes_an_array;
  double all = 1;
  for (auto* arrays : {&request.operands, &request.results}) {
    for (const Array& array : *arrays) {
      if (extent(array, false) > 1 << 15) return false;
      all *= extent(array, true);
    }
  }
  return !unbounded || all <= 1 << 20;
}

void run_if_valid(Request request, const Level& level) {
  if (!refusal(request).empty() || !is_small(request)) return;
  for (Array& array : request.operands) {
    array = random_array(array.dtype, array.dims, Values::kAnyCode);
  }
  run(request.with_fresh_results(), level);
}

void fuzz_call(const auto& valid, Choices& choices, const Level& level) {
  const int64_t damages = choices.below(6);
  if (damages == 0) return void(check(valid, level));
  Request request = valid.request();
  for (int64_t i = 0; i < damages; ++i) damage(choices, request);
  run_if_valid(request, level);
}

// Whatever the decoder accepts reads only values that exist by then, and runs.
void fuzz_epilogue(Choices& choices, const Level& level) {
  Product product = random_product({2, 5, 1});
  product.sides.resize(choices.below(kMaxSides + 2), product.lhs.data);
  product.constants.resize(choices.below(kMaxConstants + 2), 0.5);
  product.epilogue = choices.take(std::string::npos);
  // An exact copy, so that reading past the text's end is a finding.
  const std::vector<char> text(product.epilogue.begin(), product.epilogue.end());
  Epilogue program;
  try {
    program = parse_epilogue({text.data(), text.size()}, product.sides.size(), product.constants);
  } catch (const std::invalid_argument&) {
    return;
  }
  int values = program.first_step();
  for (const Epilogue::Step& step : program.steps) {
    for (const int input : step.inputs) CHECK(input < values);
    ++values;
  }
  CHECK(values <= kMaxValues && program.results.size() <= kMaxResults);
  product.outputs.clear();
  for (const Epilogue::Result& result : program.results) {
    CHECK(result.value < values);
    product.outputs.push_back({.absmax = result.absmax});
  }
  run(product.request(), level);
}

void fuzz(Choices choices) {
  reseed(0);
  guard = choices.one_of({Guard::kAfter, Guard::kBefore});
  const Level* level = &cpu::levels()[choices.below(cpu::levels().size())];
  if (!level->usable()) level = &cpu::current_level();
  switch (choices.below(6)) {
    case 0:
      return fuzz_call(choose_product(choices), choices, *level);
    case 1:
      return fuzz_call(choose_reduce(choices), choices, *level);
    case 2:
      return fuzz_call(choose_conversion(choices), choices, *level);
    case 3:
      return fuzz_call(choose_attention(choices), choices, *level);
    case 4:
      return fuzz_call(choose_write(choices), choices, *level);
    default:
      return fuzz_epilogue(choices, *level);
  }
}

}  // namespace
}  // namespace jax_fp8::test

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  using namespace jax_fp8::test;
  try {
    fuzz(Choices({bytes, size}));
  } catch (const Failure& failure) {
    std::fprintf(stderr, "%s\n", failure.message.c_str());
    std::abort();
  }
  return 0;
}
