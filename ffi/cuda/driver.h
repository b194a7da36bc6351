// The few calls that we make to the CUDA driver. Each throws std::runtime_error with the driver's
// own message.
#pragma once

#include "cuda/kernels/arguments.h"
#include "cuda/library.h"
#include "cuda/plan.h"

namespace jax_fp8::cuda {

class Driver {
 public:
  explicit Driver(const std::string& path);

  // The newest CUDA that it supports, as 1000 * major + 10 * minor.
  int version() const { return version_; }
  // The name of its file, which ends with its release, as in libcuda.so.580.65.06.
  std::string release() const;
  std::vector<CUdevice> devices() const;
  CUdevice device(int ordinal) const;
  std::string device_name(CUdevice device) const;
  Hardware hardware(CUdevice device) const;

  // The one that XLA uses on the device.
  CUcontext primary_context(CUdevice device) const;
  CUcontext context_of(CUstream stream) const;

  // Makes a context current while it lives. The calls after it need one.
  class Scope {
   public:
    Scope(const Driver& driver, CUcontext context);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
  };

  CUdevice current_device() const;
  CUmodule load_module(const std::string& cubin) const;
  CUfunction find_function(CUmodule module, const Launch& launch) const;
  // Fills `map` in place: GCC does not align a returned temporary as the driver requires.
  void map_tensor(TensorMap& map, const void* data, const TensorLayout& layout) const;
  void zero(void* data, int64_t bytes, CUstream stream) const;
  void launch(CUfunction function, const Launch& launch, Arguments& args, CUstream stream) const;

 private:
  template <typename... Parameters>
  void call(const Symbol<CUresult(Parameters...)>& symbol,
            std::type_identity_t<Parameters>... args) const;

  Library library_;
  JAX_FP8_IMPORT(cuInit);
  JAX_FP8_IMPORT(cuGetErrorString);
  JAX_FP8_IMPORT(cuDriverGetVersion);
  JAX_FP8_IMPORT(cuDeviceGetCount);
  JAX_FP8_IMPORT(cuDeviceGet);
  JAX_FP8_IMPORT(cuDeviceGetName);
  JAX_FP8_IMPORT(cuDeviceGetAttribute);
  JAX_FP8_IMPORT(cuDevicePrimaryCtxRetain);
  JAX_FP8_IMPORT(cuStreamGetCtx);
  JAX_FP8_IMPORT(cuCtxPushCurrent_v2);
  JAX_FP8_IMPORT(cuCtxPopCurrent_v2);
  JAX_FP8_IMPORT(cuCtxGetDevice);
  JAX_FP8_IMPORT(cuModuleLoadData);
  JAX_FP8_IMPORT(cuModuleGetFunction);
  JAX_FP8_IMPORT(cuFuncSetAttribute);
  JAX_FP8_IMPORT(cuTensorMapEncodeTiled);
  JAX_FP8_IMPORT(cuMemsetD8Async);
  JAX_FP8_IMPORT(cuLaunchKernel);
  int version_ = 0;
};

}  // namespace jax_fp8::cuda
