// The few calls that we make to the CUDA driver, declared without its header. Each throws
// std::runtime_error with the driver's own message.
#pragma once

#include "cuda/kernels/arguments.h"
#include "cuda/library.h"
#include "cuda/plan.h"

namespace jax_fp8::cuda {

using Stream = struct CUstream_st*;
using Context = struct CUctx_st*;
using Module = struct CUmod_st*;
using Function = struct CUfunc_st*;

class Driver {
 public:
  explicit Driver(const std::string& path);

  // The newest CUDA that it supports, as 1000 * major + 10 * minor.
  int version() const { return version_; }
  // The name of its file, which ends with its release, as in libcuda.so.580.65.06.
  std::string release() const;
  std::vector<int> devices() const;
  std::string device_name(int device) const;
  Hardware hardware(int device) const;
  int first_device() const;

  // Makes a stream's context current while it lives. The calls after it need one.
  class Scope {
   public:
    Scope(const Driver& driver, Stream stream);
    Scope(const Scope&) = delete;
    ~Scope();

    Context context() const { return context_; }

   private:
    const Driver& driver_;
    Context context_ = nullptr;
  };

  int current_device() const;
  Module load_module(const std::string& cubin) const;
  Function find_function(Module module, const Launch& launch) const;
  // Fills `map` in place: GCC does not align a returned temporary as the driver requires.
  void map_tensor(TensorMap& map, const void* data, const TensorLayout& layout) const;
  void zero(void* data, int64_t bytes, Stream stream) const;
  void launch(Function function, const Launch& launch, Arguments& args, Stream stream) const;

 private:
  template <typename... Args>
  void call(Library::Symbol symbol, Args... args) const;
  template <typename... Args>
  void call(const char* name, Args... args) const {
    call(library_.find(name), args...);
  }

  Library library_;
  // Every launch calls these, so they are looked up once.
  Library::Symbol stream_context_ = library_.find("cuStreamGetCtx");
  Library::Symbol push_context_ = library_.find("cuCtxPushCurrent_v2");
  Library::Symbol pop_context_ = library_.find("cuCtxPopCurrent_v2");
  Library::Symbol encode_tensor_map_ = library_.find("cuTensorMapEncodeTiled");
  Library::Symbol set_bytes_ = library_.find("cuMemsetD8Async");
  Library::Symbol launch_kernel_ = library_.find("cuLaunchKernel");
  int version_ = 0;
};

}  // namespace jax_fp8::cuda
