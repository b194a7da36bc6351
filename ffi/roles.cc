#include "roles.h"

namespace jax_fp8 {

Roles::Roles(const Call& call, std::string_view usual,
             std::initializer_list<std::string_view> known)
    : call_(call) {
  std::string_view text = call.text("operands").value_or(usual);
  roles_.reserve(call.operands.size());
  for (std::string_view role; !(role = take_token(text)).empty();) {
    require(roles_.size() < call.operands.size(), "'operands' names more than the ",
            call.operands.size(), " operands given");
    require(std::ranges::count(known, role), "unknown role '", role, "' in 'operands'");
    roles_.push_back(role);
  }
  require(roles_.size() == call.operands.size(), "'operands' names ", roles_.size(),
          " operands, but ", call.operands.size(), " are given");
}

std::vector<const Buffer*> Roles::all(std::string_view role) const {
  std::vector<const Buffer*> found;
  for (size_t i = 0; i < roles_.size(); ++i) {
    if (roles_[i] == role) found.push_back(&call_.operands[i]);
  }
  return found;
}

const Buffer* Roles::optional(std::string_view role) const {
  require(std::ranges::count(roles_, role) <= 1, "'operands' names '", role, "' twice");
  const auto found = std::ranges::find(roles_, role);
  return found == roles_.end() ? nullptr : &call_.operands[found - roles_.begin()];
}

const Buffer& Roles::required(std::string_view role) const {
  const Buffer* buffer = optional(role);
  require(buffer, "'operands' must name '", role, "'");
  return *buffer;
}

Stack take_stack(Buffer& data, std::string_view name, const Buffer* index,
                 std::string_view index_name) {
  if (!index) return {};
  require(index->dtype == DType::kS32 && index->rank() == 0, index_name,
          " must be an int32 scalar");
  require(data.rank() > 0 && data.dims[0] > 0, index_name, " needs a stack, but ", name,
          " has shape ", List{data.dims});
  const Stack stack{static_cast<const int32_t*>(index->data), data.dims[0], data.stride(0)};
  data.dims = data.dims.subspan(1);
  return stack;
}

}  // namespace jax_fp8
