#include "cpu/runtime/handlers.h"

#include <algorithm>
#include <utility>

#include "cpu/runtime/cores.h"
#include "cpu/runtime/levels.h"
#include "cpu/targets.h"
#include "xla_call.h"

namespace jax_fp8::cpu {
namespace {

namespace ffi = xla::ffi;

template <size_t kRow>
ffi::Error execute(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   RawAttributes attributes) {
  return guarded(kTargets[kRow].name, [&] {
    const Pool pool{std::min<int64_t>(threads.num_threads(), usable_cores()),
                    [&](std::function<void()> task) { threads.Schedule(std::move(task)); },
                    true};
    kTargets[kRow].run(read_call(operands, results, attributes), current_level().kernels, pool);
  });
}

// XLA takes a bare function, so each row of the table gets its own.
template <size_t kRow>
void* handler() {
  XLA_FFI_DEFINE_HANDLER(entry, execute<kRow>,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs<RawAttributes>());
  return reinterpret_cast<void*>(entry);
}

template <size_t... kRows>
std::map<std::string, void*> handlers_of(std::index_sequence<kRows...>) {
  return {{kTargets[kRows].name, handler<kRows>()}...};
}

}  // namespace

std::map<std::string, void*> handlers() {
  return handlers_of(std::make_index_sequence<std::size(kTargets)>());
}

std::string kernel_for(std::string_view target, const Call& call) {
  const Kernel kernel = target_named(target).choose_kernel(call, current_level().kernels);
  return std::string(current_level().name).append(" ").append(kKernelNames[int(kernel)]);
}

}  // namespace jax_fp8::cpu
