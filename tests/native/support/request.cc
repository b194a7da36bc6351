#include "support/request.h"

#include "cpu/targets.h"

namespace jax_fp8::test {

Call Request::call() const {
  Call call;
  for (const Array& array : operands) call.operands.push_back(array.buffer());
  for (const Array& array : results) call.results.push_back(array.buffer());
  for (const auto& [name, value] : attributes) {
    std::visit([&, &name = name](const auto& held) { call.attributes.push_back({name, held}); },
               value);
  }
  return call;
}

Request Request::with_fresh_results() const {
  Request copy = *this;
  for (Array& result : copy.results) result = allocate(result.dtype, result.dims);
  return copy;
}

std::ostream& operator<<(std::ostream& out, const Request& request) {
  for (const Array& array : request.operands)
    out << name_of(array.dtype) << List{array.dims} << ' ';
  out << "->";
  for (const Array& array : request.results) out << ' ' << name_of(array.dtype) << List{array.dims};
  for (const auto& [name, value] : request.attributes) {
    if (auto* number = std::get_if<int64_t>(&value)) out << ' ' << name << '=' << *number;
    if (auto* text = std::get_if<std::string>(&value)) out << ' ' << name << "='" << *text << "'";
    if (auto* list = std::get_if<Shape>(&value)) out << ' ' << name << '=' << List{*list};
  }
  return out;
}

std::string refusal(const Request& request) {
  try {
    if (request.target == Target::kGemm) describe_gemm(request.call());
    if (request.target == Target::kReduce) describe_reduce(request.call());
    if (request.target == Target::kQuantize) describe_quantize(request.call());
    if (request.target == Target::kAttention) describe_attention(request.call());
    if (request.target == Target::kWrite) describe_write(request.call());
    if (request.target == Target::kMultiGemm) describe_multi_gemm(request.call());
    if (request.target == Target::kRows) describe_rows(request.call());
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

void run(Target target, const Call& call, const Level& level, const cpu::Pool& pool) {
  const cpu::Target& row = cpu::kTargets[static_cast<int>(target)];
  if (!row.prepare) return row.run(call, level.kernels, pool);
  std::vector<void*> addresses;
  for (const auto* buffers : {&call.operands, &call.results}) {
    for (const Buffer& buffer : *buffers) addresses.push_back(buffer.data);
  }
  row.prepare(call)->run_on(addresses, level.kernels, pool);
}

Launches run(const Request& request, const Level& level) {
  for (auto& count : cpu::launch_counts) count = 0;
  run(request.target, request.call(), level, {});
  Launches launches = 0;
  for (size_t i = 0; i < std::size(cpu::launch_counts); ++i) {
    if (cpu::launch_counts[i]) launches |= just(static_cast<Kernel>(i));
  }
  return launches;
}

}  // namespace jax_fp8::test
