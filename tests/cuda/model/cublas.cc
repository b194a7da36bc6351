// The part of cuBLASLt that the backend calls, for FP8 on Hopper. It refuses what the library's
// manual rules out, and reads the scales where the manual says that they lie.
#include <algorithm>
#include <cstring>

#include "formats.h"
#include "state.h"

namespace machine::cublas {

using jax_fp8::DType;

enum Status { kSuccess = 0, kInvalidValue = 7, kExecutionFailed = 13, kNotSupported = 15 };
enum Type { kF32 = 0, kF16 = 2, kBF16 = 14, kE4M3 = 28, kE5M2 = 29 };
enum Mode { kScalar = 0, kOuterVector = 3, kVector128 = 4, kBlock128 = 5 };

struct Layout {
  int type;
  int64_t rows, columns, stride;

  int64_t element_bytes() const {
    return type == kF32 ? 4 : type == kE4M3 || type == kE5M2 ? 1 : 2;
  }
  int64_t bytes() const { return ((columns - 1) * stride + rows) * element_bytes(); }
};

struct Operation {
  int32_t transposes[2] = {}, modes[2] = {};
  const float* scales[2] = {};
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t alignments[4] = {256, 256, 256, 256}, reduction_schemes = 7;
};

struct Algorithm {
  uint64_t workspace_bytes, alignment, rest[6];
};

struct Heuristic {
  Algorithm algorithm;
  size_t workspace_bytes;
  int state;
};

template <typename T>
int assign(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof field) return kInvalidValue;
  return std::memcpy(&field, value, bytes), kSuccess;
}

int check(const Operation& operation, const Layout& a, const Layout& b, const Layout& d) {
  if (a.rows != b.rows || d.rows != a.columns || d.columns != b.columns) return kInvalidValue;
  if (operation.transposes[0] != 1 || operation.transposes[1] != 0) return kNotSupported;
  if (a.element_bytes() != 1 || b.element_bytes() != 1 || d.element_bytes() == 1 ||
      (a.type == kE5M2 && b.type == kE5M2)) {
    return kNotSupported;
  }
  for (const Layout* each : {&a, &b, &d}) {
    if (each->stride < each->rows) return kInvalidValue;
    if (each->stride * each->element_bytes() % 16 != 0) return kNotSupported;
  }
  for (const float* scale : operation.scales) {
    if (!scale || uintptr_t(scale) % 16 != 0) return kNotSupported;
  }
  const auto [left, right] = operation.modes;
  if (left == kOuterVector && right == kOuterVector) return kSuccess;
  const bool has_blocks = (left == kVector128 && (right == kVector128 || right == kBlock128)) ||
                          (left == kBlock128 && right == kVector128);
  return has_blocks && d.rows % 4 == 0 && d.columns % 4 == 0 ? kSuccess : kNotSupported;
}

// Of element k of an operand's column.
int64_t scale_index(int mode, const Layout& layout, int64_t column, int64_t k) {
  const int64_t steps = (layout.rows + 127) / 128;
  if (mode == kOuterVector) return column;
  if (mode == kVector128) return k / 128 * layout.columns + column;
  return column / 128 * ((steps + 3) / 4 * 4) + k / 128;
}

bool lies_in_a_buffer(const void* start, size_t bytes, bool writes) {
  const char* const begin = static_cast<const char*>(start);
  for (const Region& region : call_state.regions) {
    if (region.begin <= begin && begin + bytes <= region.begin + region.bytes) {
      return region.writable || !writes;
    }
  }
  return false;
}

void multiply(const Operation& operation, const void* const (&data)[2], const Layout (&layouts)[2],
              void* result, const Layout& d) {
  const auto value = [&](int side, int64_t column, int64_t k) {
    const Layout& layout = layouts[side];
    const uint8_t code = static_cast<const uint8_t*>(data[side])[column * layout.stride + k];
    return double{jax_fp8::decode(layout.type == kE4M3 ? DType::kE4M3FN : DType::kE5M2, code)} *
           operation.scales[side][scale_index(operation.modes[side], layout, column, k)];
  };
  for (int64_t column = 0; column < d.columns; ++column) {
    for (int64_t row = 0; row < d.rows; ++row) {
      double sum = 0;
      for (int64_t k = 0; k < layouts[0].rows; ++k) sum += value(0, row, k) * value(1, column, k);
      const int64_t at = column * d.stride + row;
      if (d.type == kF32) {
        static_cast<float*>(result)[at] = sum;
      } else {
        static_cast<uint16_t*>(result)[at] = d.type == kF16 ? f32_to_f16(sum) : f32_to_bf16(sum);
      }
    }
  }
}

extern "C" {

size_t cublasLtGetVersion() { return controls.cublas_version; }
const char* cublasLtGetStatusString(int status) {
  return status == kNotSupported ? "not supported" : "invalid value or failure";
}

// A handle's value is its context's.
int cublasLtCreate(intptr_t* handle) { return (*handle = current_context()) ? 0 : kInvalidValue; }

int cublasLtMatrixLayoutCreate(Layout** layout, int type, int64_t rows, int64_t columns,
                               int64_t stride) {
  return *layout = new Layout{type, rows, columns, stride}, kSuccess;
}
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, kSuccess; }

int cublasLtMatmulDescCreate(Operation** operation, int compute_type, int scale_type) {
  if (compute_type != 68 || scale_type != kF32) return kNotSupported;
  return *operation = new Operation, kSuccess;
}
int cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, kSuccess; }
int cublasLtMatmulDescSetAttribute(Operation* operation, int which, const void* value,
                                   size_t bytes) {
  if (which == 3 || which == 4) return assign(operation->transposes[which - 3], value, bytes);
  if (which == 17 || which == 18) return assign(operation->scales[which - 17], value, bytes);
  if (which == 31 || which == 32) return assign(operation->modes[which - 31], value, bytes);
  return kInvalidValue;
}

int cublasLtMatmulPreferenceCreate(Preference** made) { return *made = new Preference, kSuccess; }
int cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, kSuccess; }
int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int which, const void* value,
                                         size_t bytes) {
  if (which == 1) return assign(preference->workspace_bytes, value, bytes);
  if (which == 3) return assign(preference->reduction_schemes, value, bytes);
  if (which >= 5 && which <= 8) return assign(preference->alignments[which - 5], value, bytes);
  return kInvalidValue;
}

// Its algorithm needs all that the preference allows.
int cublasLtMatmulAlgoGetHeuristic(intptr_t handle, Operation* operation, Layout* a, Layout* b,
                                   Layout*, Layout* d, Preference* preference, int,
                                   Heuristic* results, int* found) {
  if (handle != current_context()) return kInvalidValue;
  if (const int status = check(*operation, *a, *b, *d)) return status;
  results->algorithm = {preference->workspace_bytes, std::ranges::max(preference->alignments), {}};
  return *found = !controls.cublas_declines, kSuccess;
}

int cublasLtMatmul(intptr_t handle, Operation* operation, const float* alpha, const void* a_data,
                   Layout* a, const void* b_data, Layout* b, const float* beta, const void*,
                   Layout*, void* result, Layout* d, const Algorithm* algorithm, void* workspace,
                   size_t workspace_bytes, intptr_t stream) {
  if (handle != stream || handle != current_context()) return kInvalidValue;
  if (const int status = check(*operation, *a, *b, *d)) return status;
  const uintptr_t addresses = uintptr_t(a_data) | uintptr_t(b_data) | uintptr_t(result);
  if (*alpha != 1 || *beta != 0 || addresses % algorithm->alignment != 0 ||
      uintptr_t(workspace) % 256 != 0 || workspace_bytes < algorithm->workspace_bytes) {
    return kNotSupported;
  }
  if (!lies_in_a_buffer(a_data, a->bytes(), false) ||
      !lies_in_a_buffer(b_data, b->bytes(), false) || !lies_in_a_buffer(result, d->bytes(), true) ||
      !lies_in_a_buffer(workspace, workspace_bytes, true)) {
    return kExecutionFailed;
  }
  return enqueue([=, operation = *operation, a = *a, b = *b, d = *d] {
    // The library may use all of its workspace, so nothing else can lie there.
    std::memset(workspace, 0xFF, workspace_bytes);
    multiply(operation, {a_data, b_data}, {a, b}, result, d);
    return std::string();
  });
}

}  // extern "C"
}  // namespace machine::cublas
