#include "gemm_problem.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "scale_blocks.h"

namespace jax_fp8 {
namespace {

struct PrecisionInfo {
  std::string_view name;
  Accumulation accumulation;
  WidePrecision wide;
  bool fp8_only = false;
};

constexpr PrecisionInfo kPrecisions[] = {
    {"DEFAULT", Accumulation::kFast, WidePrecision::kTF32},
    {"HIGH", Accumulation::kPromoted, WidePrecision::kF32},
    {"HIGHEST", Accumulation::kPromoted, WidePrecision::kF32},
    {"ANY_F8_ANY_F8_F32", Accumulation::kPromoted, WidePrecision::kF32, true},
    {"ANY_F8_ANY_F8_ANY", Accumulation::kPromoted, WidePrecision::kF32, true},
    {"ANY_F8_ANY_F8_F32_FAST_ACCUM", Accumulation::kFast, WidePrecision::kF32, true},
    {"ANY_F8_ANY_F8_ANY_FAST_ACCUM", Accumulation::kFast, WidePrecision::kF32, true},
    {"BF16_BF16_F32", Accumulation::kF32, WidePrecision::kBF16},
    {"BF16_BF16_F32_X3", Accumulation::kF32, WidePrecision::kF32},
    {"BF16_BF16_F32_X6", Accumulation::kF32, WidePrecision::kF32},
    {"BF16_BF16_F32_X9", Accumulation::kF32, WidePrecision::kF32},
    {"F16_F16_F32", Accumulation::kF32, WidePrecision::kTF32},
    {"TF32_TF32_F32", Accumulation::kF32, WidePrecision::kTF32},
    {"TF32_TF32_F32_X3", Accumulation::kF32, WidePrecision::kF32},
    {"F32_F32_F32", Accumulation::kF32, WidePrecision::kF32},
};

// The names that belong to one side, in operands and attributes.
struct SideNames {
  std::string_view data, scale, index, contracting, batch, block;
};
constexpr SideNames kLhs{"lhs",       "lhs_scale", "lhs_index", "lhs_contracting",
                         "lhs_batch", "lhs_block"};
constexpr SideNames kRhs{"rhs",       "rhs_scale", "rhs_index", "rhs_contracting",
                         "rhs_batch", "rhs_block"};
constexpr SideNames kGate{"gate",           "gate_scale", "gate_index",
                          kRhs.contracting, kRhs.batch,   kRhs.block};

// One side as the caller described it.
struct Input {
  const SideNames* names;
  const Buffer *given = nullptr, *scale = nullptr, *index = nullptr;
  Buffer data = {};  // Without the stack's axis.
  Stack stack = {};
  Ints contracting = {}, batch = {};
  BlockSizes block = {};
  GroupScales group_scales = {};
  std::vector<int> free = {};
};

struct Inputs {
  Input lhs{&kLhs}, rhs{&kRhs}, gate{&kGate};
  const Buffer* group_sizes = nullptr;
  std::vector<const Buffer*> sides;
};

Inputs assign_roles(const Call& call) {
  const Roles roles(call, "lhs rhs",
                    {kLhs.data, kLhs.scale, kLhs.index, kRhs.data, kRhs.scale, kRhs.index,
                     kGate.data, kGate.scale, kGate.index, "group_sizes", "side"});
  Inputs in;
  for (Input* side : {&in.lhs, &in.rhs, &in.gate}) {
    side->given = roles.optional(side->names->data);
    side->scale = roles.optional(side->names->scale);
    side->index = roles.optional(side->names->index);
  }
  require(in.lhs.given && in.rhs.given, "'operands' must name both 'lhs' and 'rhs'");
  require(in.gate.given || !(in.gate.scale || in.gate.index), "'operands' must name 'gate' too");
  in.group_sizes = roles.optional("group_sizes");
  in.sides = roles.all("side");
  return in;
}

// `leading` axes, the group's, are neither free nor named by an attribute.
void check_input(const Call& call, Input& in, int leading) {
  const SideNames& names = *in.names;
  in.data = *in.given;
  require(is_float(in.data.dtype), names.data, " must be FP8, bf16, f16 or f32, not ",
          name_of(in.data.dtype));
  in.stack = take_stack(in.data, names.data, in.index, names.index);
  const auto contracting = call.integers(names.contracting);
  require(contracting.has_value(), "attribute '", names.contracting, "' is missing");
  in.contracting = *contracting;
  in.batch = call.integers(names.batch).value_or(Ints());

  bool named[kMaxRank] = {};
  for (Ints axes : {in.contracting, in.batch}) {
    for (int64_t axis : axes) {
      require(axis >= leading && axis < in.data.rank(), "axis ", axis, " is out of range for ",
              names.data, " of shape ", List{in.data.dims});
      require(!std::exchange(named[axis], true), "axis ", axis, " of ", names.data,
              " is named twice");
    }
  }
  for (int axis = leading; axis < in.data.rank(); ++axis) {
    if (!named[axis]) in.free.push_back(axis);
  }
  for (size_t i = 1; i < in.contracting.size(); ++i) {
    require(in.contracting[i] == in.contracting[i - 1] + 1, names.contracting, " ",
            List{in.contracting}, " must be adjacent axes, in increasing order");
  }
}

// `groups` is their number, if they cut K.
void check_input_scale(const Call& call, Input& in, std::optional<int64_t> groups) {
  const SideNames& names = *in.names;
  const auto block = call.integers(names.block);
  require(in.scale || !block, names.block, " is given without ", names.scale);
  if (!in.scale) return;
  in.block = groups ? check_group_scale(names.scale, *in.scale, in.data.dims, block, *groups,
                                        in.group_scales)
                    : check_scale(names.scale, *in.scale, in.data.dims, block);
}

// An axis of the result, and the axis of each operand that it walks (-1 for none).
struct ResultAxis {
  int64_t size;
  int lhs, rhs;
  IndexMap MappedArray::* group = &MappedArray::batch;
};

std::vector<ResultAxis> result_axes(const Input& lhs, const Input& rhs) {
  require(lhs.batch.size() == rhs.batch.size(), "lhs_batch and rhs_batch differ in length");
  std::vector<ResultAxis> axes;
  axes.reserve(kMaxRank);
  for (size_t i = 0; i < lhs.batch.size(); ++i) {
    const int left = lhs.batch[i], right = rhs.batch[i];
    const int64_t a = lhs.data.dims[left], b = rhs.data.dims[right];
    require(a == b || a == 1 || b == 1, "batch axes differ in size: ", a, " in lhs and ", b,
            " in rhs");
    axes.push_back({a == 1 ? b : a, a == 1 ? -1 : left, b == 1 ? -1 : right});
  }
  for (int axis : lhs.free) axes.push_back({lhs.data.dims[axis], axis, -1});
  for (int axis : rhs.free) axes.push_back({rhs.data.dims[axis], -1, axis});
  require(axes.size() <= kMaxRank, "the result's rank is past the limit of ", kMaxRank);
  return axes;
}

int64_t depth_of(const Input& in) {
  int64_t k = 1;
  for (int64_t axis : in.contracting) k *= in.data.dims[axis];
  return k;
}

int64_t k_stride_of(const Input& in) {
  return depth_of(in) > 1 ? in.data.stride(in.contracting.back()) : 1;
}

// Makes the innermost free axes that lie evenly in memory into the matrix's rows; the rest stay
// batch axes that the other operand shares. Returns the number of rows and their stride.
std::pair<int64_t, int64_t> claim_rows(const Input& in, std::span<ResultAxis> axes,
                                       IndexMap MappedArray::* group) {
  int64_t rows = 1, stride = 1;
  for (int i = static_cast<int>(axes.size()) - 1; i >= 0; --i) {
    const int64_t step = in.data.stride(in.free[i]);
    if (rows == 1 && axes[i].size != 1) {
      // Kernels need K or the rows contiguous. With a batch axis innermost, only one row is.
      if (step != 1 && k_stride_of(in) != 1) break;
      stride = step;
    }
    if (axes[i].size != 1 && step != rows * stride) break;
    rows *= axes[i].size;
    axes[i].group = group;
  }
  return {rows, stride};
}

void map_operand(const Input& in, std::span<const ResultAxis> axes, int ResultAxis::* source,
                 bool has_groups, GemmOperand& out) {
  out.dtype = in.data.dtype;
  out.data = in.data.data;
  out.stack = in.stack;
  out.group_scales = in.group_scales;
  if (in.scale) {
    out.scale.dtype = in.scale->dtype;
    out.scale.data = in.scale->data;
  }
  const auto map_scale = [&](IndexMap& map, int64_t size, int axis) {
    if (in.scale)
      map.append(size, axis < 0 ? 1 : in.block[axis], axis < 0 ? 0 : in.scale->stride(axis));
  };
  const auto map_batch = [&](int64_t size, int axis) {
    out.batch.append(size, 1, axis < 0 ? 0 : in.data.stride(axis));
    map_scale(out.scale.batch, size, axis);
  };
  if (has_groups) map_batch(in.data.dims[0], 0);
  for (const ResultAxis& axis : axes) {
    if (axis.group == &MappedArray::batch) {
      map_batch(axis.size, axis.*source);
    } else if (axis.*source >= 0) {
      map_scale(out.scale.rows, axis.size, axis.*source);
    }
  }
  for (int64_t axis : in.contracting) map_scale(out.scale.cols, in.data.dims[axis], axis);
  // With K = 1 both layouts describe the operand, and rows that lie side by side read faster.
  out.k_stride = depth_of(in) == 1 && out.row_stride == 1 ? 0 : k_stride_of(in);
}

MappedArray map_against_result(const Buffer& buffer, std::span<const ResultAxis> axes) {
  MappedArray out;
  out.dtype = buffer.dtype;
  out.data = buffer.data;
  int own = buffer.rank() - static_cast<int>(axes.size());
  for (const ResultAxis& axis : axes) {
    const bool broadcast = own < 0 || buffer.dims[own] == 1;
    (out.*axis.group).append(axis.size, 1, broadcast ? 0 : buffer.stride(own));
    ++own;
  }
  return out;
}

void map_epilogue(const Call& call, const Inputs& in, std::span<const ResultAxis> axes,
                  GemmProblem& p) {
  int64_t sizes[kMaxRank];
  std::ranges::transform(axes, sizes, &ResultAxis::size);
  const Ints shape(sizes, axes.size());
  p.epilogue = parse_epilogue(call.text("epilogue").value_or(""),
                              in.sides.size() + (in.gate.given != nullptr),
                              call.floats("constants").value_or(Floats()));
  p.sides.reserve(in.sides.size());
  for (const Buffer* side : in.sides) {
    require(side->dtype <= DType::kBool, "side operand ", p.sides.size(),
            " must be FP8, e8m0, bf16, f16, f32 or bool, not ", name_of(side->dtype));
    const bool fits = side->dims.size() <= shape.size() &&
                      std::equal(side->dims.rbegin(), side->dims.rend(), shape.rbegin(),
                                 [](int64_t own, int64_t full) { return own == 1 || own == full; });
    require(fits, "side operand ", p.sides.size(), " of shape ", List{side->dims},
            " does not broadcast to the result's shape ", List{shape});
    p.sides.push_back(map_against_result(*side, axes));
  }
  require(call.results.size() == p.epilogue.results.size(), "the epilogue has ",
          p.epilogue.results.size(), " results, but the call has ", call.results.size());
  for (const Buffer& result : call.results) {
    const size_t i = p.results.size();
    const bool absmax = p.epilogue.results[i].absmax;
    require(is_float(result.dtype) || (result.dtype == DType::kBool && !absmax), "result ", i,
            " must be FP8, bf16, f16 or f32, not ", name_of(result.dtype));
    const Ints expected = absmax ? Ints() : shape;
    require(std::ranges::equal(result.dims, expected), "result ", i, " has shape ",
            List{result.dims}, " but must have shape ", List{expected});
    p.results.push_back(map_against_result(result, axes));
  }
  double extent = 1;
  for (int64_t size : shape) extent *= std::max<int64_t>(size, 1);
  require(extent <= 0x1p56, "the product's shape ", List{shape}, " is too large");
}

void check_groups(const Inputs& in) {
  const Buffer& sizes = *in.group_sizes;
  require(in.lhs.data.rank() == 2 && in.rhs.data.rank() == 3 && in.lhs.contracting.size() == 1 &&
              in.lhs.batch.empty(),
          "a grouped product needs a matrix lhs, a rank-3 rhs, one contracting axis and no batch");
  require(sizes.dtype == DType::kS32 && sizes.rank() == 1 && sizes.dims[0] == in.rhs.data.dims[0],
          "group_sizes must be int32 of shape [", in.rhs.data.dims[0], "], not ",
          name_of(sizes.dtype), " of shape ", List{sizes.dims});
}

int64_t check_groups_along_k(const Inputs& in) {
  for (const Input* side : {&in.lhs, &in.rhs}) {
    require(side->data.rank() == 2 && !side->index && side->batch.empty() &&
                side->contracting.size() == 1 && side->contracting[0] == 0,
            "a grouped product needs a rank-3 rhs, or else two matrices that contract their rows");
  }
  return check_group_sizes(*in.group_sizes);
}

void read_precision(const Call& call, const Inputs& in, GemmProblem& p) {
  const std::string_view name = call.text("precision").value_or("DEFAULT");
  const PrecisionInfo* info = std::ranges::find(kPrecisions, name, &PrecisionInfo::name);
  if (info == std::end(kPrecisions)) {
    std::string known;
    for (const PrecisionInfo& each : kPrecisions) known.append(" ").append(each.name);
    refuse("unknown precision '", name, "'; the known ones are", known);
  }
  require(!info->fp8_only || (is_fp8(in.lhs.data.dtype) && is_fp8(in.rhs.data.dtype)), "precision ",
          name, " needs two FP8 operands, not ", name_of(in.lhs.data.dtype), " and ",
          name_of(in.rhs.data.dtype));
  p.accumulation = info->accumulation;
  p.wide_precision = info->wide;
}

// The gate shares the rhs's maps, and so its plan.
GemmOperand describe_gate(const Call& call, Inputs& in, GemmOperand like_rhs) {
  check_input(call, in.gate, 0);
  const auto are_alike = [](const Buffer* a, const Buffer* b) {
    return a && b ? a->dtype == b->dtype && std::ranges::equal(a->dims, b->dims) : a == b;
  };
  require(are_alike(&in.gate.data, &in.rhs.data) && are_alike(in.gate.scale, in.rhs.scale),
          "gate and gate_scale must have the shapes and dtypes of rhs and rhs_scale");
  like_rhs.data = in.gate.data.data;
  like_rhs.stack = in.gate.stack;
  if (in.gate.scale) like_rhs.scale.data = in.gate.scale->data;
  return like_rhs;
}

GemmProblem describe(const Call& call, bool is_member) {
  call.check_envelope({"operands", kLhs.contracting, kRhs.contracting, kLhs.batch, kRhs.batch,
                       kLhs.block, kRhs.block, "precision", "epilogue", "constants"});
  Inputs in = assign_roles(call);
  require(is_member || !in.gate.given, "only jax_fp8_multi_gemm takes a gate");
  GemmProblem p;
  p.groups_cut_k = in.group_sizes && in.rhs.given->rank() == 2;
  p.grouped = in.group_sizes && !p.groups_cut_k;
  if (in.group_sizes) p.group_sizes = static_cast<const int32_t*>(in.group_sizes->data);
  check_input(call, in.lhs, 0);
  check_input(call, in.rhs, p.grouped);
  std::optional<int64_t> groups_along_k;
  if (p.groups_cut_k) groups_along_k = check_groups_along_k(in);
  check_input_scale(call, in.lhs, groups_along_k);
  check_input_scale(call, in.rhs, groups_along_k);
  read_precision(call, in, p);
  const bool k_matches = std::ranges::equal(
      in.lhs.contracting, in.rhs.contracting,
      [&](int64_t a, int64_t b) { return in.lhs.data.dims[a] == in.rhs.data.dims[b]; });
  require(k_matches, "contracting axes differ: ", List{in.lhs.contracting}, " of lhs ",
          List{in.lhs.data.dims}, " and ", List{in.rhs.contracting}, " of rhs ",
          List{in.rhs.data.dims});
  p.k = depth_of(in.lhs);
  if (p.grouped) {
    check_groups(in);
    p.batch = in.rhs.data.dims[0];
  }

  std::vector<ResultAxis> axes = result_axes(in.lhs, in.rhs);
  if (groups_along_k) axes.insert(axes.begin(), {*groups_along_k, -1, -1});
  const auto free_axes = std::span(axes).last(in.lhs.free.size() + in.rhs.free.size());
  const auto lhs_axes = free_axes.first(in.lhs.free.size());
  const auto rhs_axes = free_axes.last(in.rhs.free.size());
  // A single column is stored just like a single row, and epilogues vectorize along rows.
  const bool transposed = !p.grouped && !is_member &&
                          std::ranges::all_of(rhs_axes, [](auto& axis) { return axis.size == 1; });
  GemmOperand &left = transposed ? p.rhs : p.lhs, &right = transposed ? p.lhs : p.rhs;
  std::tie(transposed ? p.n : p.m, left.row_stride) =
      claim_rows(in.lhs, lhs_axes, transposed ? &MappedArray::cols : &MappedArray::rows);
  std::tie(transposed ? p.m : p.n, right.row_stride) =
      claim_rows(in.rhs, rhs_axes, transposed ? &MappedArray::rows : &MappedArray::cols);
  map_epilogue(call, in, axes, p);
  map_operand(in.lhs, axes, &ResultAxis::lhs, false, left);
  map_operand(in.rhs, axes, &ResultAxis::rhs, p.grouped, right);
  for (const ResultAxis& axis : axes) {
    if (axis.group == &MappedArray::batch) p.batch *= axis.size;
  }
  if (in.gate.given) p.gate = describe_gate(call, in, p.rhs);
  return p;
}

}  // namespace

GemmProblem describe_gemm(const Call& call) { return describe(call, false); }

GemmProblem describe_member_gemm(const Call& call) { return describe(call, true); }

}  // namespace jax_fp8
