// The part of the CUDA driver's API that the backend calls, with the checks that it documents.
// A stream's value is also its context's, and is its device's number plus one.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "cuda/kernels/arguments.h"
#include "state.h"

namespace machine {

Controls controls;
thread_local CallState call_state;

namespace {

using jax_fp8::cuda::Arguments;

struct Module {
  void* library;
  intptr_t context;
};

struct Function {
  Module module;
  void (*entry)(Arguments);
  int shared_limit = 48 * 1024;
};

thread_local std::vector<intptr_t> contexts;
thread_local std::string last_error;

int report(std::string error) {
  last_error = std::move(error);
  return !last_error.empty();
}

}  // namespace

intptr_t current_context() { return contexts.empty() ? 0 : contexts.back(); }

int enqueue(std::function<std::string()> work) {
  if (!call_state.capturing) return report(work());
  call_state.graph.push_back(std::move(work));
  return 0;
}

extern "C" {

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char** message) { return *message = last_error.c_str(), 0; }
int cuDriverGetVersion(int* version) { return *version = controls.driver_version, 0; }
int cuDeviceGetCount(int* count) { return *count = controls.second_multiprocessors ? 2 : 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int, int) { return std::strcpy(name, "Model"), 0; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, 0; }
int cuStreamGetCtx(intptr_t stream, intptr_t* context) {
  ++std::atomic_ref(controls.context_calls);
  return *context = stream, 0;
}
int cuCtxPushCurrent_v2(intptr_t context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(intptr_t*) { return contexts.pop_back(), 0; }

int cuCtxGetDevice(int* device) {
  if (contexts.empty()) return report("no current context");
  return *device = contexts.back() - 1, 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 16 && device == 1 && controls.second_multiprocessors) {
    return *value = controls.second_multiprocessors, 0;
  }
  if (attribute == 16) return *value = controls.multiprocessors, 0;
  if (attribute == 75) return *value = controls.architecture / 10, 0;
  if (attribute == 76) return *value = controls.architecture % 10, 0;
  return report("unknown attribute");
}

// An image is a length, then a shared library.
int cuModuleLoadData(Module** module, const char* image) {
  if (contexts.empty()) return report("no current context");
  if (call_state.capturing) return report("a module was loaded during a graph's capture");
  static std::atomic<int> serial;  // The loader would take a reused name for the same library.
  const auto path = std::filesystem::temp_directory_path() /
                    ("kernel-" + std::to_string(getpid()) + "-" + std::to_string(serial++));
  size_t bytes;
  std::memcpy(&bytes, image, sizeof bytes);
  std::ofstream(path, std::ios::binary).write(image + sizeof bytes, bytes);
  void* library = dlopen(path.c_str(), RTLD_NOW);
  std::filesystem::remove(path);
  if (!library) return report(dlerror());
  ++std::atomic_ref(controls.module_loads);
  return *module = new Module{library, contexts.back()}, 0;
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  void* entry = dlsym(module->library, name);
  if (!entry) return report("no such kernel");
  return *function = new Function{*module, reinterpret_cast<void (*)(Arguments)>(entry)}, 0;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  const int most = (controls.architecture == 90 ? 227 : 99) * 1024;
  if (attribute != 8 || value > most) return report("invalid function attribute");
  return function->shared_limit = value, 0;
}

int cuTensorMapEncodeTiled(TensorMap* map, int type, unsigned rank, const unsigned char* data,
                           const int64_t* sizes, const int64_t* strides, const unsigned* box,
                           const unsigned* steps, int interleave, int swizzle, int, int fill) {
  if (type != 0 || rank != 3 || interleave != 0 || swizzle != 3 || fill != 0 || box[0] != 128 ||
      box[2] != 1 || steps[0] * steps[1] * steps[2] != 1) {
    return report("unmodelled tensor map");
  }
  if (uintptr_t(map) % 64 || uintptr_t(data) % 16 || strides[0] % 16 || strides[1] % 16 ||
      box[1] == 0 || box[1] > 256 || sizes[0] < 1 || sizes[1] < 1 || sizes[2] < 1) {
    return report("invalid tensor map");
  }
  *map = {data, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1]}, int(box[1])};
  return 0;
}

int cuMemsetD8Async(void* data, unsigned char value, size_t bytes, intptr_t) {
  return enqueue([=]() -> std::string {
    for (const Region& region : call_state.regions) {
      if (region.begin == data && bytes <= region.bytes) return std::memset(data, value, bytes), "";
    }
    return "memset outside a buffer";
  });
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned shared_bytes, intptr_t stream, void** parameters,
                   void**) {
  const auto* declared = static_cast<const int*>(dlsym(function->module.library, "cluster_size"));
  const unsigned cluster = declared ? *declared : 1;
  if (function->module.context != stream) return report("the kernel is another context's");
  if (blocks == 0 || blocks % cluster || threads % 32 || threads > 1024 ||
      int(shared_bytes) > function->shared_limit) {
    return report("invalid launch");
  }
  struct Bound {
    Arguments arguments;
    void (*entry)(Arguments);
  } const bound{*static_cast<Arguments*>(parameters[0]), function->entry};
  const auto start = [](const void* opaque) {
    const Bound& call = *static_cast<const Bound*>(opaque);
    call.entry(call.arguments);
  };
  return enqueue([=] {
    return run({start, &bound, blocks, threads, shared_bytes, cluster, &call_state.regions});
  });
}

}  // extern "C"
}  // namespace machine
