// Writes windows into an array in place. XLA's CPU backend would widen all of an FP8 or bf16 array.
#include <cstring>

#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/gather.h"
#include "cpu/runtime/scratch.h"
#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

// Empty if the window does not fit.
std::optional<int64_t> offset_of(const WriteProblem& p, int64_t window) {
  const int32_t* start = p.starts + window * p.placed.size();
  int64_t offset = p.window_to.offset(window);
  for (const auto [last_start, stride] : p.placed) {
    if (*start < 0 || *start > last_start) return std::nullopt;
    offset += *start++ * stride;
  }
  return offset;
}

// Calls body(from, to) for each contiguous run, in order.
template <typename Body>
void for_each_run(const WriteProblem& p, Body body) {
  for (int64_t window = 0; window < p.windows; ++window) {
    const std::optional<int64_t> to = offset_of(p, window);
    if (!to) continue;
    const int64_t from = p.window_from.offset(window);
    for (int64_t i = 0; i < p.runs; ++i)
      body(from + p.run_from.offset(i), *to + p.run_to.offset(i));
  }
}

// With the bits that jax_fp8_quantize gives.
void write_quantized(const WriteProblem& p, const Kernels& kernels) {
  const WriteProblem::Vectors& v = *p.vectors;
  if (v.new_codes != v.codes) std::memcpy(v.new_codes, v.codes, p.size * v.depth);
  float *vector, *offset;
  lay_out_scratch([&](Arena& arena) {
    vector = arena.take(padded_stride(v.depth));
    offset = arena.take(padded_stride(v.depth));
  });
  const auto quantize = [&](int64_t from, int64_t to) {
    const void* wide = advance(p.update, v.update_dtype, from * v.depth);
    kernels.widen({v.update_dtype, wide, 1, v.depth, 0}, {vector, 0, kernels.group});
    if (v.offset.present()) {
      gather(kernels, DType::kF32, v.offset.data, v.offset.rows, {from, 1}, v.offset.cols,
             {0, v.depth}, offset, 0);
      kernels.apply(Op::kSub, vector, offset, offset, v.depth, vector);
    }
    float scale[kEncodePiece] = {float_from_bits(kernels.absmax(vector, v.depth))};
    kernels.make_scales(scale, 1, 1.0 / format_of(v.format).largest, DType::kF32);
    static_cast<float*>(p.result)[to] = scale[0];
    scale[0] = 1 / scale[0];
    uint8_t* codes = static_cast<uint8_t*>(v.new_codes) + to * v.depth;
    kernels.encode({DType::kF32, v.format, vector, codes, v.depth, scale, v.depth, false});
  };
  const FloatMode mode(Subnormals::kKept);
  for_each_run(p, [&](int64_t from, int64_t to) {
    for (int64_t i = 0; i < p.run; ++i) quantize(from + i, to + i);
  });
}

}  // namespace

Kernel choose_kernel(const WriteProblem&, const Kernels&) { return Kernel::kWrite; }

void run(const WriteProblem& p, const Kernels& kernels, const Pool&) {
  if (p.size == 0) return;
  count_launch(Kernel::kWrite);
  if (p.result != p.array) std::memcpy(p.result, p.array, p.size * size_of(p.dtype));
  if (p.vectors) return write_quantized(p, kernels);
  for_each_run(p, [&](int64_t from, int64_t to) {
    // XLA may pass one buffer as both the array and the update.
    std::memmove(advance(p.result, p.dtype, to), advance(p.update, p.dtype, from),
                 p.run * size_of(p.dtype));
  });
}

}  // namespace jax_fp8::cpu
