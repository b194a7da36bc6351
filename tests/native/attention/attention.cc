#include "attention/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace jax_fp8::test {
namespace {

// An array that has the scores' axes, each whole or of size 1.
double side_at(const Array& side, const Shape& at) {
  int64_t index = 0;
  for (size_t i = 0; i < at.size(); ++i) index = index * side.dims[i] + at[i] % side.dims[i];
  return side.dtype == kS32 ? static_cast<int32_t>(side.code(index)) : side.get(index);
}

Shape own_dims(const Stored& x) {
  return {x.data.dims.begin() + x.index.present(), x.data.dims.end()};
}

// A pool's axis is -1.
int64_t stored_size(const Stored& x, int64_t axis) {
  const auto found = std::ranges::find(x.axes, axis + x.pages.present());
  return found == x.axes.end() ? 1 : own_dims(x)[found - x.axes.begin()];
}

// Of the vectors that are read, through any table.
int64_t size_along(const Stored& x, int64_t axis) {
  const int64_t size = stored_size(x, axis), position = std::ssize(x.pages.dims) - 1;
  if (!x.pages.present() || axis > position) return size;
  return axis == position ? size * x.pages.dims[axis] : std::max(size, x.pages.dims[axis]);
}

// `at` has each logical axis, a pool's included.
double element_at(const Stored& x, const Shape& dims, const Shape& at) {
  int64_t scale = 0, index = 0;
  if (x.index.present()) index = std::clamp<int64_t>(side_at(x.index, {}), 0, x.data.dims[0] - 1);
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    const int64_t own = at[x.axes[axis]] % dims[axis];
    index = index * dims[axis] + own;
    if (x.scale.present())
      scale = scale * x.scale.dims[axis] + (x.block[axis] ? own / x.block[axis] : 0);
  }
  return x.data.get(index) * (x.scale.present() ? x.scale.get(scale) : 1);
}

// The vectors of one head, as [position][depth].
std::vector<double> vectors_at(const Stored& x, const Shape& head) {
  const Shape dims = own_dims(x);
  const int64_t position = head.size(), depth = size_along(x, position + 1);
  std::vector<double> values;
  for (int64_t s = 0; s < size_along(x, position); ++s) {
    Shape at = head;
    at.push_back(s);
    bool is_filled = false;
    if (x.pages.present()) {
      at.back() = s / stored_size(x, position);
      const int64_t entry = side_at(x.pages, at);
      at.back() = s % stored_size(x, position);
      at.insert(at.begin(), std::clamp<int64_t>(entry, 0, stored_size(x, -1) - 1));
      is_filled = at[0] != entry && x.stray != "clamp";
    }
    for (at.push_back(0); at.back() < depth; ++at.back())
      values.push_back(!is_filled ? element_at(x, dims, at) : x.stray == "zeros" ? 0 : NAN);
  }
  return values;
}

struct Statement {
  std::string op;
  std::vector<std::pair<char, int>> inputs = {};
};

std::vector<Statement> parse(std::string_view text) {
  std::vector<Statement> statements;
  for (std::string_view rest; !(rest = take_token(text, ";")).empty();) {
    Statement statement{std::string(take_token(rest))};
    for (std::string_view name; !(name = take_token(rest)).empty();)
      statement.inputs.emplace_back(name[0], std::stoi(std::string(name.substr(1))));
    if (!statement.op.empty()) statements.push_back(statement);
  }
  return statements;
}

class ScoreOracle {
 public:
  explicit ScoreOracle(const Attend& attend)
      : attend_(attend), conditions_(parse(attend.conditions)), steps_(parse(attend.scores)) {}

  double operator()(double x, const Shape& at) {
    values_.clear();
    const auto read = [&](std::pair<char, int> name) -> double {
      const auto [kind, n] = name;
      if (kind == 'c') return attend_.constants[n];
      return kind == 'v' ? values_[n]
                         : side_at((kind == 'm' ? attend_.masks : attend_.biases)[n], at);
    };
    for (const auto& [op, inputs] : conditions_) {
      const int64_t a = read(inputs.front()), b = read(inputs.back());
      values_.push_back(op == "add"   ? a + b
                        : op == "sub" ? a - b
                        : op == "abs" ? std::abs(a)
                        : op == "lt"  ? a < b
                        : op == "le"  ? a <= b
                        : op == "eq"  ? a == b
                        : op == "ne"  ? a != b
                        : op == "and" ? a && b
                        : op == "or"  ? a || b
                                      : !a);
    }
    for (const auto& [op, inputs] : steps_) {
      if (op == "tanh") x = std::tanh(x);
      if (op == "mul") x *= read(inputs[0]);
      if (op == "min") x = std::min(x, read(inputs[0]));
      if (op == "max") x = std::max(x, read(inputs[0]));
      if (op == "add") x += read(inputs[0]);
      if (op == "where" && !read(inputs[0])) x = read(inputs[1]);
      if (op == "penalty" && !read(inputs[0])) x += read(inputs[1]);
    }
    return x;
  }

 private:
  const Attend& attend_;
  const std::vector<Statement> conditions_, steps_;
  std::vector<int32_t> values_;
};

}  // namespace

void Stored::add_scale(DType dtype, const Shape& sizes) {
  block = sizes;
  scale = random_array(dtype, grid_of(own_dims(*this), block), Values::kPowers);
}

Stored random_vectors(DType dtype, const Shape& shape, const Shape& axes, int64_t stack) {
  Shape dims(stack ? 1 : 0, stack);
  for (const int64_t axis : axes) dims.push_back(shape[axis]);
  Stored stored{random_array(dtype, dims, Values::kReal), axes};
  if (stack) stored.index = array_of(kS32, {}, {any_of({-1., 0., 1., 9.})});
  return stored;
}

Attend random_attention(const Sizes& n, DType dtype, bool along_depth) {
  const Shape axes = along_depth ? Shape{3, 0, 4} : Shape{0, 4, 3};
  Attend attend{random_array(kF32, {n.kv_heads, n.rows, n.group, n.depth}, Values::kReal),
                random_vectors(dtype, {n.kv_heads, 1, 1, n.length, n.depth}, axes),
                random_vectors(dtype, {n.kv_heads, 1, 1, n.length, n.value_depth}, axes)};
  for (Stored* each : {&attend.key, &attend.value}) {
    if (is_fp8(dtype)) each->add_scale(kF32, along_depth ? Shape{1, 1, 0} : Shape{1, 0, 1});
  }
  return attend;
}

Stored paged_vectors(DType dtype, const Sizes& n, int64_t pool, const Shape& axes,
                     const std::vector<double>& entries) {
  const int64_t count = entries.size();
  Stored stored = random_vectors(dtype, {pool, n.kv_heads, 1, 1, n.length / count, n.depth}, axes);
  stored.pages = array_of(kS32, {1, 1, 1, count}, entries);
  Shape block;
  for (const int64_t axis : axes) block.push_back(axis != 5);
  if (is_fp8(dtype)) stored.add_scale(kF32, block);
  return stored;
}

void Attend::add_step(const std::string& step, float constant) {
  scores += "; " + step + " c" + std::to_string(constants.size());
  constants.push_back(constant);
}

void add_window(Attend& attend, int32_t first, int32_t last, float fill) {
  const auto counting = [](const Shape& dims, double start) {
    std::vector<double> values(Buffer{kS32, nullptr, dims}.size());
    std::iota(values.begin(), values.end(), start);
    return array_of(kS32, dims, values);
  };
  const Shape rows = {1, attend.query.dims[1], 1, 1};
  attend.masks = {counting({1, 1, 1, size_along(attend.key, 3)}, 0), counting(rows, first),
                  counting(rows, last)};
  attend.conditions = "le m1 m0; le m0 m2; and v0 v1";
  attend.add_step("where v2", fill);
}

Request Attend::request() const {
  Request request{Target::kAttention, {query}};
  std::string roles = "query";
  const auto add = [&](const std::string& role, const Array& array) {
    if (!array.present()) return;
    roles += " " + role;
    request.operands.push_back(array);
  };
  for (const auto& [name, x] : {std::pair<std::string, Stored>{"key", key}, {"value", value}}) {
    add(name, x.data);
    add(name + "_scale", x.scale);
    add(name + "_index", x.index);
    add(name + "_pages", x.pages);
    if (x.pages.present()) request.attributes[name + "_stray"] = x.stray;
    request.attributes[name + "_axes"] = x.axes;
    if (x.scale.present()) request.attributes[name + "_block"] = x.block;
  }
  for (const Array& bias : biases) add("bias", bias);
  for (const Array& mask : masks) add("mask", mask);
  request.attributes["operands"] = roles;
  request.attributes["conditions"] = conditions;
  request.attributes["scores"] = scores;
  request.attributes["constants"] = constants;
  if (bf16_weights) request.attributes["bf16_weights"] = 1;
  Shape dims = query.dims;
  dims.back() = size_along(value, dims.size());
  request.results = {allocate(result, dims)};
  dims.pop_back();
  if (gives_logsumexp) request.results.push_back(allocate(kF32, dims));
  return request;
}

Launches check(const Attend& attend, const Level& level) {
  const Request request = attend.request();
  const Launches launches = run(request, level);
  const Array& result = request.results[0];
  const int64_t rank = result.dims.size(), depth = attend.query.dims.back();
  const int64_t length = size_along(attend.key, rank - 1), value_depth = result.dims.back();
  ScoreOracle score_of(attend);
  Shape head = {-1};
  std::vector<double> keys, values;
  for (int64_t row = 0; row < result.size() / value_depth; ++row) {
    Shape at(rank), own_head(rank - 1);
    for (int64_t axis = rank - 2, rest = row; axis >= 0; rest /= result.dims[axis--]) {
      at[axis] = rest % result.dims[axis];
      if (size_along(attend.key, axis) * size_along(attend.value, axis) > 1)
        own_head[axis] = at[axis];
    }
    if (own_head != head) {
      head = own_head;
      keys = vectors_at(attend.key, head);
      values = vectors_at(attend.value, head);
    }

    std::vector<double> scores(length);
    double top = -INFINITY, size = 0, sum = 0;
    for (int64_t s = 0; s < length; ++s) {
      double product = 0, magnitude = 0;
      for (int64_t d = 0; d < depth; ++d) {
        const double term = attend.query.get(row * depth + d) * keys[s * depth + d];
        product += term;
        magnitude += std::abs(term * attend.constants[0]);
      }
      at.back() = s;
      top = std::max(top, scores[s] = score_of(product, at));
      size = std::max(size, magnitude);
    }
    for (double& score : scores) sum += score = std::exp(score - top);
    // An error in a score is a relative error in its weight. A fill that swallows a score has none.
    const double in_score = 4 * size + (std::abs(top) < 1e20 ? 4 * std::abs(top) : 0);
    const double error = relative_error(16 + std::sqrt(length + depth)) * (1 + in_score);
    const auto expect = [&](double got, double expected, double bound, const char* what) {
      CHECK(std::abs(got - expected) <= bound || identical(got, expected), what, " of row ", row,
            " is ", got, ", not ", expected, " within ", bound, ", in ", request);
    };
    for (int64_t e = 0; e < value_depth; ++e) {
      double mixed = 0, magnitude = 0;
      for (int64_t s = 0; s < length; ++s) {
        mixed += scores[s] / sum * values[s * value_depth + e];
        magnitude += scores[s] / sum * std::abs(values[s * value_depth + e]);
      }
      const double rounding = attend.result == kF32 ? 0 : attend.result == kF16 ? 0x1p-11 : 0x1p-8;
      const double in_weights = launches == just(Kernel::kAttentionBf16) ? 0x1p-8 : 0;
      expect(result.get(row * value_depth + e), mixed, (error + in_weights + rounding) * magnitude,
             "an element");
    }
    if (!attend.gives_logsumexp) continue;
    const double expected = top == -INFINITY ? top : top + std::log(sum);
    expect(request.results[1].get(row), expected, error + 0x1p-23 * std::abs(top), "the logsumexp");
  }
  return launches;
}

}  // namespace jax_fp8::test
