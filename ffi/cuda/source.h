// Writes the generated part of a kernel: constants and index arithmetic, followed by an #include
// of the hand-written part.
#pragma once

#include <locale>
#include <sstream>
#include <string>

#include "index_map.h"

namespace jax_fp8::cuda {

struct KernelFile {
  const char* name;
  const char* text;
};
// The files of kernels/, which the build embeds.
std::span<const KernelFile> kernel_files();
// Of those and of the planners, as they were at build time.
const char* source_digest();

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());  // A program's locale could group digits.
  (out << ... << parts);
  return out.str();
}

// The device's name for an element type.
inline std::string type_literal(DType dtype) {
  return text("Type::", dtype == DType::kBool ? "boolean" : name_of(dtype));
}

// An expression for map.offset(index), where `index` names a u32.
inline std::string offset_expression(const IndexMap& map, std::string_view index) {
  std::string sum = "i64{0}";
  int64_t inner = 1;
  for (size_t i = map.axes().size(); i-- > 0;) {
    const auto [size, block, stride] = map.axes()[i];
    if (stride != 0) {
      const std::string wrap = i > 0 ? text(" % ", size, "u") : "";
      sum += text(" + i64(", index, " / ", inner, "u", wrap, " / ", block, "u) * ", stride);
    }
    inner *= size;
  }
  return sum;
}

// The largest number that divides every offset of the map; 0 if they are all 0.
inline int64_t common_stride(const IndexMap& map) {
  int64_t common = 0;
  for (const IndexMap::Axis& axis : map.axes()) common = std::gcd(common, axis.stride);
  return common;
}

class Source {
 public:
  template <typename... Parts>
  void line(const Parts&... parts) {
    text_ += text(parts..., '\n');
  }
  void include(std::string_view file) { line("#include \"", file, "\""); }

  template <typename Value>
  void constant(std::string_view type, std::string_view name, const Value& value) {
    line("static constexpr ", type, " ", name, " = ", value, ";");
  }
  void integer(std::string_view name, int64_t value) { constant("int", name, value); }
  void offset(std::string_view name, int64_t value) { constant("i64", name, value); }
  void flag(std::string_view name, bool value) { constant("bool", name, value ? "true" : "false"); }
  void type(std::string_view name, DType dtype) { constant("Type", name, type_literal(dtype)); }

  const std::string& str() const { return text_; }

 private:
  std::string text_;
};

}  // namespace jax_fp8::cuda
