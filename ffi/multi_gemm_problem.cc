#include "multi_gemm_problem.h"

#include <algorithm>
#include <string>

namespace jax_fp8 {
namespace {

constexpr std::string_view kSharedAttributes[] = {"version", "lhs_contracting", "lhs_block",
                                                  "precision"};
constexpr std::string_view kOwnAttributes[] = {"rhs_contracting", "rhs_block", "epilogue",
                                               "constants"};

// The product whose attribute this is, as in "epilogue_2", or -1 if it is not one product's.
int owner_of(std::string_view name) {
  const size_t cut = name.rfind('_');
  const bool is_numbered = cut != name.npos && cut + 2 == name.size();
  if (!is_numbered || !std::ranges::count(kOwnAttributes, name.substr(0, cut))) return -1;
  return name.back() - '0';
}

// Takes the roles of one group of operands from `groups`, and their buffers from `buffers`.
std::string take_operands(std::string_view& groups, std::span<const Buffer>& buffers, bool of_lhs,
                          Call& product) {
  std::string roles;
  std::string_view group = take_token(groups, ";");
  for (std::string_view role; !(role = take_token(group)).empty(); buffers = buffers.subspan(1)) {
    require(!buffers.empty(), "'operands' names more operands than are given");
    require(role.starts_with("lhs") == of_lhs && role != "group_sizes", "the role '", role,
            "' cannot be ", of_lhs ? "shared" : "one product's own");
    roles.append(" ").append(role);
    product.operands.push_back(buffers.front());
  }
  return roles;
}

}  // namespace

MultiGemmProblem describe_multi_gemm(const Call& call) {
  const Ints counts = call.integers("result_counts").value_or(Ints());
  const int64_t products = counts.size();
  require(products >= 1 && products <= kMaxProducts, "attribute 'result_counts' must have 1 to ",
          kMaxProducts, " entries");
  Call shared;
  for (const Attribute& attribute : call.attributes) {
    const int owner = owner_of(attribute.name);
    if (std::ranges::count(kSharedAttributes, attribute.name)) {
      shared.attributes.push_back(attribute);
    } else if (attribute.name != "operands" && attribute.name != "result_counts") {
      require(owner >= 0 && owner < products, "unknown attribute '", attribute.name, "'");
    }
  }
  std::string_view groups = call.text("operands").value_or("");
  std::span<const Buffer> operands = call.operands, results = call.results;
  const std::string shared_roles = take_operands(groups, operands, true, shared);

  MultiGemmProblem p;
  p.products.reserve(products);
  for (int i = 0; i < products; ++i) {
    Call own = shared;
    const std::string roles = shared_roles + take_operands(groups, operands, false, own);
    own.attributes.push_back({"operands", roles});
    for (const auto& [name, value] : call.attributes) {
      if (owner_of(name) == i) own.attributes.push_back({name.substr(0, name.size() - 2), value});
    }
    require(counts[i] >= 0 && counts[i] <= std::ssize(results),
            "'result_counts' counts more results than the call has");
    own.results.assign(results.begin(), results.begin() + counts[i]);
    results = results.subspan(counts[i]);
    p.products.push_back(describe_member_gemm(own));
  }
  require(operands.empty() && take_token(groups, "; ").empty(), "the operands must be those of ",
          products, " products, as 'result_counts' has it");
  require(results.empty(), "'result_counts' counts fewer results than the call has");
  return p;
}

}  // namespace jax_fp8
