// Compiled kernels on disk. No failure here is an error: it only costs a compile.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace jax_fp8::cuda {

class DiskCache {
 public:
  // An empty folder name turns the cache off. Past `capacity` bytes, the least recently used go.
  DiskCache(std::filesystem::path folder, uintmax_t capacity)
      : folder_(std::move(folder)), capacity_(capacity) {}

  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& value) const;

 private:
  void evict() const;

  std::filesystem::path folder_;
  uintmax_t capacity_;
};

// Sixteen hexadecimal digits. It guards against accidents, not against an adversary.
std::string digest(std::string_view bytes);

}  // namespace jax_fp8::cuda
