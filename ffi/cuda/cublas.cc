// cuBLASLt's matrices lie column by column, so it computes our result's transpose: its A is our
// rhs, which it must transpose, and its B is our lhs.
#include "cuda/cublas.h"

#include "cuda/source.h"

namespace jax_fp8::cuda {
namespace {

constexpr int kOldestVersion = 12'09'00;

cudaDataType_t library_type(DType dtype) {
  switch (dtype) {
    case DType::kE4M3FN:
      return CUDA_R_8F_E4M3;
    case DType::kE5M2:
      return CUDA_R_8F_E5M2;
    case DType::kBF16:
      return CUDA_R_16BF;
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kF32:
      return CUDA_R_32F;
    default:
      refuse("cuBLASLt has no ", name_of(dtype));
  }
}

int32_t mode_of(LibraryScales scales) {
  if (scales == LibraryScales::kRows) return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  return scales == LibraryScales::kTiles ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                         : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

}  // namespace

Cublas::Cublas(const std::string& path)
    : library_("cuBLASLt", path), version_(cublasLtGetVersion.checked()()) {
  if (version_ < kOldestVersion) {
    throw std::runtime_error(text("cuBLASLt ", version_ / 10000, ".", version_ / 100 % 100,
                                  " is too old: 12.9 is needed"));
  }
}

void Cublas::check(const char* name, cublasStatus_t status) const {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(text(name, " failed: ", cublasLtGetStatusString.checked()(status)));
}

cublasLtHandle_t Cublas::create_handle() const {
  cublasLtHandle_t handle = nullptr;
  call(cublasLtCreate, &handle);
  return handle;
}

auto Cublas::layout(DType dtype, int64_t rows, int64_t columns) const
    -> Owned<cublasLtMatrixLayoutOpaque_t> {
  cublasLtMatrixLayout_t made = nullptr;
  call(cublasLtMatrixLayoutCreate, &made, library_type(dtype), rows, columns, rows);
  return {made, cublasLtMatrixLayoutDestroy.checked()};
}

// Sums are promoted, since fast accumulation is off unless it is asked for.
Cublas::Descriptors Cublas::describe(const LibraryProduct& product, const char* workspace) const {
  cublasLtMatmulDesc_t made = nullptr;
  call(cublasLtMatmulDescCreate, &made, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  Owned<cublasLtMatmulDescOpaque_t> operation(made, cublasLtMatmulDescDestroy.checked());
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    call(cublasLtMatmulDescSetAttribute, made, attribute, &value, sizeof value);
  };
  const auto& [lhs, rhs] = product.sides;
  set(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{CUBLAS_OP_T});
  set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode_of(rhs.scales));
  set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode_of(lhs.scales));
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, workspace + rhs.scale_offset);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, workspace + lhs.scale_offset);
  return {std::move(operation), layout(rhs.dtype, product.k, rhs.rows),
          layout(lhs.dtype, product.k, lhs.rows), layout(product.result, rhs.rows, lhs.rows)};
}

auto Cublas::preference() const -> Owned<cublasLtMatmulPreferenceOpaque_t> {
  cublasLtMatmulPreference_t made = nullptr;
  call(cublasLtMatmulPreferenceCreate, &made);
  Owned<cublasLtMatmulPreferenceOpaque_t> owned(made, cublasLtMatmulPreferenceDestroy.checked());
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    call(cublasLtMatmulPreferenceSetAttribute, made, attribute, &value, sizeof value);
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{LibraryProduct::kScratchBytes});
  // If it splits K, the parts must meet in f32, and not in the result's dtype.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // It would assume 256 bytes, which XLA does not promise.
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(matrix, uint32_t{16});
  }
  return owned;
}

std::optional<cublasLtMatmulAlgo_t> Cublas::choose(cublasLtHandle_t handle,
                                                   const LibraryProduct& product) const {
  // It wants the scales' addresses, but only looks at their alignment.
  const auto [operation, a, b, d] =
      describe(product, reinterpret_cast<const char*>(kWorkspaceAlignment));
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic.checked()(handle, operation.get(), a.get(), b.get(), d.get(),
                                               d.get(), preference().get(), 1, &best, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return std::nullopt;
  check(cublasLtMatmulAlgoGetHeuristic.name, status);
  return found ? std::optional(best.algo) : std::nullopt;
}

void Cublas::multiply(cublasLtHandle_t handle, const LibraryProduct& product,
                      const cublasLtMatmulAlgo_t& algorithm, const Arguments& args,
                      CUstream stream) const {
  char* const workspace = static_cast<char*>(args.workspace);
  const auto [operation, a, b, d] = describe(product, workspace);
  const float alpha = 1, beta = 0;
  call(cublasLtMatmul, handle, operation.get(), &alpha, args.rhs.data, a.get(), args.lhs.data,
       b.get(), &beta, args.results[0], d.get(), args.results[0], d.get(), &algorithm,
       workspace + product.scratch_offset, LibraryProduct::kScratchBytes, stream);
}

}  // namespace jax_fp8::cuda
