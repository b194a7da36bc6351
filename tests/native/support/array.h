// Arrays that touch a guard page, so that one byte too far is a fault on any build.
#pragma once

#include <memory>
#include <vector>

#include "call.h"
#include "support/codes.h"

namespace jax_fp8::test {

using Shape = std::vector<int64_t>;

// Which end of each new array touches its guard.
enum class Guard { kAfter, kBefore };
inline Guard guard = Guard::kAfter;

// Copies share their memory. Without memory, an array serves only to validate a call.
struct Array {
  DType dtype = kOther;
  Shape dims = {};
  std::shared_ptr<void> memory = {};

  bool present() const { return dtype != kOther; }
  Buffer buffer() const { return {dtype, memory.get(), dims}; }
  int64_t size() const { return buffer().size(); }
  uint32_t code(int64_t index) const;
  void set_code(int64_t index, uint32_t code) const;
  double get(int64_t index) const { return value_of(dtype, code(index)); }
  void set(int64_t index, double value) const { set_code(index, code_of(dtype, value)); }
};

// Filled with a pattern, which stands out where a result is left unwritten.
Array allocate(DType dtype, const Shape& dims);
Array array_of(DType dtype, const Shape& dims, const std::vector<double>& values);
// Each code of an 8- or 16-bit format, in order.
Array every_code(DType dtype, const Shape& dims);
bool same_bits(const Array& a, const Array& b);

enum class Values {
  kReal,      // Either sign, from 1/4 to 4, so that no term hides the others.
  kIntegers,  // From -3 to 3 without 0: sums of their products are exact, and every term counts.
  kPowers,    // 1/2, 1 and 2: scales that keep such sums exact.
  kPositive,  // From 1/4 to 4.
  kAnyCode,   // NaNs, infinities and subnormals too.
};
Array random_array(DType dtype, const Shape& dims, Values values);

// Each thread has its own sequence, which is the same on every platform.
void reseed(uint64_t seed);
uint32_t random_bits();

template <typename T, size_t kCount>
const T& any_of(const T (&options)[kCount]) {
  return options[random_bits() % kCount];
}

// The grid with an element for each block of `dims`. A block size of 0 is the whole axis.
Shape grid_of(const Shape& dims, const Shape& block);
// For each element of `dims`, the index of its block in that grid.
std::vector<int64_t> block_indices(const Shape& dims, const Shape& block);

}  // namespace jax_fp8::test
