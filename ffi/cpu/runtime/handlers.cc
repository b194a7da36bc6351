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

struct State : CallSite {
  static inline ffi::TypeId id = {};
};

ffi::ErrorOr<std::unique_ptr<State>> instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                 RawAttributes) {
  return std::make_unique<State>();
}

XLA_FFI_DEFINE_HANDLER(
    instantiate_entry, instantiate,
    ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs<RawAttributes>());

Addresses addresses_of(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::vector<void*>& room) {
  room.clear();
  for (size_t i = 0; i < operands.size(); ++i) {
    room.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    room.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  }
  return room;
}

template <size_t kRow>
ffi::Error execute(ffi::ThreadPool threads, State* site, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, RawAttributes attributes) {
  const Target& target = kTargets[kRow];
  return guarded(target.name, [&] {
    const Kernels& kernels = current_level().kernels;
    const Pool pool{std::min<int64_t>(threads.num_threads(), usable_cores()),
                    [&](std::function<void()> task) { threads.Schedule(std::move(task)); }, true};
    const std::unique_lock lock(site->in_use, std::try_to_lock);
    if (!lock || !target.prepare) {
      return target.run(read_call(operands, results, attributes), kernels, pool);
    }
    if (!site->prepared) site->prepared = target.prepare(read_call(operands, results, attributes));
    thread_local std::vector<void*> room;
    site->prepared->run_on(addresses_of(operands, results, room), kernels, pool);
  });
}

// XLA takes a bare function, so each row of the table gets its own.
template <size_t kRow>
std::map<std::string, void*> stages() {
  XLA_FFI_DEFINE_HANDLER(entry, execute<kRow>,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .Ctx<ffi::State<State>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs<RawAttributes>());
  return {{"instantiate", reinterpret_cast<void*>(instantiate_entry)},
          {"execute", reinterpret_cast<void*>(entry)}};
}

template <size_t... kRows>
auto handlers_of(std::index_sequence<kRows...>) {
  return decltype(handlers()){{kTargets[kRows].name, stages<kRows>()}...};
}

}  // namespace

std::map<std::string, std::map<std::string, void*>> handlers() {
  return handlers_of(std::make_index_sequence<std::size(kTargets)>());
}

std::map<std::string, void*> state_type() {
  static ffi::TypeInfo info = ffi::MakeTypeInfo<State>();
  return {{"type_id", &State::id}, {"type_info", &info}};
}

std::string kernel_for(std::string_view target, const Call& call) {
  const Kernel kernel = target_named(target).choose_kernel(call, current_level().kernels);
  return std::string(current_level().name).append(" ").append(kKernelNames[int(kernel)]);
}

}  // namespace jax_fp8::cpu
