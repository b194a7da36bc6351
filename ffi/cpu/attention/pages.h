// Finds one head's keys or values, and their scales, through any page table.
#pragma once

#include <array>

#include "cpu/attention/mask.h"

namespace jax_fp8::cpu {

class PageReader {
 public:
  PageReader(const Kernels& kernels, const Vectors& vectors, int64_t length, Arena& arena);

  void start_head(int64_t head);

  // Where they lie, if that is within one page. Otherwise they are brought together in scratch
  // memory, which stays in cache and holds them until the next call.
  Window vectors(Range keys) const;
  // Where each vector begins, for FewArgs::places. Null unless they lie in pages, each in one
  // piece.
  const char* const* places(Range keys);
  // The scale of each key at one depth, and of each depth at one key. `out` needs room for a group
  // more than it gets.
  void scales_of_keys(Range keys, int64_t depth, float* out) const;
  void scales_of_depths(int64_t key, float* out) const;

 private:
  static constexpr int64_t kNoPage = -1;

  int64_t page_of(int64_t key) const;
  // Calls visit(page, positions in it, keys before those) for each page that these keys lie in.
  template <typename Visit>
  void for_each_page(Range keys, Visit visit) const;
  Window in_page(int64_t page, Range positions) const;
  const void* scales_of_page(int64_t page, int64_t offset) const;

  const Kernels& kernels_;
  const Vectors& v_;
  const int64_t length_;
  float* const together_;
  std::array<const char*, kBlockKeys + kVectorsAhead> places_;

  const void *data_ = nullptr, *scale_ = nullptr;
  const int32_t* table_ = nullptr;
};

}  // namespace jax_fp8::cpu
