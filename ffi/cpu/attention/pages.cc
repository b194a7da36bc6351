#include "cpu/attention/pages.h"

#include <cstring>

namespace jax_fp8::cpu {
namespace {

// Repeated, it is zero or NaN in this dtype.
int stray_byte(Stray stray, DType dtype) {
  return stray == Stray::kZeros ? 0 : format_of(dtype).fnuz ? 0x80 : 0xFF;
}

int64_t block_floats(const Vectors& v, int64_t length) {
  const int64_t bytes = std::min(length, kBlockKeys) * v.depth * size_of(v.dtype);
  return v.pages.table.present() ? ceil_div(bytes, 4) : 0;
}

void copy_rows(const Window& from, char* to, int64_t to_stride) {
  const int64_t size = size_of(from.dtype), bytes = from.cols * size;
  const char* row = static_cast<const char*>(from.data);
  if (from.stride == from.cols && to_stride == bytes) {
    std::memcpy(to, row, from.rows * bytes);
    return;
  }
  for (int64_t i = 0; i < from.rows; ++i)
    std::memcpy(to + i * to_stride, row + i * from.stride * size, bytes);
}

}  // namespace

PageReader::PageReader(const Kernels& kernels, const Vectors& vectors, int64_t length, Arena& arena)
    : kernels_(kernels),
      v_(vectors),
      length_(length),
      together_(arena.take(block_floats(vectors, length))) {}

void PageReader::start_head(int64_t head) {
  data_ = advance(v_.data, v_.dtype, v_.stack.offset() + v_.heads.offset(head));
  if (v_.scale.present())
    scale_ = advance(v_.scale.data, v_.scale.dtype, v_.scale.batch.offset(head));
  if (const MappedArray& table = v_.pages.table; table.present())
    table_ = static_cast<const int32_t*>(table.data) + table.batch.offset(head);
}

int64_t PageReader::page_of(int64_t key) const {
  if (!table_) return 0;
  const int64_t entry = table_[key / v_.pages.positions];
  const int64_t page = std::clamp<int64_t>(entry, 0, v_.pages.count - 1);
  return page == entry || v_.pages.stray == Stray::kClamp ? page : kNoPage;
}

template <typename Visit>
void PageReader::for_each_page(Range keys, Visit visit) const {
  int64_t first = table_ ? keys.start % v_.pages.positions : keys.start;
  for (int64_t done = 0; done < keys.count; first = 0) {
    const int64_t count = std::min(keys.count - done, v_.pages.positions - first);
    visit(page_of(keys.start + done), Range{first, count}, done);
    done += count;
  }
}

Window PageReader::in_page(int64_t page, Range positions) const {
  const int64_t within = positions.start * (v_.along_depth ? v_.stride : 1);
  const void* first = advance(data_, v_.dtype, page * v_.pages.stride + within);
  if (v_.along_depth) return {v_.dtype, first, positions.count, v_.depth, v_.stride};
  return {v_.dtype, first, v_.depth, positions.count, v_.stride};
}

Window PageReader::vectors(Range keys) const {
  if (!table_) return in_page(0, keys);
  const int64_t start = keys.start % v_.pages.positions, own = page_of(keys.start);
  if (start + keys.count <= v_.pages.positions && own != kNoPage)
    return in_page(own, {start, keys.count});

  Window all = in_page(0, {0, keys.count});
  all.data = together_;
  all.stride = all.cols;
  const int64_t size = size_of(v_.dtype), stride = all.stride * size;
  for_each_page(keys, [&](int64_t page, Range positions, int64_t done) {
    char* to = reinterpret_cast<char*>(together_) + done * (v_.along_depth ? stride : size);
    const Window part = in_page(std::max<int64_t>(page, 0), positions);
    if (page != kNoPage) return copy_rows(part, to, stride);
    for (int64_t i = 0; i < part.rows; ++i)
      std::memset(to + i * stride, stray_byte(v_.pages.stray, v_.dtype), part.cols * size);
  });
  return all;
}

const char* const* PageReader::places(Range keys) {
  if (!table_ || !v_.along_depth) return nullptr;
  const int64_t size = size_of(v_.dtype), wanted = keys.count + kVectorsAhead;
  const int64_t count = std::min(wanted, length_ - keys.start);
  for_each_page({keys.start, count}, [&](int64_t page, Range positions, int64_t done) {
    // One vector stands for all of those that no page has.
    if (page == kNoPage)
      std::memset(together_, stray_byte(v_.pages.stray, v_.dtype), v_.depth * size);
    const void* first = page == kNoPage ? together_ : in_page(page, positions).data;
    const int64_t stride = page == kNoPage ? 0 : v_.stride * size;
    for (int64_t i = 0; i < positions.count; ++i)
      places_[done + i] = static_cast<const char*>(first) + i * stride;
  });
  std::fill(places_.begin() + count, places_.begin() + wanted, places_[0]);
  return places_.data();
}

const void* PageReader::scales_of_page(int64_t page, int64_t offset) const {
  return advance(scale_, v_.scale.dtype, v_.pages.scales.offset(page) + offset);
}

void PageReader::scales_of_keys(Range keys, int64_t depth, float* out) const {
  const MappedArray& scale = v_.scale;
  const int64_t offset = scale.cols.offset(depth);
  for_each_page(keys, [&](int64_t page, Range positions, int64_t done) {
    if (page == kNoPage) return void(std::fill_n(out + done, positions.count, 1.f));
    gather(kernels_, scale.dtype, scales_of_page(page, offset), scale.rows, positions, out + done);
  });
}

void PageReader::scales_of_depths(int64_t key, float* out) const {
  const MappedArray& scale = v_.scale;
  const int64_t page = page_of(key);
  if (page == kNoPage) return void(std::fill_n(out, v_.depth, 1.f));
  const void* first = scales_of_page(page, scale.rows.offset(key % v_.pages.positions));
  gather(kernels_, scale.dtype, first, scale.cols, {0, v_.depth}, out);
}

}  // namespace jax_fp8::cpu
