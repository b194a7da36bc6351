#include "cpu/runtime/trial.h"

#include <cmath>

#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

Buffer buffer_of(const Trial::Array& array) {
  return {array.dtype, const_cast<uint8_t*>(array.bytes.data()), array.dims};
}

}  // namespace

Trial::Array::Array(DType dtype, Shape shape) : dtype(dtype), dims(std::move(shape)) {
  bytes.resize(Buffer{dtype, nullptr, dims}.size() * size_of(dtype));
}

std::vector<Trial::Array> Trial::run(const Kernels& kernels) const {
  std::vector<Array> written = results;
  Call call;
  for (const Array& array : operands) call.operands.push_back(buffer_of(array));
  for (const Array& array : written) call.results.push_back(buffer_of(array));
  call.attributes.push_back({"version", kContractVersion});
  for (const auto& named : attributes) {
    std::visit([&](const auto& value) { call.attributes.push_back({named.first, value}); },
               named.second);
  }
  target_named(target).run(call, kernels, {});
  return written;
}

std::string Trial::describe() const {
  std::ostringstream text;
  text << target << " of";
  for (const Array& array : operands) text << ' ' << name_of(array.dtype) << List{array.dims};
  for (const auto& [name, value] : attributes) {
    if (const auto* words = std::get_if<std::string>(&value)) text << ", " << name << ' ' << *words;
  }
  return text.str();
}

std::string Trial::difference(const Kernels& kernels, const Kernels& reference) const {
  const std::vector<Array> got = run(kernels), expected = run(reference);
  for (size_t r = 0; r < got.size(); ++r) {
    if (got[r].bytes == expected[r].bytes) continue;
    for (int64_t i = 0; i < got[r].size(); ++i) {
      const float a = read_element(got[r].bytes.data(), got[r].dtype, i);
      const float b = read_element(expected[r].bytes.data(), got[r].dtype, i);
      const bool close = std::isfinite(b) && std::abs(a - b) <= tolerance * std::abs(b);
      if (a == b || close || (std::isnan(a) && std::isnan(b))) continue;
      std::ostringstream text;
      text << describe() << ": element " << i << " of result " << r << " is " << a << ", not " << b;
      return text.str();
    }
  }
  return "";
}

}  // namespace jax_fp8::cpu
