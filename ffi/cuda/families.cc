#include "cuda/families.h"

#include <algorithm>

#include "cuda/shape_class.h"
#include "cuda/source.h"
#include "cuda/targets.h"

namespace jax_fp8::cuda {
namespace {

struct Family {
  std::string_view name, target;
  bool hopper_only;
  Decision (*plan)(const Call&, const Hardware&);
};

template <auto kDescribe, auto kPlan>
Decision describe_and_plan(const Call& call, const Hardware& hardware) {
  const auto problem = kDescribe(call);
  Decision decision = kPlan(problem, hardware);
  if (Plan* plan = std::get_if<Plan>(&decision)) plan->shape_class = shape_class(problem);
  return decision;
}

// In order of preference.
constexpr Family kFamilies[] = {
    {"cublaslt", "jax_fp8_gemm", true, describe_and_plan<describe_gemm, plan_cublaslt>},
    {"wgmma", "jax_fp8_gemm", true, describe_and_plan<describe_gemm, plan_wgmma>},
    {"mma", "jax_fp8_gemm", false, describe_and_plan<describe_gemm, plan_mma>},
    {"reduce", "jax_fp8_reduce", false, describe_and_plan<describe_reduce, plan_reduce>},
    {"quantize", "jax_fp8_quantize", false, describe_and_plan<describe_quantize, plan_quantize>},
};

bool runs_on(const Family& family, const Hardware& hardware) {
  return family.hopper_only ? hardware.architecture == 90 : hardware.architecture >= 80;
}

bool has_e3m4(const Call& call) {
  const auto is_e3m4 = [](const Buffer& buffer) { return buffer.dtype == DType::kE3M4; };
  return std::ranges::any_of(call.operands, is_e3m4) ||
         std::ranges::any_of(call.results, is_e3m4) ||
         call.text("epilogue").value_or("").find("round_e3m4") != std::string_view::npos;
}

}  // namespace

Selection select_families(std::string_view choice, const std::function<const Names&()>& winners) {
  if (choice == "auto") {
    if (winners().empty()) return {};
    return {{"cublaslt", "wgmma", "mma", "reduce", "quantize"}, &winners()};
  }
  // JAX calls cuDNN itself.
  if (choice == "off" || choice == "cudnn") return {};
  if (choice == "cublaslt") return {{"cublaslt"}};
  if (choice == "mma") return {{"mma", "reduce", "quantize"}};
  if (choice == "wgmma") return {{"wgmma", "mma", "reduce", "quantize"}};
  refuse("JAX_FP8_CUDA must be auto, off, cublaslt, cudnn, mma or wgmma, not '", choice, "'");
}

Site::Site(Call whole) : call(std::move(whole)), family(call.text("family").value_or("")) {
  std::erase_if(call.attributes, [](const Attribute& each) { return each.name == "family"; });
  if (family.empty()) return;
  require(std::ranges::count(kFamilies, family, &Family::name), "unknown family '", family, "'");
  if (!call.results.empty() && call.results.back().dtype == DType::kOther) {
    workspace = call.results.back();
    call.results.pop_back();
  }
}

Decision decide(std::string_view target, const Call& call, const Selection& selection,
                const Hardware& hardware) {
  target_named(target);
  if (has_e3m4(call)) return Declined{"no GPU multiplies e3m4; quantize to e4m3fn for a GPU"};
  Declined last{"no kernel family is selected for it on this GPU"};
  for (const Family& family : kFamilies) {
    if (!selection.families.contains(family.name)) continue;
    if (!selection.winners && !runs_on(family, hardware)) {
      throw std::runtime_error(text("the ", family.name, " kernels need compute capability ",
                                    family.hopper_only ? "9.0" : "8.0 or later",
                                    ", and this GPU has ", hardware.architecture / 10, ".",
                                    hardware.architecture % 10));
    }
    if (family.target != target || !runs_on(family, hardware)) continue;
    Decision decision = family.plan(call, hardware);
    Plan* plan = std::get_if<Plan>(&decision);
    if (!plan) {
      last = std::get<Declined>(decision);
    } else if (std::ranges::any_of(plan->launches, [](auto& l) { return l.blocks > kMaxExtent; })) {
      last = {"it needs more than 2^31 blocks"};
    } else {
      plan->shape_class = text(family.name, ": ", plan->shape_class);
      if (!selection.winners || selection.winners->contains(plan->shape_class)) return decision;
      last = {text("`tune` has not chosen ", plan->shape_class)};
    }
  }
  return last;
}

Arguments arguments_of(std::string_view target, const Call& call) {
  Arguments args = target_named(target).operands(call);
  static_assert(std::size(args.results) == kMaxResults);
  std::ranges::transform(call.results, args.results, &Buffer::data);
  return args;
}

}  // namespace jax_fp8::cuda
