// Faults that tests can plant in the software model, to show that the self-check notices them.
#pragma once

#include <string_view>

namespace jax_fp8::cpu {

enum class ModelFault {
  kNone,
  kHalfSubnormals,  // vcvtph2ps reads subnormals as zero.
  kSignExtension,   // vpmovsxbw extends with zeros.
  kNanMask,         // vpmovb2m sees only the lower half.
  kTableEntry,      // vpermt2b gets one entry wrong.
  kPairOrder,       // vdpbf16ps crosses its pairs.
  kStaleTile,       // tilezero leaves one tile as it was.
  kTileLoad,        // tileloadd skips the last row of the sums.
};

inline constexpr std::string_view kModelFaultNames[] = {
    "",           "half-subnormals", "sign-extension", "nan-mask", "table-entry",
    "pair-order", "stale-tile",      "tile-load"};

// JAX_FP8_MODEL_FAULT names the first value.
extern ModelFault model_fault;

}  // namespace jax_fp8::cpu
