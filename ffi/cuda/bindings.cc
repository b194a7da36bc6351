#include "cuda/bindings.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>

#include "cuda/handlers.h"
#include "cuda/runtime.h"
#include "cuda/source.h"
#include "python_call.h"

namespace jax_fp8::cuda {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

const std::string& target_of(const Request& request) { return std::get<0>(request); }

nb::dict capsules() {
  nb::dict targets;
  for (const Handlers& each : handlers()) {
    nb::dict stages;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(each.initialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(each.execute));
    targets[each.target] = stages;
  }
  return targets;
}

// A handler's error should have the exception's message, without a Python traceback.
template <typename Result>
std::function<Result()> with_plain_errors(std::function<Result()> function) {
  return [function] {
    try {
      return function();
    } catch (const nb::python_error& error) {
      const nb::gil_scoped_acquire gil;
      throw std::runtime_error(nb::str(error.value()).c_str());
    }
  };
}

void configure(std::string driver, std::function<std::string()> find_nvrtc,
               std::function<std::string()> find_cublas, std::string cache, uintmax_t cache_bytes,
               std::function<Names()> find_winners) {
  Runtime::install(std::make_shared<Runtime>(
      Settings{driver, with_plain_errors(find_nvrtc), with_plain_errors(find_cublas), cache,
               cache_bytes, with_plain_errors(find_winners)}));
}

std::optional<std::pair<std::string, int64_t>> prepare(const Request& request, int device) {
  const Decision decision =
      Runtime::installed()->prepare(target_of(request), Site(call_from(request)), device);
  const Plan* plan = std::get_if<Plan>(&decision);
  if (!plan) return std::nullopt;
  const int64_t bytes = plan->workspace_bytes;
  return std::pair{plan->name, bytes ? bytes + kWorkspaceAlignment : 0};
}

nb::dict plan(const Request& request, const std::string& choice, int architecture,
              int multiprocessors) {
  require(multiprocessors > 0, "multiprocessors must be positive, not ", multiprocessors);
  require(choice != "auto", "a plan for any GPU needs a named family");
  const Decision decision = decide(target_of(request), Site(call_from(request)).call,
                                   select_families(choice, {}), {architecture, multiprocessors});
  nb::dict facts;
  if (const Plan* found = std::get_if<Plan>(&decision)) {
    facts["name"] = found->name;
    facts["class"] = found->shape_class;
    facts["source"] = found->source;
    facts["workspace_bytes"] = found->workspace_bytes;
    nb::list launches;
    for (const auto& [entry, blocks, threads, shared_bytes] : found->launches) {
      launches.append(nb::make_tuple(entry, blocks, threads, shared_bytes));
    }
    facts["launches"] = launches;
  } else {
    facts["declined"] = std::get<Declined>(decision).reason;
  }
  return facts;
}

std::string compile(const std::string& source, int architecture) {
  return Runtime::installed()->compiler().compile(source, architecture).log;
}

std::tuple<std::string, int, int> device() {
  const auto runtime = Runtime::installed();
  const Driver& driver = runtime->driver();
  const int first = driver.device(0);
  return {driver.device_name(first), driver.hardware(first).architecture, driver.version()};
}

std::vector<std::tuple<std::string, int, int>> devices() {
  const auto runtime = Runtime::installed();
  const Driver& driver = runtime->driver();
  std::vector<std::tuple<std::string, int, int>> found;
  for (const int each : driver.devices()) {
    const auto [architecture, multiprocessors] = driver.hardware(each);
    found.emplace_back(driver.device_name(each), architecture, multiprocessors);
  }
  return found;
}

}  // namespace

void bind(nb::module_ m) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  m.def("handlers", capsules, "Each target's capsules, by stage.");
  m.def("configure", configure, "driver"_a, "find_nvrtc"_a, "find_cublas"_a, "cache"_a,
        "cache_bytes"_a, "find_winners"_a,
        "Starts afresh with these libraries, this cache folder, and these classes for `auto`.");
  m.def("choice", current_choice, "The value of JAX_FP8_CUDA, or `auto`.");
  m.def("prepare", prepare, "request"_a, "device"_a, unlocked,
        "Compiles the request's kernel, if it has one: its name, and the bytes of its workspace.");
  m.def("plan", plan, "request"_a, "choice"_a, "architecture"_a, "multiprocessors"_a,
        "The plan for any GPU, present or not.");
  m.def("compile", compile, "source"_a, "architecture"_a, unlocked,
        "Compiles a plan's source past every cache, and returns NVRTC's log.");
  m.def(
      "launches", [] { return Runtime::installed()->launch_counts(); },
      "How often each kernel was enqueued. Replays of a CUDA graph do not count.");
  m.def("device", device, unlocked,
        "The first GPU's name and architecture, and the driver's CUDA.");
  m.def("devices", devices, unlocked, "Each GPU's name, architecture and number of SMs.");
  m.def("driver_release", [] { return Runtime::installed()->driver().release(); }, unlocked);
  m.def("source_digest", source_digest);
  m.def("nvrtc_version", [] { return Runtime::installed()->compiler().version(); }, unlocked);
  m.def("cublas_version", [] { return Runtime::installed()->cublas().version(); }, unlocked);
  // Lets go of the Python functions while Python can still free them.
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] { Runtime::install({}); }));
}

}  // namespace jax_fp8::cuda
