#include "cuda/handlers.h"

#include <utility>

#include "cuda/runtime.h"
#include "cuda/targets.h"
#include "xla_call.h"

namespace jax_fp8::cuda {
namespace {

namespace ffi = xla::ffi;

template <ffi::ExecutionStage kStage>
auto bind_call() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .template Ctx<ffi::ScratchAllocator>()
      .RemainingArgs()
      .RemainingRets()
      .template Attrs<RawAttributes>();
}

template <size_t kRow, ffi::ExecutionStage kStage>
ffi::Error run_stage(CUstream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
                     ffi::RemainingRets results, RawAttributes attributes) {
  const char* const target = kTargets[kRow].name;
  return guarded(target, [&] {
    const Site site(read_call(operands, results, attributes));
    if constexpr (kStage == ffi::ExecutionStage::kInitialize) {
      Runtime::installed()->load(target, site, stream);
    } else {
      Runtime::installed()->launch(target, site, stream, [&](size_t bytes) {
        // XLA refuses a larger alignment. Only cuBLASLt needs one, and its calls bring their own.
        const std::optional<void*> memory = scratch.Allocate(bytes, 16);
        if (!memory) throw std::bad_alloc();
        return *memory;
      });
    }
  });
}

// XLA takes a bare function, so each row of the table gets its own.
template <size_t kRow, ffi::ExecutionStage kStage>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static auto* const handler =
      kTargets[kRow].joins_graphs
          ? bind_call<kStage>()
                .To(run_stage<kRow, kStage>, {ffi::Traits::kCmdBufferCompatible})
                .release()
          : bind_call<kStage>().To(run_stage<kRow, kStage>).release();
  return handler->Call(frame);
}

template <size_t... kRows>
std::vector<Handlers> handlers_of(std::index_sequence<kRows...>) {
  return {{kTargets[kRows].name, handle<kRows, ffi::ExecutionStage::kInitialize>,
           handle<kRows, ffi::ExecutionStage::kExecute>}...};
}

}  // namespace

std::vector<Handlers> handlers() {
  return handlers_of(std::make_index_sequence<std::size(kTargets)>());
}

}  // namespace jax_fp8::cuda
