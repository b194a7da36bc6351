// The Python module: handler capsules and introspection only.
#include <nanobind/stl/string_view.h>

#include "cpu/runtime/handlers.h"
#include "cpu/runtime/launches.h"
#include "cpu/runtime/levels.h"
#include "cuda/bindings.h"
#include "multi_gemm_problem.h"
#include "python_call.h"
#include "rows_problem.h"

namespace nb = nanobind;
using namespace jax_fp8;

static nb::dict capsules_of(const std::map<std::string, void*>& pointers) {
  nb::dict capsules;
  for (const auto& [name, pointer] : pointers) capsules[name.c_str()] = nb::capsule(pointer);
  return capsules;
}

NB_MODULE(_native, m) {
  m.attr("CONTRACT_VERSION") = kContractVersion;
  m.attr("MAX_RANK") = kMaxRank;
  m.attr("MAX_STEPS") = kMaxSteps;
  m.attr("MAX_SIDES") = kMaxSides;
  m.attr("MAX_CONSTANTS") = kMaxConstants;
  m.attr("MAX_RESULTS") = kMaxResults;
  m.attr("MAX_PRODUCTS") = kMaxProducts;
  m.attr("MAX_ROW_WIDTH") = kMaxRowWidth;
  m.attr("MAX_SCORE_STEPS") = kMaxScoreSteps;
  m.attr("MAX_SCORE_SIDES") = kMaxScoreSides;
  m.attr("MAX_CONDITION_STEPS") = kMaxConditionSteps;

  m.def("cpu_handlers", [] {
    nb::dict targets;
    for (const auto& [name, stages] : cpu::handlers()) targets[name.c_str()] = capsules_of(stages);
    return targets;
  });
  m.def("cpu_state_type", [] { return capsules_of(cpu::state_type()); });
  m.def(
      "cpu_levels",
      [] {
        std::vector<std::tuple<std::string_view, bool>> rows;
        for (const auto& level : cpu::levels()) rows.emplace_back(level.name, level.usable());
        return rows;
      },
      "(name, usable here) for each level.");
  m.def("cpu_level", [] { return cpu::current_level().name; });
  m.def("select_cpu_level", cpu::select_level);
  m.def("cpu_kernel_for", [](const Request& request) {
    return cpu::kernel_for(std::get<0>(request), call_from(request));
  });
  m.def("cpu_launches", [] {
    std::map<std::string_view, int64_t> counts;
    for (size_t i = 0; i < std::size(cpu::kKernelNames); ++i) {
      counts[cpu::kKernelNames[i]] = cpu::launch_counts[i];
    }
    return counts;
  });
  cuda::bind(m.def_submodule("cuda"));
}
