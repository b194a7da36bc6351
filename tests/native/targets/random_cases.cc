#include "targets/random_cases.h"

#include <algorithm>
#include <climits>

namespace jax_fp8::test {
namespace {

// `count` sizes. They use up `budget`, which bounds the product of all that share it.
Shape choose_sizes(Choices& choices, int64_t count, int64_t& budget) {
  Shape sizes;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t size = choices.flag() ? choices.below(140) : 1 + choices.below(5);
    sizes.push_back(std::min(size, budget));
    budget /= std::max<int64_t>(sizes.back(), 1);
  }
  return sizes;
}

Shape choose_shape(Choices& choices, int64_t least_rank) {
  int64_t budget = 8000;
  return choose_sizes(choices, least_rank + choices.below(5), budget);
}

Shape choose_block(Choices& choices, size_t rank) {
  Shape block(rank);
  for (int64_t& size : block) size = choices.one_of({0, 1, 0, 1, 2, 3, 8, 16, 32, 64, 200});
  return block;
}

// Deals the axes into any order that the contract allows, after those in `dims`.
Operand choose_operand(Choices& choices, Shape dims, const Shape& batch, const Shape& free,
                       const Shape& contracted) {
  Operand operand{{}, {}, Shape(batch.size())};
  // Each entry is a batch axis, a free axis, or all of the contracted ones.
  std::vector<size_t> order(batch.size() + free.size() + 1);
  for (size_t i = 0; i < order.size(); ++i) order[i] = i;
  const size_t last = order.size() - 1;
  for (size_t i = 1; i <= last; ++i) std::swap(order[i], order[choices.below(i + 1)]);
  for (const size_t entry : order) {
    if (entry < batch.size()) {
      operand.batch[entry] = dims.size();
      dims.push_back(choices.below(4) == 3 ? 1 : batch[entry]);
    } else if (entry < last) {
      dims.push_back(free[entry - batch.size()]);
    } else {
      for (const int64_t size : contracted) {
        operand.contracting.push_back(dims.size());
        dims.push_back(size);
      }
    }
  }
  if (choices.below(4) == 3) {
    dims.insert(dims.begin(), 2);
    operand.index = array_of(kS32, {}, {choices.one_of<double>({0, 1, 2, -1, INT_MAX, INT_MIN})});
  }
  operand.data = random_array(choices.one_of(kFloatTypes), dims, Values::kIntegers);
  if (choices.flag()) {
    const Shape block = choose_block(choices, operand.dims().size());
    operand.add_scale(choices.one_of(kScaleTypes), block, Values::kPowers);
  }
  return operand;
}

void choose_epilogue(Choices& choices, Product& product) {
  for (int i = 0; i < 2; ++i) {
    Shape dims = product.shape();
    dims.erase(dims.begin(), dims.begin() + choices.below(dims.size() + 1));
    for (int64_t& size : dims) size = choices.flag() ? 1 : size;
    const DType dtype = choices.one_of({kF32, kBF16, kF16, kE5M2, kE4M3FNUZ, kE8M0, kBool});
    product.sides.push_back(random_array(dtype, dims, Values::kReal));
  }
  product.constants = {0.25};
  product.epilogue = "add acc s0; mul v0 s1; max v1 c0; out v2; absmax v0";
  product.outputs = {
      {choices.one_of(kFloatTypes),
       [](float acc, const float* s) { return std::max((acc + s[0]) * s[1], 0.25f); }},
      {choices.one_of(kFloatTypes), [](float acc, const float* s) { return acc + s[0]; }, true}};
}

}  // namespace

Product choose_product(Choices& choices) {
  const bool grouped = choices.below(4) == 3;
  int64_t budget = 30000;
  const auto sizes = [&](int64_t least) {
    return choose_sizes(choices, grouped ? 1 : least + choices.below(3 - least), budget);
  };
  const Shape batch = sizes(0), contracted = sizes(!batch.empty()), rows = sizes(0),
              cols = sizes(0);
  Product product{choose_operand(choices, {}, grouped ? Shape() : batch, rows, contracted),
                  choose_operand(choices, grouped ? batch : Shape(), grouped ? Shape() : batch,
                                 cols, contracted),
                  true, choices.one_of({"DEFAULT", "HIGHEST", "BF16_BF16_F32"})};
  if (grouped) {
    product.group_sizes = allocate(kS32, batch);
    for (int64_t i = 0; i < batch[0]; ++i) {
      product.group_sizes.set(i, choices.one_of({0, 1, 2, 5, 9, 40, -1, INT_MAX, INT_MIN}));
    }
  }
  if (choices.flag()) choose_epilogue(choices, product);
  return product;
}

Reduce choose_reduce(Choices& choices) {
  const Shape dims = choose_shape(choices, 0);
  // Only a sum has a value for no elements.
  const bool empty = std::count(dims.begin(), dims.end(), 0);
  const std::string op = empty ? "sum" : choices.one_of(kReductions);
  const Values values =
      op == "sum" ? Values::kIntegers : choices.one_of({Values::kReal, Values::kAnyCode});
  return {op, random_array(choices.one_of(kReducedTypes), dims, values),
          choose_block(choices, dims.size()), op == "sum"};
}

Conversion choose_conversion(Choices& choices) {
  const bool quantizing = choices.flag(), transposed = choices.flag();
  const Shape dims = choose_shape(choices, 2 * transposed);
  const DType wide = choices.one_of(kWideTypes), fp8 = choices.one_of(kFp8Types);
  const Values values = choices.one_of({Values::kReal, Values::kAnyCode});
  Conversion conversion{random_array(quantizing ? wide : fp8, dims, values),
                        quantizing ? fp8 : wide, choose_block(choices, dims.size()), transposed};
  if (choices.flag()) {
    conversion.give_scale(choices.one_of(kScaleTypes), values);
    conversion.clips = quantizing && choices.flag();
  } else if (quantizing) {
    conversion.computed_scale = choices.one_of(kScaleTypes);
  }
  return conversion;
}

}  // namespace jax_fp8::test
