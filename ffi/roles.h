// Operands that a call names by role, in its attribute 'operands'.
#pragma once

#include <algorithm>

#include "call.h"

namespace jax_fp8 {

class Roles {
 public:
  // `usual` stands in for a missing attribute.
  Roles(const Call& call, std::string_view usual, std::initializer_list<std::string_view> known);

  std::vector<const Buffer*> all(std::string_view role) const;
  // These refuse a role that is named twice.
  const Buffer* optional(std::string_view role) const;
  const Buffer& required(std::string_view role) const;

 private:
  const Call& call_;
  std::vector<std::string_view> roles_;
};

// An operand that may be one entry of a stack, which an index operand picks as the call runs.
struct Stack {
  const int32_t* index = nullptr;
  int64_t size = 1, stride = 0;

  // In elements. The index is clamped.
  int64_t offset() const { return index ? std::clamp<int64_t>(*index, 0, size - 1) * stride : 0; }
};

// If there is an `index`, removes the stack's axis from `data`.
Stack take_stack(Buffer& data, std::string_view name, const Buffer* index,
                 std::string_view index_name);

}  // namespace jax_fp8
