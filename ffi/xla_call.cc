#include "xla_call.h"

namespace jax_fp8 {
namespace {

namespace ffi = xla::ffi;

constexpr ffi::DataType xla_type_of(DType dtype) {
  switch (dtype) {
    case DType::kE4M3FN:
      return ffi::DataType::F8E4M3FN;
    case DType::kE5M2:
      return ffi::DataType::F8E5M2;
    case DType::kE4M3FNUZ:
      return ffi::DataType::F8E4M3FNUZ;
    case DType::kE5M2FNUZ:
      return ffi::DataType::F8E5M2FNUZ;
    case DType::kE3M4:
      return ffi::DataType::F8E3M4;
    case DType::kBF16:
      return ffi::DataType::BF16;
    case DType::kF16:
      return ffi::DataType::F16;
    case DType::kF32:
      return ffi::DataType::F32;
    case DType::kE8M0:
      return ffi::DataType::F8E8M0FNU;
    case DType::kBool:
      return ffi::DataType::PRED;
    case DType::kS32:
      return ffi::DataType::S32;
    case DType::kOther:
      break;
  }
  return ffi::DataType::INVALID;
}

DType dtype_from(ffi::DataType xla_type) {
  for (const ElementType& type : kElementTypes) {
    if (xla_type_of(type.dtype) == xla_type) return type.dtype;
  }
  return DType::kOther;
}

DType fp8_named(std::string_view name) {
  for (int i = 0; i < static_cast<int>(DType::kOther); ++i) {
    if (is_fp8(DType(i)) && name == name_of(DType(i))) return DType(i);
  }
  refuse("attribute 'formats' has '", name, "', which is not an FP8 format");
}

// A buffer of bytes takes the next of the formats, if one is left.
Buffer buffer_from(const ffi::AnyBuffer& buffer, std::string_view& formats) {
  const auto dims = buffer.dimensions();
  const auto name = buffer.element_type() == ffi::DataType::U8 ? take_token(formats) : "";
  const DType dtype = name.empty() ? dtype_from(buffer.element_type()) : fp8_named(name);
  return {dtype, buffer.untyped_data(), {dims.begin(), dims.size()}};
}

// Reads the C structures: jaxlib 0.10's Dictionary cannot ask whether a value is an array.
Attribute attribute_from(const XLA_FFI_Attrs& all, int64_t i) {
  const std::string_view name(all.names[i]->ptr, all.names[i]->len);
  if (all.types[i] == XLA_FFI_AttrType_STRING) {
    const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(all.attrs[i]);
    return {name, std::string_view(text.ptr, text.len)};
  }
  if (all.types[i] == XLA_FFI_AttrType_SCALAR) {
    const auto& [dtype, value] = *static_cast<const XLA_FFI_Scalar*>(all.attrs[i]);
    if (dtype == XLA_FFI_DataType_S64) return {name, *static_cast<const int64_t*>(value)};
    if (dtype == XLA_FFI_DataType_S32) return {name, int64_t{*static_cast<const int32_t*>(value)}};
  }
  if (all.types[i] == XLA_FFI_AttrType_ARRAY) {
    const auto& [dtype, size, data] = *static_cast<const XLA_FFI_Array*>(all.attrs[i]);
    if (dtype == XLA_FFI_DataType_S64) return {name, Ints(static_cast<const int64_t*>(data), size)};
    if (dtype == XLA_FFI_DataType_F32) return {name, Floats(static_cast<const float*>(data), size)};
  }
  return {name, {}};
}

}  // namespace

Call read_call(ffi::RemainingArgs operands, ffi::RemainingRets results, RawAttributes attributes) {
  Call call;
  call.operands.reserve(operands.size());
  call.attributes.reserve(attributes.all->size);
  for (int64_t i = 0; i < attributes.all->size; ++i) {
    call.attributes.push_back(attribute_from(*attributes.all, i));
  }
  // This one only gives buffers their dtypes, so no target sees it.
  std::string_view formats = call.text("formats").value_or("");
  std::erase_if(call.attributes, [](const Attribute& each) { return each.name == "formats"; });

  for (size_t i = 0; i < operands.size(); ++i) {
    call.operands.push_back(buffer_from(*operands.get<ffi::AnyBuffer>(i), formats));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    call.results.push_back(buffer_from(**results.get<ffi::AnyBuffer>(i), formats));
  }
  require(take_token(formats).empty(), "attribute 'formats' has more names than there are ",
          "uint8 buffers");
  return call;
}

}  // namespace jax_fp8
