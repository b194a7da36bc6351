#include "cpu/handlers.h"

#include "cpu/gemm_plan.h"
#include "cpu/levels.h"
#include "cpu/targets.h"
#include "xla_call.h"

namespace jax_fp8::cpu {
namespace {

namespace ffi = xla::ffi;

constexpr char kGemm[] = "jax_fp8_gemm";
constexpr char kReduce[] = "jax_fp8_reduce";
constexpr char kQuantize[] = "jax_fp8_quantize";

template <const char* kTarget, auto describe, auto run>
ffi::Error execute(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   RawAttributes attributes) {
  return guarded(kTarget, [&] {
    const Pool pool{threads.num_threads(),
                    [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
    run(describe(read_call(operands, results, attributes)), current_level().kernels, pool);
  });
}

template <const char* kTarget, auto describe, auto run>
std::pair<std::string, void*> handler() {
  XLA_FFI_DEFINE_HANDLER(entry, (execute<kTarget, describe, run>),
                         ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs<RawAttributes>());
  return {kTarget, reinterpret_cast<void*>(entry)};
}

Kernel choose_kernel(std::string_view target, const Call& call) {
  if (target == kReduce) {
    describe_reduce(call);
    return Kernel::kReduce;
  }
  if (target == kQuantize) {
    const bool quantizing = describe_quantize(call).direction == Direction::kQuantize;
    return quantizing ? Kernel::kQuantize : Kernel::kDequantize;
  }
  require(target == kGemm, "unknown target '", target, "'");
  GemmProblem p = describe_gemm(call);
  p.n = std::max<int64_t>(p.n, 1);
  const int64_t rows = p.grouped ? ceil_div(p.m, std::max<int64_t>(p.batch, 1)) : p.m;
  return plan_gemm(p, std::max<int64_t>(rows, 1), current_level().kernels, 1).kernel;
}

}  // namespace

std::map<std::string, void*> handlers() {
  return {handler<kGemm, describe_gemm, run_gemm>(),
          handler<kReduce, describe_reduce, run_reduce>(),
          handler<kQuantize, describe_quantize, run_quantize>()};
}

std::string kernel_for(std::string_view target, const Call& call) {
  const Kernel kernel = choose_kernel(target, call);
  return std::string(current_level().name).append(" ").append(kKernelNames[int(kernel)]);
}

}  // namespace jax_fp8::cpu
