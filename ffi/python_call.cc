#include "python_call.h"

namespace jax_fp8 {
namespace {

Buffer buffer_from(const ArraySpec& spec) {
  for (const ElementType& type : kElementTypes) {
    if (spec.first == type.name) return {type.dtype, nullptr, spec.second};
  }
  return {DType::kOther, nullptr, spec.second};
}

}  // namespace

Call call_from(const Request& request) {
  const auto& [target, operands, results, attributes] = request;
  Call call;
  for (const ArraySpec& spec : operands) call.operands.push_back(buffer_from(spec));
  for (const ArraySpec& spec : results) call.results.push_back(buffer_from(spec));
  for (const auto& [name, value] : attributes) {
    Attribute& attribute = call.attributes.emplace_back(Attribute{name, {}});
    std::visit([&](const auto& held) { attribute.value = held; }, value);
  }
  return call;
}

}  // namespace jax_fp8
