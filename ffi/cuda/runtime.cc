#include "cuda/runtime.h"

#include <cstdlib>
#include <ranges>

#include "cuda/source.h"

namespace jax_fp8::cuda {
namespace {

std::mutex installed_mutex;
// Never destroyed: the settings hold Python functions, and Python ends before static objects do.
auto& installed_runtime = *new std::shared_ptr<Runtime>;

// A call without its addresses, and the context or stream that it is for, as bytes. Looking this up
// is far quicker than planning again.
class Signature {
 public:
  Signature(std::string_view target, const Call& call, std::string_view choice, const void* place) {
    bytes_.reserve(1024);
    add(target), add(choice), add(place), add(call.operands.size()), add(call.results.size());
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

}  // namespace

std::string current_choice() {
  const char* choice = std::getenv("JAX_FP8_CUDA");
  return choice && *choice ? choice : "auto";
}

Runtime::Runtime(Settings settings)
    : settings_(std::move(settings)), disk_(settings_.cache_folder) {}

std::shared_ptr<Runtime> Runtime::installed() {
  const std::lock_guard lock(installed_mutex);
  if (!installed_runtime) throw std::runtime_error("jax_fp8.cuda.register() has not been called");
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

Decision Runtime::prepare(std::string_view target, const Call& call) {
  const std::string choice = current_choice();
  const Selection selection = select(choice);
  if (selection.families.empty()) return Declined{"JAX_FP8_CUDA=" + choice + " selects no kernels"};
  const Hardware hardware = driver().hardware(driver().first_device());
  Decision decision = decide(target, call, selection, hardware);
  if (const Plan* plan = std::get_if<Plan>(&decision); plan && !plan->source.empty()) {
    cubin(plan->source, hardware.architecture);
  }
  return decision;
}

const Runtime::Kernel& Runtime::kernel(std::string_view target, const Call& call, Context context) {
  const std::string choice = current_choice();
  return remember(kernels_, Signature(target, call, choice, context).bytes(), [&] {
    const Hardware hardware = driver().hardware(driver().current_device());
    Decision decision = decide(target, call, select(choice), hardware);
    if (const auto* declined = std::get_if<Declined>(&decision)) {
      refuse("no CUDA kernel takes this call under JAX_FP8_CUDA=", choice, ": ", declined->reason);
    }
    Kernel kernel{std::get<Plan>(std::move(decision)), {}};
    for (const Launch& launch : kernel.plan.launches) {
      const std::string& code = cubin(kernel.plan.source, hardware.architecture);
      const Module module =
          remember(modules_, {context, &code}, [&] { return driver().load_module(code); });
      kernel.functions.push_back(driver().find_function(module, launch));
    }
    return kernel;
  });
}

void Runtime::load(std::string_view target, const Call& call, Stream stream) {
  // Should a new stream get an old one's address, launch() loads what is missing.
  const Signature signature(target, call, current_choice(), stream);
  std::unique_lock lock(mutex_);
  if (loaded_.contains(signature.bytes())) return;
  lock.unlock();
  const Driver::Scope scope(driver(), stream);
  kernel(target, call, scope.context());
  lock.lock();
  loaded_.insert(signature.bytes());
}

void Runtime::launch(std::string_view target, const Call& call, Stream stream,
                     const Allocate& allocate) {
  const Driver& cuda = driver();
  const Driver::Scope scope(cuda, stream);
  const auto& [plan, functions] = kernel(target, call, scope.context());
  check_alignment(call.operands);
  check_alignment(call.results);
  Arguments args = arguments_of(target, call);
  if (plan.tensors) {
    cuda.map_tensor(args.lhs_map, args.lhs.data, plan.tensors->front());
    cuda.map_tensor(args.rhs_map, args.rhs.data, plan.tensors->back());
  }
  if (plan.workspace_bytes > 0) args.workspace = allocate(plan.workspace_bytes);
  for (const auto& [result, bytes] : plan.zeroed) cuda.zero(args.results[result], bytes, stream);
  for (size_t i = 0; i < functions.size(); ++i) {
    cuda.launch(functions[i], plan.launches[i], args, stream);
  }
  const std::lock_guard lock(mutex_);
  ++launch_counts_[plan.name];
}

std::map<std::string, int64_t> Runtime::launch_counts() {
  const std::lock_guard lock(mutex_);
  return launch_counts_;
}

}  // namespace jax_fp8::cuda
