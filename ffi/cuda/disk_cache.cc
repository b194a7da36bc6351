// A file holds the whole key, the value's digest and the value, so neither a damaged file nor two
// keys with one name can give a wrong kernel.
#include "cuda/disk_cache.h"

#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

namespace jax_fp8::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 16;

// The folder is the user's choice, and may hold other files.
bool is_digest(const std::string& name) {
  return name.size() == kDigestLength && name.find_first_not_of("0123456789abcdef") == name.npos;
}

}  // namespace

std::string digest(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;  // FNV-1a.
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001B3;
  char digits[kDigestLength + 1];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, hash);
  return digits;
}

std::optional<std::string> DiskCache::read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream bytes;
  bytes << std::ifstream(folder_ / digest(key), std::ios::binary).rdbuf();
  const std::string file = bytes.str();
  if (file.size() < key.size() + kDigestLength || !file.starts_with(key)) return std::nullopt;
  std::string value = file.substr(key.size() + kDigestLength);
  if (file.compare(key.size(), kDigestLength, digest(value)) != 0) return std::nullopt;
  std::error_code error;
  fs::last_write_time(folder_ / digest(key), fs::file_time_type::clock::now(), error);
  return value;
}

void DiskCache::write(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  std::string temporary = folder_ / "partial-XXXXXX";
  const int descriptor = mkstemp(temporary.data());
  if (descriptor < 0) return;
  close(descriptor);
  std::ofstream file(temporary, std::ios::binary);
  file << key << digest(value) << value;
  file.close();
  if (file) fs::rename(temporary, folder_ / digest(key), error);
  if (!file || error) fs::remove(temporary, error);
  evict();
}

void DiskCache::evict() const {
  struct File {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<File> files;
  std::error_code error;
  for (fs::directory_iterator at(folder_, error), end; at != end; at.increment(error)) {
    if (!is_digest(at->path().filename())) continue;
    const uintmax_t bytes = at->file_size(error);
    if (!error) files.push_back({at->last_write_time(error), bytes, at->path()});
  }
  std::ranges::sort(files, std::greater{}, &File::used);
  uintmax_t total = 0;
  for (const File& file : files) {
    total += file.bytes;
    if (total > capacity_) fs::remove(file.path, error);
  }
}

}  // namespace jax_fp8::cuda
