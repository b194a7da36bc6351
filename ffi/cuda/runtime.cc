#include "cuda/runtime.h"

#include <cstdlib>
#include <ranges>

#include "cuda/source.h"

namespace jax_fp8::cuda {
namespace {

constexpr size_t kMostShapes = 4096;

std::mutex installed_mutex;
// Never destroyed: the settings hold Python functions, and Python ends before static objects do.
auto& installed_runtime = *new std::shared_ptr<Runtime>;

// Only a direct call that names no family is left to the environment.
std::string choice_for(const Site& site) {
  return site.family.empty() ? current_choice() : std::string(site.family);
}

// A call without its addresses, and the context or stream that it is for, as bytes. Looking this up
// is far quicker than planning again.
class Signature {
 public:
  Signature(std::string_view target, const Site& site, const void* place) {
    const Call& call = site.call;
    bytes_.reserve(1024);
    add(target), add(site.family), add(choice_for(site)), add(site.workspace.has_value());
    add(place), add(call.operands.size()), add(call.results.size());
    for (const Buffer& buffer : call.operands) add(buffer.dtype), add(buffer.dims);
    for (const Buffer& buffer : call.results) add(buffer.dtype), add(buffer.dims);
    for (const Attribute& attribute : call.attributes) {
      add(attribute.name), add(attribute.value.index());
      std::visit([&](const auto& value) { add(value); }, attribute.value);
    }
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <typename T>
  void add(const T& value) {
    if constexpr (std::ranges::range<T>) {
      add(value.size());
      bytes_.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]);
    } else if constexpr (!std::is_empty_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
  }

  std::string bytes_;
};

// Plans count on this, and XLA provides it. A misaligned load would poison the whole context.
void check_alignment(const std::vector<Buffer>& buffers) {
  for (const Buffer& buffer : buffers) {
    const int64_t bytes = buffer.size() * size_of(buffer.dtype);
    const uintptr_t needed = bytes > 4 ? 16 : 4;
    require(bytes == 0 || reinterpret_cast<uintptr_t>(buffer.data) % needed == 0,
            "the buffer of shape ", List{buffer.dims}, " is not aligned to ", needed, " bytes");
  }
}

void* aligned_part(const Buffer& workspace, int64_t bytes) {
  void* start = workspace.data;
  size_t room = workspace.size();
  require(std::align(kWorkspaceAlignment, bytes, start, room), "the workspace must have ",
          bytes + kWorkspaceAlignment, " bytes, not ", workspace.size());
  return start;
}

}  // namespace

std::string current_choice() {
  const char* choice = std::getenv("JAX_FP8_CUDA");
  return choice && *choice ? choice : "auto";
}

Runtime::Runtime(Settings settings)
    : settings_(std::move(settings)), disk_(settings_.cache_folder, settings_.cache_bytes) {}

std::shared_ptr<Runtime> Runtime::installed() {
  const std::lock_guard lock(installed_mutex);
  if (!installed_runtime) throw std::runtime_error("jax_fp8.ffi.register() has not been called");
  return installed_runtime;
}

void Runtime::install(std::shared_ptr<Runtime> runtime) {
  const std::lock_guard lock(installed_mutex);
  installed_runtime.swap(runtime);
}

template <typename Map, typename Make>
const typename Map::mapped_type& Runtime::remember(Map& map, const typename Map::key_type& key,
                                                   Make make) {
  std::unique_lock lock(mutex_);
  if (const auto found = map.find(key); found != map.end()) return found->second;
  lock.unlock();
  auto made = make();
  lock.lock();
  return map.try_emplace(key, std::move(made)).first->second;
}

const Driver& Runtime::driver() {
  return remember(drivers_, {}, [&] { return Driver(settings_.driver_path); });
}

const Compiler& Runtime::compiler() {
  return remember(compilers_, {}, [&] { return Compiler(settings_.find_nvrtc()); });
}

const Cublas& Runtime::cublas() {
  return remember(libraries_, {}, [&] { return Cublas(settings_.find_cublas()); });
}

Selection Runtime::select(const std::string& choice) {
  return select_families(
      choice, [&]() -> const Names& { return remember(winners_, {}, settings_.find_winners); });
}

const std::string& Runtime::cubin(const std::string& source, int architecture) {
  return remember(cubins_, {architecture, source}, [&] {
    const int supported = driver().version() / 1000, needed = compiler().version() / 1000;
    if (supported < needed) {
      throw std::runtime_error(text("the CUDA driver is too old: it supports CUDA ", supported,
                                    ", and NVRTC compiles for CUDA ", needed));
    }
    const std::string key = compiler().cache_key(source, architecture);
    if (std::optional<std::string> stored = disk_.read(key)) return *stored;
    std::string compiled = compiler().compile(source, architecture).cubin;
    disk_.write(key, compiled);
    return compiled;
  });
}

cublasLtHandle_t Runtime::handle(CUcontext context) {
  return remember(handles_, context, [&] { return cublas().create_handle(); });
}

Decision Runtime::prepare(std::string_view target, const Site& site, int ordinal) {
  const std::string choice = current_choice();
  Selection selection = select(choice);
  if (!site.family.empty()) {
    std::erase_if(selection.families, [&](const auto& name) { return name != site.family; });
  }
  if (selection.families.empty()) return Declined{"JAX_FP8_CUDA=" + choice + " selects no kernels"};
  const CUdevice device = driver().device(ordinal);
  const Hardware hardware = driver().hardware(device);
  Decision decision = decide(target, site.call, selection, hardware);
  if (const Plan* plan = std::get_if<Plan>(&decision); plan && plan->library) {
    const CUcontext context = driver().primary_context(device);
    const Driver::Scope scope(driver(), context);
    if (!cublas().choose(handle(context), *plan->library)) {
      selection.families.erase("cublaslt");
      decision = decide(target, site.call, selection, hardware);
    }
  }
  if (const Plan* plan = std::get_if<Plan>(&decision); plan && !plan->source.empty()) {
    cubin(plan->source, hardware.architecture);
  }
  return decision;
}

Runtime::Kernel Runtime::build(std::string_view target, const Site& site, CUcontext context) {
  const bool is_named = !site.family.empty();
  Selection selection = is_named ? Selection{{std::string(site.family)}} : select(current_choice());
  // Its workspace must outlive the handler, so the call has to bring it.
  if (!site.workspace) selection.families.erase("cublaslt");
  const Hardware hardware = driver().hardware(driver().current_device());
  Decision decision = decide(target, site.call, selection, hardware);
  if (const auto* declined = std::get_if<Declined>(&decision)) {
    refuse("no CUDA kernel takes this call under ",
           is_named ? "family=" : "JAX_FP8_CUDA=", choice_for(site), ": ", declined->reason);
  }
  Kernel kernel{std::get<Plan>(std::move(decision))};
  for (const Launch& launch : kernel.plan.launches) {
    const std::string& code = cubin(kernel.plan.source, hardware.architecture);
    const CUmodule module =
        remember(modules_, {context, &code}, [&] { return driver().load_module(code); });
    kernel.functions.push_back(driver().find_function(module, launch));
  }
  if (kernel.plan.library) {
    const auto algorithm = cublas().choose(handle(context), *kernel.plan.library);
    require(algorithm.has_value(), "cuBLASLt has no kernel for this product");
    kernel.algorithm = *algorithm;
  }
  return kernel;
}

auto Runtime::kernel(std::string_view target, const Site& site, CUcontext context)
    -> std::shared_ptr<const Kernel> {
  const Signature signature(target, site, context);
  std::unique_lock lock(mutex_);
  if (const auto found = kernels_.find(signature.bytes()); found != kernels_.end()) {
    return found->second;
  }
  lock.unlock();
  auto built = std::make_shared<const Kernel>(build(target, site, context));
  lock.lock();
  if (kernels_.size() >= kMostShapes) kernels_.clear(), loaded_.clear();
  kernels_.emplace(signature.bytes(), built);
  return built;
}

void Runtime::load(std::string_view target, const Site& site, CUstream stream) {
  // Should a new stream get an old one's address, launch() loads what is missing.
  const Signature signature(target, site, stream);
  std::unique_lock lock(mutex_);
  if (loaded_.contains(signature.bytes())) return;
  lock.unlock();
  const CUcontext context = driver().context_of(stream);
  const Driver::Scope scope(driver(), context);
  kernel(target, site, context);
  lock.lock();
  loaded_.insert(signature.bytes());
}

void Runtime::launch(std::string_view target, const Site& site, CUstream stream,
                     const Allocate& allocate) {
  const Driver& cuda = driver();
  const CUcontext context = cuda.context_of(stream);
  const Driver::Scope scope(cuda, context);
  const auto held = kernel(target, site, context);
  const auto& [plan, functions, algorithm] = *held;
  check_alignment(site.call.operands);
  check_alignment(site.call.results);
  Arguments args = arguments_of(target, site.call);
  args.extents = plan.extents;
  if (plan.tensors) {
    cuda.map_tensor(args.lhs_map, args.lhs.data, plan.tensors->front());
    cuda.map_tensor(args.rhs_map, args.rhs.data, plan.tensors->back());
  }
  if (const int64_t bytes = plan.workspace_bytes) {
    args.workspace = site.workspace ? aligned_part(*site.workspace, bytes) : allocate(bytes);
  }
  for (const auto& [result, bytes] : plan.zeroed) cuda.zero(args.results[result], bytes, stream);
  for (size_t i = 0; i < functions.size(); ++i) {
    cuda.launch(functions[i], plan.launches[i], args, stream);
  }
  if (plan.library) cublas().multiply(handle(context), *plan.library, algorithm, args, stream);
  const std::lock_guard lock(mutex_);
  ++launch_counts_[plan.name];
}

std::map<std::string, int64_t> Runtime::launch_counts() {
  const std::lock_guard lock(mutex_);
  return launch_counts_;
}

}  // namespace jax_fp8::cuda
