#include "rows_problem.h"

#include <algorithm>
#include <charconv>

namespace jax_fp8 {
namespace {

int64_t parse_column(std::string_view token) {
  int64_t column = 0;
  const auto [rest, error] = std::from_chars(token.data(), token.data() + token.size(), column);
  require(error == std::errc() && rest == token.data() + token.size(),
          "step 'slice' needs two whole numbers after its input");
  return column;
}

void parse_statement(std::string_view statement, RowsProblem& p) {
  const std::string_view name = take_token(statement);
  if (name.empty()) return;
  Epilogue::Step step{};
  const auto read_input = [&](int i) {
    step.inputs[i] = parse_value(take_token(statement), name, p.program);
    require(step.inputs[i] != 0, "step '", name, "' reads 'acc', but there is no product");
    return p.widths[step.inputs[i]];
  };
  RowsProblem::Step own{RowOp::kElementwise};
  int64_t width = read_input(0);
  if (name == "sum") {
    own = {RowOp::kSum};
    width = 1;
  } else if (name == "join") {
    own = {RowOp::kJoin};
    width += read_input(1);
  } else if (name == "slice") {
    own = {RowOp::kSlice, parse_column(take_token(statement))};
    const int64_t end = parse_column(take_token(statement));
    require(own.start >= 0 && own.start < end && end <= width, "a row of ", width,
            " has no slice from ", own.start, " to ", end);
    width = end - own.start;
  } else if (name != "out") {
    const OpInfo& info = op_named(name);
    step.op = info.op;
    for (int i = 1; i < info.arity; ++i) {
      const int64_t other = read_input(i);
      require(other == width || other == 1 || width == 1, "step '", name, "' has rows of ", width,
              " and of ", other);
      width = std::max(width, other);
    }
  }
  require(take_token(statement).empty(), "step '", name, "' has too many inputs");
  if (name == "out") return p.program.results.push_back({step.inputs[0], false});
  require(p.steps.size() < kMaxSteps, "the program has more than ", kMaxSteps, " steps");
  require(width <= kMaxRowWidth, "a row of ", width, " is past the limit of ", kMaxRowWidth);
  p.program.steps.push_back(step);
  p.steps.push_back(own);
  p.widths.push_back(width);
}

void add_operand(const Buffer& operand, Ints shape, RowsProblem& p) {
  const size_t number = p.operands.size();
  require(is_wide(operand.dtype), "operand ", number, " must be bf16, f16 or f32, not ",
          name_of(operand.dtype));
  const auto fits = [](int64_t full, int64_t own) { return own == 1 || own == full; };
  require(operand.dims.size() == shape.size() &&
              std::equal(shape.begin(), shape.end() - 1, operand.dims.begin(), fits),
          "the rows of operand ", number, " of shape ", List{operand.dims},
          " do not broadcast to those of the result's shape ", List{shape});
  const int64_t width = operand.dims.back();
  require(width >= 1 && width <= kMaxRowWidth, "operand ", number, " must have rows of 1 to ",
          kMaxRowWidth, ", not ", width);
  MappedArray array{operand.dtype, operand.data, {}, {}, {}};
  for (int axis = 0; axis + 1 < operand.rank(); ++axis) {
    array.rows.append(shape[axis], 1, operand.dims[axis] == 1 ? 0 : operand.stride(axis));
  }
  array.cols.append(width, 1, 1);
  p.operands.push_back(array);
  p.widths.push_back(width);
}

}  // namespace

RowsProblem describe_rows(const Call& call) {
  call.check_envelope({"program", "constants"});
  require(call.results.size() == 1, "expected 1 result, not ", call.results.size());
  const Buffer& result = call.results[0];
  require(is_wide(result.dtype) && result.rank() > 0,
          "the result must be bf16, f16 or f32, with at least one axis");
  RowsProblem p;
  p.result_dtype = result.dtype;
  p.result = result.data;
  for (int axis = 0; axis + 1 < result.rank(); ++axis) p.rows *= result.dims[axis];
  p.program = empty_program(call.operands.size(), call.floats("constants").value_or(Floats()));
  p.widths.push_back(1);  // Where a product would be.
  for (const Buffer& operand : call.operands) add_operand(operand, result.dims, p);
  p.widths.resize(p.program.first_step(), 1);

  std::string_view text = call.text("program").value_or("");
  while (!text.empty()) parse_statement(take_token(text, ";\n"), p);
  require(p.program.results.size() == 1, "the program must have one 'out'");
  const int64_t width = p.widths[p.program.results[0].value];
  require(width == result.dims.back(), "the program gives rows of ", width,
          ", but the result has shape ", List{result.dims});
  return p;
}

}  // namespace jax_fp8
