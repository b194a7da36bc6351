#include "attention/overwrite.h"

namespace jax_fp8::test {

Request Overwrite::request() const {
  Request request{Target::kWrite, {array, update, starts}};
  request.results = {in_place ? array : allocate(array.dtype, array.dims)};
  request.attributes["axes"] = axes;
  return request;
}

void check(const Overwrite& write, const Level& level) {
  const Shape &dims = write.array.dims, &window = write.update.dims, &grid = write.starts.dims;
  std::vector<uint32_t> expected(write.array.size());
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = write.array.code(i);
  for (int64_t i = 0; i < write.update.size(); ++i) {
    Shape at(window.size());
    for (int64_t axis = std::ssize(at) - 1, rest = i; axis >= 0; rest /= window[axis--])
      at[axis] = rest % window[axis];
    int64_t row = 0, index = 0;
    for (size_t axis = 0; axis < at.size(); ++axis) row = row * grid[axis] + at[axis] % grid[axis];
    bool fits = true;
    for (size_t column = 0; column < write.axes.size(); ++column) {
      const int64_t axis = write.axes[column];
      const int64_t start = int32_t(write.starts.code(row * grid.back() + column));
      fits &= start >= 0 && start + window[axis + 1] <= dims[axis];
      at[axis + 1] += start;
    }
    if (!fits) continue;
    for (size_t axis = 0; axis < dims.size(); ++axis) index = index * dims[axis] + at[axis + 1];
    expected[index] = write.update.code(i);
  }

  const Request request = write.request();
  CHECK(run(request, level) == (expected.empty() ? 0 : just(Kernel::kWrite)), request);
  for (size_t i = 0; i < expected.size(); ++i)
    CHECK(request.results[0].code(i) == expected[i], "element ", i, " in ", request);
}

}  // namespace jax_fp8::test
