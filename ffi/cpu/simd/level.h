// The kernels that every level builds from the shared loops and its own decoder.
#pragma once

#include "cpu/simd/elementwise.h"
#include "cpu/simd/encode.h"
#include "cpu/simd/few_vectors.h"
#include "cpu/simd/fold.h"
#include "cpu/simd/packing.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/staged.h"
#include "cpu/simd/stream_along_k.h"
#include "cpu/simd/stream_along_n.h"
#include "cpu/simd/tile.h"

namespace jax_fp8::cpu {
namespace {

template <template <DType> class LevelDecoder, typename Step = BroadcastStep<accumulate>>
constexpr Kernels shared_kernels() {
  Kernels k{};
  k.group = kGroup;
  k.chunk = kChunk;
  k.widen = widen<LevelDecoder>;
  k.widen_scaled = widen_scaled<LevelDecoder>;
  k.narrow = narrow;
  k.transpose = transpose;
  k.scale_runs = scale_runs;
  k.scale_sums = scale_sums;
  k.apply = apply;
  k.absmax = absmax;
  k.sum = sum;
  k.stream_along_k = {stream_along_k<LevelDecoder>, split_pairs};
  k.stream_along_n = {stream_along_n<LevelDecoder>};
  k.staged_along_k = {staged_along_k<LevelDecoder>, split_pairs};
  k.fma = {multiply_strip<Step, false>, kRegisterRows};
  k.fold_columns = fold_columns<LevelDecoder>;
  k.fold_runs = fold_runs<LevelDecoder>;
  k.make_scales = make_scales;
  k.encode = encode;
  k.transpose_bytes = transpose_bytes;
  k.attention = {multiply_few<LevelDecoder, true>,
                 multiply_few<LevelDecoder, false>,
                 apply_condition,
                 apply_score_step,
                 survey,
                 weigh,
                 blend};
  return k;
}

}  // namespace
}  // namespace jax_fp8::cpu
