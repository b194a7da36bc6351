#include "cuda/driver.h"

#include "cuda/source.h"

namespace jax_fp8::cuda {

template <typename... Parameters>
void Driver::call(const Symbol<CUresult(Parameters...)>& symbol,
                  std::type_identity_t<Parameters>... args) const {
  const CUresult status = symbol.checked()(args...);
  if (status == CUDA_SUCCESS) return;
  const char* message = nullptr;
  cuGetErrorString.checked()(status, &message);
  throw std::runtime_error(
      text(symbol.name, " failed: ", message ? message : "", " (error ", int(status), ")"));
}

Driver::Driver(const std::string& path) : library_("the CUDA driver", path) {
  call(cuInit, 0);
  call(cuDriverGetVersion, &version_);
}

std::string Driver::release() const { return cuInit.file().filename(); }

std::vector<CUdevice> Driver::devices() const {
  int count = 0;
  call(cuDeviceGetCount, &count);
  std::vector<CUdevice> devices;
  for (int i = 0; i < count; ++i) devices.push_back(device(i));
  return devices;
}

CUdevice Driver::device(int ordinal) const {
  CUdevice device = 0;
  call(cuDeviceGet, &device, ordinal);
  return device;
}

std::string Driver::device_name(CUdevice device) const {
  char name[256] = {};
  call(cuDeviceGetName, name, sizeof name - 1, device);
  return name;
}

Hardware Driver::hardware(CUdevice device) const {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    call(cuDeviceGetAttribute, &value, which, device);
    return value;
  };
  return {10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
}

CUcontext Driver::primary_context(CUdevice device) const {
  CUcontext context = nullptr;
  call(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

CUcontext Driver::context_of(CUstream stream) const {
  CUcontext context = nullptr;
  call(cuStreamGetCtx, stream, &context);
  return context;
}

Driver::Scope::Scope(const Driver& driver, CUcontext context) : driver_(driver) {
  driver.call(driver.cuCtxPushCurrent_v2, context);
}

Driver::Scope::~Scope() {
  CUcontext popped = nullptr;
  driver_.cuCtxPopCurrent_v2.checked()(&popped);
}

CUdevice Driver::current_device() const {
  CUdevice device = 0;
  call(cuCtxGetDevice, &device);
  return device;
}

CUmodule Driver::load_module(const std::string& cubin) const {
  CUmodule module = nullptr;
  call(cuModuleLoadData, &module, cubin.data());
  return module;
}

CUfunction Driver::find_function(CUmodule module, const Launch& launch) const {
  CUfunction function = nullptr;
  call(cuModuleGetFunction, &function, module, launch.entry);
  call(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
       launch.shared_bytes);
  return function;
}

void Driver::map_tensor(TensorMap& map, const void* data, const TensorLayout& layout) const {
  const uint64_t sizes[] = {uint64_t(layout.k), uint64_t(layout.rows), uint64_t(layout.planes)};
  const uint64_t strides[] = {uint64_t(layout.row_stride), uint64_t(layout.plane_stride)};
  const uint32_t box[] = {128, uint32_t(layout.box_rows), 1}, steps[] = {1, 1, 1};
  call(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT8,
       3, const_cast<void*>(data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
       CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

void Driver::zero(void* data, int64_t bytes, CUstream stream) const {
  if (bytes > 0) call(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(data), 0, bytes, stream);
}

void Driver::launch(CUfunction function, const Launch& launch, Arguments& args,
                    CUstream stream) const {
  void* parameters[] = {&args};
  call(cuLaunchKernel, function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes,
       stream, parameters, nullptr);
}

}  // namespace jax_fp8::cuda
