#include "score_program.h"

#include <algorithm>
#include <charconv>

namespace jax_fp8 {
namespace {

enum class Kind : uint8_t { kInteger, kTruth };

struct ConditionInfo {
  std::string_view name;
  int arity;
  Kind input, result;
};

// In the order of ConditionOp.
constexpr ConditionInfo kConditions[] = {
    {"add", 2, Kind::kInteger, Kind::kInteger}, {"sub", 2, Kind::kInteger, Kind::kInteger},
    {"abs", 1, Kind::kInteger, Kind::kInteger}, {"lt", 2, Kind::kInteger, Kind::kTruth},
    {"le", 2, Kind::kInteger, Kind::kTruth},    {"eq", 2, Kind::kInteger, Kind::kTruth},
    {"ne", 2, Kind::kInteger, Kind::kTruth},    {"and", 2, Kind::kTruth, Kind::kTruth},
    {"or", 2, Kind::kTruth, Kind::kTruth},      {"not", 1, Kind::kTruth, Kind::kTruth}};

class Reader {
 public:
  Reader(const Call& call, std::span<const DType> masks, int biases)
      : constants_(call.floats("constants").value_or(Floats())),
        masks_(masks.size()),
        biases_(biases) {
    for (DType dtype : masks)
      kinds_.push_back(dtype == DType::kBool ? Kind::kTruth : Kind::kInteger);
    for_each_step(call.text("conditions").value_or(""), &Reader::read_condition);
    for_each_step(call.text("scores").value_or(""), &Reader::read_score_step);
  }

  ScoreProgram program;

 private:
  void for_each_step(std::string_view text, void (Reader::*read)(std::string_view)) {
    while (!(step_ = take_token(text, ";")).empty()) {
      rest_ = step_;
      const std::string_view name = take_token(rest_);
      if (name.empty()) continue;
      (this->*read)(name);
      require(take_token(rest_).empty(), "step '", step_, "' has too many inputs");
    }
  }

  void read_condition(std::string_view name) {
    const auto* info = std::ranges::find(kConditions, name, &ConditionInfo::name);
    require(info != std::end(kConditions), "unknown op '", name, "' in 'conditions'");
    require(program.conditions.size() < kMaxConditionSteps, "'conditions' has more than ",
            kMaxConditionSteps, " steps");
    const int a = value(info->input), b = info->arity == 2 ? value(info->input) : a;
    program.conditions.push_back({static_cast<ConditionOp>(info - kConditions), a, b});
    kinds_.push_back(info->result);
  }

  void read_score_step(std::string_view name) {
    require(program.steps.size() < kMaxScoreSteps, "'scores' has more than ", kMaxScoreSteps,
            " steps");
    if (name == "mul") {
      const float factor = constant();
      if (program.steps.empty()) return void(program.scale *= factor);
      require(factor > 0 && factor < kInfinity, "step '", step_, "' multiplies by ", factor,
              "; after any other step the factor must be positive and finite");
      program.steps.push_back({ScoreOp::kMul, 0, factor});
    } else if (name == "tanh" || name == "round_f16") {
      program.steps.push_back({name == "tanh" ? ScoreOp::kTanh : ScoreOp::kRoundF16});
    } else if (name == "min" || name == "max") {
      const float limit = constant();
      require(limit == limit, "step '", step_, "' has a limit of NaN");
      program.steps.push_back({name == "min" ? ScoreOp::kMin : ScoreOp::kMax, 0, limit});
    } else if (name == "add") {
      program.steps.push_back({ScoreOp::kAdd, number(take_token(rest_), 'b', biases_)});
    } else {
      require(name == "where" || name == "penalty", "unknown op '", name, "' in 'scores'");
      const int condition = value(Kind::kTruth);
      program.steps.push_back(
          {name == "where" ? ScoreOp::kWhere : ScoreOp::kPenalty, condition, constant()});
    }
  }

  float constant() { return constants_[number(take_token(rest_), 'c', constants_.size())]; }

  int value(Kind wanted) {
    const std::string_view token = take_token(rest_);
    const int index = token.starts_with('m')
                          ? number(token, 'm', masks_)
                          : masks_ + number(token, 'v', program.conditions.size());
    require(kinds_[index] == wanted, "'", token, "' in step '", step_, "' must be ",
            wanted == Kind::kTruth ? "a truth" : "an integer");
    return index;
  }

  // The n of a name such as "c3".
  int number(std::string_view token, char prefix, int64_t count) const {
    require(!token.empty(), "step '", step_, "' has too few inputs");
    int n = -1;
    const auto [end, error] = std::from_chars(token.data() + 1, token.data() + token.size(), n);
    const bool is_name = token[0] == prefix && end == token.data() + token.size();
    require(is_name && n >= 0 && n < count, "step '", step_, "' cannot read '", token,
            "'; there are ", count, " inputs that begin with ", prefix);
    return n;
  }

  const Floats constants_;
  const int masks_, biases_;
  std::vector<Kind> kinds_;
  std::string_view step_, rest_;
};

}  // namespace

ScoreProgram read_score_program(const Call& call, std::span<const DType> masks, int biases) {
  return Reader(call, masks, biases).program;
}

}  // namespace jax_fp8
