// From a call to a running kernel: plan, compile, load and launch, remembering each result. Any
// thread may call any method.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "cuda/compiler.h"
#include "cuda/cublas.h"
#include "cuda/disk_cache.h"
#include "cuda/driver.h"
#include "cuda/families.h"

namespace jax_fp8::cuda {

struct Settings {
  std::string driver_path;
  std::function<std::string()> find_nvrtc, find_cublas;
  std::string cache_folder;
  uintmax_t cache_bytes;
  std::function<Names()> find_winners;  // The classes in which `auto` uses a kernel.
};

// No library is opened before a kernel needs it.
class Runtime {
 public:
  using Allocate = std::function<void*(size_t bytes)>;

  explicit Runtime(Settings settings);

  // The one that the handlers use. Throws if none is installed.
  static std::shared_ptr<Runtime> installed();
  static void install(std::shared_ptr<Runtime> runtime);

  // For tracing: decides for the device by JAX_FP8_CUDA, among the site's family alone if it has
  // one. It also compiles, so that a failure shows while the caller can still turn to XLA.
  Decision prepare(std::string_view target, const Site& site, int ordinal);

  // For XLA's initialize stage, which comes before any graph capture: loads the call's kernel.
  // XLA runs that stage before every execution, so after the first this is one look-up.
  void load(std::string_view target, const Site& site, CUstream stream);

  // Once the kernel is loaded, this only enqueues work.
  void launch(std::string_view target, const Site& site, CUstream stream, const Allocate& allocate);

  std::map<std::string, int64_t> launch_counts();
  const Driver& driver();
  const Compiler& compiler();
  const Cublas& cublas();

 private:
  struct Kernel {
    Plan plan;
    std::vector<CUfunction> functions = {};  // One for each launch.
    cublasLtMatmulAlgo_t algorithm = {};
  };

  // The entry for `key`, made by `make` if it is new. No lock is held meanwhile, so one thread's
  // compile never delays another's launch. If two threads race, the first entry stays.
  template <typename Map, typename Make>
  const typename Map::mapped_type& remember(Map& map, const typename Map::key_type& key, Make make);

  Selection select(const std::string& choice);
  const std::string& cubin(const std::string& source, int architecture);
  // These need the context to be current.
  cublasLtHandle_t handle(CUcontext context);
  Kernel build(std::string_view target, const Site& site, CUcontext context);
  std::shared_ptr<const Kernel> kernel(std::string_view target, const Site& site,
                                       CUcontext context);

  const Settings settings_;
  const DiskCache disk_;

  std::mutex mutex_;                          // Guards what follows. Entries never change.
  std::map<std::monostate, Driver> drivers_;  // These four hold one entry at most.
  std::map<std::monostate, Compiler> compilers_;
  std::map<std::monostate, Cublas> libraries_;
  std::map<std::monostate, Names> winners_;
  std::map<CUcontext, cublasLtHandle_t> handles_;
  // A graph may run a module at any time, so these stay. Most serve any number of rows.
  std::map<std::pair<int, std::string>, std::string> cubins_;
  std::map<std::pair<CUcontext, const std::string*>, CUmodule> modules_;
  // These two have an entry for each shape, so they are emptied when they are full.
  std::unordered_map<std::string, std::shared_ptr<const Kernel>> kernels_;
  std::unordered_set<std::string> loaded_;  // The calls that load() has seen, on each stream.
  std::map<std::string, int64_t> launch_counts_;
};

// The value of JAX_FP8_CUDA, or "auto".
std::string current_choice();

}  // namespace jax_fp8::cuda
