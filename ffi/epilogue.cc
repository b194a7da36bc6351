#include "epilogue.h"

#include <algorithm>
#include <charconv>

namespace jax_fp8 {
namespace {

constexpr OpInfo kOps[] = {
#define X(op, name, arity) {Op::op, name, arity},
    JAX_FP8_EPILOGUE_OPS(X)
#undef X
};

void parse_statement(std::string_view statement, Epilogue& program) {
  const std::string_view name = take_token(statement);
  if (name.empty()) return;
  const auto next_value = [&] { return parse_value(take_token(statement), name, program); };
  if (name == "out" || name == "absmax") {
    require(program.results.size() < kMaxResults, "the epilogue has more than ", kMaxResults,
            " results");
    program.results.push_back({next_value(), name == "absmax"});
  } else {
    const OpInfo& info = op_named(name);
    require(program.steps.size() < kMaxSteps, "the epilogue has more than ", kMaxSteps, " steps");
    Epilogue::Step step{info.op, {}};
    for (int i = 0; i < info.arity; ++i) step.inputs[i] = next_value();
    program.steps.push_back(step);
  }
  require(take_token(statement).empty(), "epilogue step '", name, "' has too many inputs");
}

}  // namespace

const OpInfo& op_named(std::string_view name) {
  const OpInfo* info = std::ranges::find(kOps, name, &OpInfo::name);
  require(info != std::end(kOps), "unknown epilogue step '", name, "'");
  return *info;
}

uint8_t parse_value(std::string_view token, std::string_view op, const Epilogue& program) {
  require(!token.empty(), "epilogue step '", op, "' has too few inputs");
  if (token == "acc") return 0;
  size_t index = 0;
  const char* end = token.data() + token.size();
  const auto [rest, error] = std::from_chars(token.data() + 1, end, index);
  if (error == std::errc() && rest == end) {
    if (token[0] == 's' && index < static_cast<size_t>(program.sides)) return 1 + index;
    if (token[0] == 'c' && index < program.constants.size()) {
      return program.first_constant() + index;
    }
    if (token[0] == 'v' && index < program.steps.size()) return program.first_step() + index;
  }
  refuse("epilogue step '", op, "' reads '", token, "', which is not defined: there are ",
         program.sides, " sides, ", program.constants.size(), " constants and ",
         program.steps.size(), " earlier steps");
}

Epilogue empty_program(int sides, Floats constants) {
  require(sides <= kMaxSides, "the epilogue has more than ", kMaxSides, " side operands");
  require(constants.size() <= kMaxConstants, "the epilogue has more than ", kMaxConstants,
          " constants");
  return {sides, {constants.begin(), constants.end()}, {}, {}};
}

Epilogue parse_epilogue(std::string_view text, int sides, Floats constants) {
  Epilogue program = empty_program(sides, constants);
  if (text.empty()) program.results.push_back({0, false});
  while (!text.empty()) parse_statement(take_token(text, ";\n"), program);
  require(!program.results.empty(), "the epilogue has no 'out' or 'absmax'");
  return program;
}

}  // namespace jax_fp8
