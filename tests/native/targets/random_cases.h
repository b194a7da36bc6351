// Small valid calls of any rank, made from a string of bytes that a fuzzer can steer.
#pragma once

#include "attention/attention.h"
#include "attention/overwrite.h"
#include "gemm/product.h"
#include "quantize/conversion.h"
#include "reduce/reduction.h"

namespace jax_fp8::test {

// Each choice takes a byte. When none is left, it is the first option.
class Choices {
 public:
  explicit Choices(std::string_view bytes) : bytes_(bytes) {}

  int64_t below(int64_t count) {
    const std::string_view byte = take(1);
    return byte.empty() ? 0 : static_cast<uint8_t>(byte[0]) % count;
  }
  bool flag() { return below(2); }
  template <typename T, size_t kCount>
  T one_of(const T (&options)[kCount]) {
    return options[below(kCount)];
  }
  std::string_view take(size_t count) {
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(taken.size());
    return taken;
  }

 private:
  std::string_view bytes_;
};

Product choose_product(Choices& choices);
Reduce choose_reduce(Choices& choices);
Conversion choose_conversion(Choices& choices);
Attend choose_attention(Choices& choices);
Overwrite choose_write(Choices& choices);

}  // namespace jax_fp8::test
