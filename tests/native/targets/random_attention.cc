// The random cases of attention, and of writes to its cache.
#include <algorithm>
#include <numeric>

#include "targets/random_cases.h"

namespace jax_fp8::test {
namespace {

Shape choose_order(Choices& choices, int64_t count) {
  Shape order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 0; i < count; ++i) std::swap(order[i], order[i + choices.below(count - i)]);
  return order;
}

// Each axis whole, or of size 1.
Shape choose_broadcast(Choices& choices, Shape dims) {
  for (int64_t& size : dims) size = choices.flag() ? size : 1;
  return dims;
}

Stored choose_vectors(Choices& choices, const Shape& outer, int64_t length, int64_t depth) {
  Shape shape = choose_broadcast(choices, outer);
  const int64_t page = std::gcd(length, choices.one_of<int64_t>({1, 3, 16, 0}));
  const bool is_paged = length > 0 && choices.below(3) == 0;
  shape.insert(shape.end(), {is_paged ? page : length, depth});
  if (is_paged) shape.insert(shape.begin(), choices.one_of({3, 1, 5}));
  Shape axes = choose_order(choices, shape.size());
  // Some axis of more than one element, the positions or the depth, goes innermost.
  const bool along_depth = shape.end()[-2] == 1 || (depth > 1 && choices.flag());
  std::iter_swap(std::ranges::find(axes, shape.size() - 2 + along_depth), axes.end() - 1);
  std::erase_if(axes, [&](int64_t axis) { return shape[axis] == 1 && choices.flag(); });
  const DType dtype =
      choices.one_of({kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ, kE3M4, kBF16, kF16, kF32});
  Stored stored = random_vectors(dtype, shape, axes, choices.below(3));
  Shape block;
  for (size_t i = 0; i < axes.size(); ++i) block.push_back(choices.one_of({1, 0, 0, 2, 32}));
  if (choices.flag()) stored.add_scale(choices.one_of({kF32, kBF16, kF16, kE8M0}), block);
  if (!is_paged) return stored;
  Shape table = choose_broadcast(choices, outer);
  table.push_back(length / page);
  stored.pages = allocate(kS32, table);
  for (int64_t i = 0; i < stored.pages.size(); ++i)
    stored.pages.set_code(i, any_of({0, 1, 2, 0, 1, 2, 4, -1, INT32_MAX, INT32_MIN}));
  stored.stray = choices.one_of({"clamp", "zeros"});
  return stored;
}

// Steps of a few, so that comparisons have whole blocks on either side of their edges.
Array choose_integers(Choices& choices, const Shape& dims) {
  const Array array = allocate(kS32, dims);
  const uint32_t first = choices.one_of<uint32_t>({0, 3, 100, 0x7FFFFFF0, 0x80000000});
  const int64_t run = choices.one_of({1, 2, 40});
  for (int64_t i = 0; i < array.size(); ++i) array.set_code(i, first + i / run);
  return array;
}

// Returns the name of a truth.
std::string choose_conditions(Choices& choices, Attend& attend, const Shape& scores) {
  for (int i = 0; i < 2; ++i)
    attend.masks.push_back(choose_integers(choices, choose_broadcast(choices, scores)));
  const Array truths = allocate(kBool, choose_broadcast(choices, scores));
  for (int64_t i = 0; i < truths.size(); ++i) truths.set_code(i, random_bits() % 4 != 0);
  attend.masks.push_back(truths);
  attend.conditions =
      choices.one_of({"sub m0 m1; abs v0", "add m0 m1; sub v0 m1", "abs m0; abs m0"});
  attend.conditions += choices.one_of({"; le v1 m1", "; lt m1 v1", "; eq v1 m1", "; ne v1 m1"});
  attend.conditions += choices.one_of({"; and v2 m2", "; or v2 m2", "; not v2"});
  return choices.one_of({"v2", "v3", "m2"});
}

}  // namespace

Attend choose_attention(Choices& choices) {
  Shape outer(choices.below(4));
  for (int64_t& size : outer) size = choices.one_of({1, 2, 3, 0, 1, 2, 3, 2, 1, 3, 2, 7});
  const int64_t length = choices.one_of({5, 1, 0, 33, 64, 17, 40, 270});
  const int64_t depth = choices.one_of({3, 1, 8, 33}), value_depth = choices.one_of({2, 1, 35});
  Shape dims = outer;
  dims.push_back(depth);
  Attend attend{random_array(choices.one_of({kF32, kBF16, kF16}), dims, Values::kReal),
                choose_vectors(choices, outer, length, depth),
                choose_vectors(choices, outer, length, value_depth)};
  dims.back() = length;
  attend.result = choices.one_of({kF32, kBF16, kF16});
  attend.gives_logsumexp = choices.flag();
  attend.biases = {random_array(attend.result, choose_broadcast(choices, dims), Values::kReal)};
  const std::string truth = choose_conditions(choices, attend, dims);
  if (choices.flag()) attend.add_step(choices.one_of({"min", "max"}), 0.125);
  if (choices.flag()) attend.add_step("tanh; mul", 2);
  if (choices.flag()) {
    attend.scores += "; add b0";
  } else {
    attend.biases.clear();
  }
  const float fill = choices.one_of({-1e30f, -kInfinity, -3.f, -1500.f});
  if (choices.below(4)) attend.add_step(choices.one_of({"where ", "penalty "}) + truth, fill);
  if (choices.flag()) attend.add_step("mul", 0.5);
  return attend;
}

Overwrite choose_write(Choices& choices) {
  Shape dims(choices.below(5));
  for (int64_t& size : dims) size = choices.one_of({2, 1, 3, 5, 4, 2, 3, 0});
  Shape axes = choose_order(choices, dims.size());
  axes.resize(choices.below(axes.size() + 1));
  Shape window = dims, grid = choose_broadcast(choices, dims);
  for (const int64_t axis : axes) {
    window[axis] =
        choices.below(4) ? std::min<int64_t>(dims[axis], 1) : choices.below(dims[axis] + 1);
    grid[axis] = 1;
  }
  const int64_t count = choices.one_of({1, 2, 3, 0});
  window.insert(window.begin(), count);
  grid.insert(grid.begin(), count);
  grid.push_back(axes.size());
  const Array starts = allocate(kS32, grid);
  for (int64_t i = 0; i < starts.size(); ++i)
    starts.set_code(i, any_of({0, 0, 0, 1, 1, 2, 4, -1, INT32_MAX, INT32_MIN}));
  const DType dtype = choices.one_of({kE4M3FN, kBF16, kF32});
  return {random_array(dtype, dims, Values::kAnyCode),
          random_array(dtype, window, Values::kAnyCode), starts, axes, choices.flag()};
}

}  // namespace jax_fp8::test
