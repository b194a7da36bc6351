// A call that owns its arrays, and can be made at two levels to compare them.
#pragma once

#include <map>
#include <string>

#include "call.h"
#include "cpu/kernels.h"

namespace jax_fp8::cpu {

class Trial {
 public:
  using Shape = std::vector<int64_t>;

  struct Array {
    DType dtype;
    Shape dims;
    std::vector<uint8_t> bytes;

    Array(DType dtype, Shape dims);  // Zeros.
    int64_t size() const { return bytes.size() / size_of(dtype); }
  };

  std::string_view target;
  std::vector<Array> operands = {}, results = {};
  std::map<std::string, std::variant<int64_t, std::string, Shape, std::vector<float>>> attributes =
      {};
  float tolerance = 0;  // Relative.

  // The call and its first wrong element, in words, or empty if the results agree.
  std::string difference(const Kernels& kernels, const Kernels& reference) const;

 private:
  std::vector<Array> run(const Kernels& kernels) const;
  std::string describe() const;
};

}  // namespace jax_fp8::cpu
