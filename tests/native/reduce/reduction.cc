#include "reduce/reduction.h"

#include <cmath>

namespace jax_fp8::test {
namespace {

// NaN wins, and -0 is below +0.
double greater_of(double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  return a > b || (a == b && std::signbit(b)) ? a : b;
}

struct Summary {
  double max = -INFINITY, min = INFINITY, absmax = 0, sum = 0, size = 0;
  int64_t count = 0;

  void add(double value) {
    max = greater_of(max, value);
    min = -greater_of(-min, -value);
    absmax = greater_of(absmax, std::abs(value));
    sum += value;
    size += std::abs(value);
    ++count;
  }
};

}  // namespace

Request Reduce::request() const {
  Request request{Target::kReduce, {x}};
  request.attributes["op"] = op;
  request.attributes["block"] = block;
  for (int i = 0; i < (op == "minmax" ? 2 : 1); ++i) {
    request.results.push_back(allocate(op == "sum" ? kF32 : x.dtype, grid_of(x.dims, block)));
  }
  return request;
}

void check(const Reduce& reduce, const Level& level) {
  const Request request = reduce.request();
  const Launches launches = run(request, level);
  CHECK(launches == (reduce.x.size() ? just(Kernel::kReduce) : 0), request);

  std::vector<Summary> blocks(request.results[0].size());
  const auto indices = block_indices(reduce.x.dims, reduce.block);
  for (size_t i = 0; i < indices.size(); ++i) blocks[indices[i]].add(reduce.x.get(i));

  for (size_t r = 0; r < request.results.size(); ++r) {
    const std::string op = reduce.op != "minmax" ? reduce.op : r == 0 ? "min" : "max";
    for (size_t i = 0; i < blocks.size(); ++i) {
      const Summary& block = blocks[i];
      const double got = request.results[r].get(i);
      if (op == "sum" && std::isfinite(block.sum)) {
        const double bound = reduce.exact ? 0 : relative_error(block.count) * block.size;
        CHECK(std::abs(got - block.sum) <= bound, "element ", i, " is ", got, ", not ", block.sum,
              " within ", bound, ", in ", request);
        continue;
      }
      const double expected = op == "sum"   ? block.sum
                              : op == "max" ? block.max
                              : op == "min" ? block.min
                                            : block.absmax;
      CHECK(identical(got, expected), "element ", i, " of result ", r, " is ", got, ", not ",
            expected, ", in ", request);
    }
  }
}

}  // namespace jax_fp8::test
