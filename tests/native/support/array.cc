#include "support/array.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "support/check.h"

namespace jax_fp8::test {
namespace {

// Many pages, so that a row too far lands in the guard as well.
constexpr size_t kGuardBytes = 1 << 20;

thread_local uint64_t random_state = 0;

double random_value(Values values) {
  const uint32_t bits = random_bits();
  const double sign = bits & 1 ? -1 : 1;
  if (values == Values::kIntegers) return sign * (1 + bits / 2 % 3);
  if (values == Values::kPowers) return 0.5 * (1 << bits % 3);
  const double size = (1 + (bits >> 3) * 0x1p-29) * 0.25 * (1 << bits / 2 % 4);
  return values == Values::kPositive ? size : sign * size;
}

}  // namespace

uint32_t Array::code(int64_t index) const {
  if (size_of(dtype) == 1) return static_cast<uint8_t*>(memory.get())[index];
  if (size_of(dtype) == 2) return static_cast<uint16_t*>(memory.get())[index];
  return static_cast<uint32_t*>(memory.get())[index];
}

void Array::set_code(int64_t index, uint32_t code) const {
  if (size_of(dtype) == 1) static_cast<uint8_t*>(memory.get())[index] = code;
  if (size_of(dtype) == 2) static_cast<uint16_t*>(memory.get())[index] = code;
  if (size_of(dtype) == 4) static_cast<uint32_t*>(memory.get())[index] = code;
}

Array allocate(DType dtype, const Shape& dims) {
  Array array{dtype, dims};
  const size_t bytes = array.size() * size_of(dtype);
  const size_t usable = round_up(bytes, sysconf(_SC_PAGESIZE)), total = usable + 2 * kGuardBytes;
  void* region = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(region != MAP_FAILED);
  char* first = static_cast<char*>(region) + kGuardBytes;
  CHECK(usable == 0 || mprotect(first, usable, PROT_READ | PROT_WRITE) == 0);
  std::memset(first, 0x7B, usable);
  array.memory = {first + (guard == Guard::kAfter ? usable - bytes : 0),
                  [=](void*) { munmap(region, total); }};
  return array;
}

Array array_of(DType dtype, const Shape& dims, const std::vector<double>& values) {
  const Array array = allocate(dtype, dims);
  CHECK(array.size() == std::ssize(values));
  for (size_t i = 0; i < values.size(); ++i) array.set(i, values[i]);
  return array;
}

Array every_code(DType dtype, const Shape& dims) {
  const Array array = allocate(dtype, dims);
  const int64_t size = array.size();
  CHECK(size >= 1 << 8 * size_of(dtype));
  for (int64_t i = 0; i < size; ++i) array.set_code(i, i);
  return array;
}

bool same_bits(const Array& a, const Array& b) {
  return a.dtype == b.dtype && a.dims == b.dims &&
         std::memcmp(a.memory.get(), b.memory.get(), a.size() * size_of(a.dtype)) == 0;
}

Array random_array(DType dtype, const Shape& dims, Values values) {
  if (dtype == kE8M0 && values != Values::kAnyCode) values = Values::kPowers;
  const Array array = allocate(dtype, dims);
  for (int64_t i = 0, size = array.size(); i < size; ++i) {
    if (dtype == kBool) {
      array.set_code(i, random_bits() % 2);
    } else if (values == Values::kAnyCode) {
      array.set_code(i, random_bits());
    } else {
      array.set(i, random_value(values));
    }
  }
  return array;
}

void reseed(uint64_t seed) { random_state = seed; }

uint32_t random_bits() {
  // A counter, scrambled by an odd multiplier near 2^64 / golden ratio.
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  uint64_t bits = random_state += kOdd;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 32) * kOdd;
  return bits >> 32;
}

Shape grid_of(const Shape& dims, const Shape& block) {
  Shape grid;
  for (size_t i = 0; i < dims.size(); ++i)
    grid.push_back(block[i] ? ceil_div(dims[i], block[i]) : 1);
  return grid;
}

std::vector<int64_t> block_indices(const Shape& dims, const Shape& block) {
  const Shape grid = grid_of(dims, block);
  std::vector<int64_t> indices = {0};
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    std::vector<int64_t> inner;
    inner.reserve(indices.size() * dims[axis]);
    for (const int64_t outer : indices) {
      for (int64_t i = 0; i < dims[axis]; ++i) {
        inner.push_back(outer * grid[axis] + (block[axis] ? i / block[axis] : 0));
      }
    }
    indices.swap(inner);
  }
  return indices;
}

}  // namespace jax_fp8::test
