// Turns a plan's source into a cubin with NVRTC. A cubin, unlike PTX, loads in any driver of the
// same major version.
#pragma once

#include "cuda/library.h"

namespace jax_fp8::cuda {

class Compiler {
 public:
  struct Output {
    std::string cubin;
    std::string log;  // With each kernel's registers and spills.
  };

  explicit Compiler(const std::string& path);

  // As 1000 * major + 10 * minor, like the driver's.
  int version() const { return version_; }

  // Everything that the cubin depends on.
  std::string cache_key(const std::string& source, int architecture) const;

  // Throws with the log if the source does not compile.
  Output compile(const std::string& source, int architecture) const;

 private:
  template <typename... Parameters>
  void call(const Symbol<nvrtcResult(Parameters...)>& symbol,
            std::type_identity_t<Parameters>... args) const;

  Library library_;
  JAX_FP8_IMPORT(nvrtcGetErrorString);
  JAX_FP8_IMPORT(nvrtcVersion);
  JAX_FP8_IMPORT(nvrtcCreateProgram);
  JAX_FP8_IMPORT(nvrtcDestroyProgram);
  JAX_FP8_IMPORT(nvrtcCompileProgram);
  JAX_FP8_IMPORT(nvrtcGetProgramLogSize);
  JAX_FP8_IMPORT(nvrtcGetProgramLog);
  JAX_FP8_IMPORT(nvrtcGetCUBINSize);
  JAX_FP8_IMPORT(nvrtcGetCUBIN);
  int version_ = 0;
};

}  // namespace jax_fp8::cuda
