#include "cuda/driver.h"

#include "cuda/source.h"

namespace jax_fp8::cuda {
namespace {

// Enumerators of the driver's API.
constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kUint8 = 0, kNoInterleave = 0, kSwizzle128 = 3, kPromote256 = 3, kFillZeros = 0;

}  // namespace

template <typename... Args>
void Driver::call(Library::Symbol symbol, Args... args) const {
  const int status = library_.call(symbol, args...);
  if (status == 0) return;
  const char* message = nullptr;
  library_.call("cuGetErrorString", status, &message);
  throw std::runtime_error(
      text(symbol.name, " failed: ", message ? message : "", " (error ", status, ")"));
}

Driver::Driver(const std::string& path) : library_("the CUDA driver", path) {
  call("cuInit", 0u);
  call("cuDriverGetVersion", &version_);
}

std::string Driver::release() const { return library_.file_of("cuInit").filename(); }

std::vector<int> Driver::devices() const {
  int count = 0;
  call("cuDeviceGetCount", &count);
  std::vector<int> devices(count);
  for (int i = 0; i < count; ++i) call("cuDeviceGet", &devices[i], i);
  return devices;
}

std::string Driver::device_name(int device) const {
  char name[256] = {};
  call("cuDeviceGetName", name, int{sizeof name - 1}, device);
  return name;
}

Hardware Driver::hardware(int device) const {
  const auto attribute = [&](int which) {
    int value = 0;
    call("cuDeviceGetAttribute", &value, which, device);
    return value;
  };
  return {10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor),
          attribute(kMultiprocessorCount)};
}

int Driver::first_device() const {
  int device = 0;
  call("cuDeviceGet", &device, 0);
  return device;
}

Driver::Scope::Scope(const Driver& driver, Stream stream) : driver_(driver) {
  driver.call(driver.stream_context_, stream, &context_);
  driver.call(driver.push_context_, context_);
}

Driver::Scope::~Scope() { driver_.library_.call(driver_.pop_context_, &context_); }

int Driver::current_device() const {
  int device = 0;
  call("cuCtxGetDevice", &device);
  return device;
}

Module Driver::load_module(const std::string& cubin) const {
  Module module = nullptr;
  call("cuModuleLoadData", &module, cubin.data());
  return module;
}

Function Driver::find_function(Module module, const Launch& launch) const {
  Function function = nullptr;
  call("cuModuleGetFunction", &function, module, launch.entry);
  call("cuFuncSetAttribute", function, kMaxDynamicSharedBytes, launch.shared_bytes);
  return function;
}

void Driver::map_tensor(TensorMap& map, const void* data, const TensorLayout& layout) const {
  const int64_t sizes[] = {layout.k, layout.rows, layout.planes};
  const int64_t strides[] = {layout.row_stride, layout.plane_stride};
  const int32_t box[] = {128, layout.box_rows, 1}, steps[] = {1, 1, 1};
  call(encode_tensor_map_, &map, kUint8, 3u, data, sizes, strides, box, steps, kNoInterleave,
       kSwizzle128, kPromote256, kFillZeros);
}

void Driver::zero(void* data, int64_t bytes, Stream stream) const {
  if (bytes > 0) call(set_bytes_, data, 0u, bytes, stream);
}

void Driver::launch(Function function, const Launch& launch, Arguments& args, Stream stream) const {
  void* parameters[] = {&args};
  call(launch_kernel_, function, static_cast<unsigned>(launch.blocks), 1u, 1u, launch.threads, 1u,
       1u, launch.shared_bytes, stream, parameters, static_cast<void**>(nullptr));
}

}  // namespace jax_fp8::cuda
