// Runs a plan's LibraryProduct on cuBLASLt. Each call throws std::runtime_error with the library's
// own message, and all but the constructor need the device's context to be current.
#pragma once

#include <memory>

#include "cuda/kernels/arguments.h"
#include "cuda/library.h"
#include "cuda/plan.h"

namespace jax_fp8::cuda {

class Cublas {
 public:
  // Throws if the library is older than 12.9, which added block scales and row by column scales.
  explicit Cublas(const std::string& path);

  // As 1000 * major + 10 * minor, like the driver's.
  int version() const { return version_ / 10000 * 1000 + version_ / 100 % 100 * 10; }

  // One serves every thread and stream of the device.
  cublasLtHandle_t create_handle() const;

  // The library's first choice, if it has a kernel for the product.
  std::optional<cublasLtMatmulAlgo_t> choose(cublasLtHandle_t handle,
                                             const LibraryProduct& product) const;

  // The workspace begins with the scales, as the plan's kernel wrote them.
  void multiply(cublasLtHandle_t handle, const LibraryProduct& product,
                const cublasLtMatmulAlgo_t& algorithm, const Arguments& args,
                CUstream stream) const;

 private:
  template <typename T>
  using Owned = std::unique_ptr<T, cublasStatus_t (*)(T*)>;

  struct Descriptors {
    Owned<cublasLtMatmulDescOpaque_t> operation;
    Owned<cublasLtMatrixLayoutOpaque_t> a, b, d;
  };

  Descriptors describe(const LibraryProduct& product, const char* workspace) const;
  Owned<cublasLtMatrixLayoutOpaque_t> layout(DType dtype, int64_t rows, int64_t columns) const;
  Owned<cublasLtMatmulPreferenceOpaque_t> preference() const;

  void check(const char* name, cublasStatus_t status) const;
  template <typename... Parameters>
  void call(const Symbol<cublasStatus_t(Parameters...)>& symbol,
            std::type_identity_t<Parameters>... args) const {
    check(symbol.name, symbol.checked()(args...));
  }

  Library library_;
  JAX_FP8_IMPORT(cublasLtGetVersion);
  JAX_FP8_IMPORT(cublasLtGetStatusString);
  JAX_FP8_IMPORT(cublasLtCreate);
  JAX_FP8_IMPORT(cublasLtMatmulDescCreate);
  JAX_FP8_IMPORT(cublasLtMatmulDescDestroy);
  JAX_FP8_IMPORT(cublasLtMatmulDescSetAttribute);
  JAX_FP8_IMPORT(cublasLtMatrixLayoutCreate);
  JAX_FP8_IMPORT(cublasLtMatrixLayoutDestroy);
  JAX_FP8_IMPORT(cublasLtMatmulPreferenceCreate);
  JAX_FP8_IMPORT(cublasLtMatmulPreferenceDestroy);
  JAX_FP8_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  JAX_FP8_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  JAX_FP8_IMPORT(cublasLtMatmul);
  int version_;  // As 10000 * major + 100 * minor + patch.
};

}  // namespace jax_fp8::cuda
