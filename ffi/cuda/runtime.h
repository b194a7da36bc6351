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
#include "cuda/disk_cache.h"
#include "cuda/driver.h"
#include "cuda/families.h"

namespace jax_fp8::cuda {

struct Settings {
  std::string driver_path;
  std::function<std::string()> find_nvrtc;
  std::string cache_folder;
  std::function<Names()> find_winners;  // The classes in which `auto` uses a kernel.
};

// Neither library is opened before a kernel needs it.
class Runtime {
 public:
  using Allocate = std::function<void*(size_t bytes)>;

  explicit Runtime(Settings settings);

  // The one that the handlers use. Throws if none is installed.
  static std::shared_ptr<Runtime> installed();
  static void install(std::shared_ptr<Runtime> runtime);

  // For tracing: decides for the first device, and compiles, so that a failure shows while the
  // caller can still turn to XLA.
  Decision prepare(std::string_view target, const Call& call);

  // For XLA's initialize stage, which comes before any graph capture: loads the call's kernel.
  // XLA runs that stage before every execution, so after the first this is one look-up.
  void load(std::string_view target, const Call& call, Stream stream);

  // Once the kernel is loaded, this only enqueues work.
  void launch(std::string_view target, const Call& call, Stream stream, const Allocate& allocate);

  std::map<std::string, int64_t> launch_counts();
  const Driver& driver();
  const Compiler& compiler();

 private:
  struct Kernel {
    Plan plan;
    std::vector<Function> functions;  // One for each launch.
  };

  // The entry for `key`, made by `make` if it is new. No lock is held meanwhile, so one thread's
  // compile never delays another's launch. If two threads race, the first entry stays.
  template <typename Map, typename Make>
  const typename Map::mapped_type& remember(Map& map, const typename Map::key_type& key, Make make);

  Selection select(const std::string& choice);
  const std::string& cubin(const std::string& source, int architecture);
  const Kernel& kernel(std::string_view target, const Call& call, Context context);

  const Settings settings_;
  const DiskCache disk_;

  std::mutex mutex_;  // Guards what follows. Entries never change, and are never removed.
  std::map<std::monostate, Driver> drivers_;  // These three hold one entry at most.
  std::map<std::monostate, Compiler> compilers_;
  std::map<std::monostate, Names> winners_;
  std::map<std::pair<int, std::string>, std::string> cubins_;
  std::map<std::pair<Context, const std::string*>, Module> modules_;
  std::unordered_map<std::string, Kernel> kernels_;
  std::unordered_set<std::string> loaded_;  // The calls that load() has seen, on each stream.
  std::map<std::string, int64_t> launch_counts_;
};

// The value of JAX_FP8_CUDA, or "auto".
std::string current_choice();

}  // namespace jax_fp8::cuda
