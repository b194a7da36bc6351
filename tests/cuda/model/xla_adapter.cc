// Lets XLA's CPU runtime call the real CUDA handlers. It gives them a stream and scratch memory,
// runs the initialize stage, and captures the execute stage as a graph if the handler allows it.
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "state.h"
#include "xla/ffi/api/c_api.h"

namespace machine {
namespace {

struct Target {
  XLA_FFI_Handler *initialize, *execute;
  bool joins_graphs = false;
} targets[3];

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = reinterpret_cast<void*>(intptr_t{controls.device + 1});
  return nullptr;
}

XLA_FFI_Error* allocate(XLA_FFI_DeviceMemory_Allocate_Args* args) {
  if (args->alignment > 16) fail("XLA gives no scratch memory that is aligned to over 16 bytes");
  args->data = std::memset(std::malloc(args->size), 0xFF, args->size);
  call_state.regions.push_back({static_cast<char*>(args->data), args->size, true});
  return nullptr;
}

XLA_FFI_Error* release(XLA_FFI_DeviceMemory_Free_Args* args) {
  std::erase_if(call_state.regions, [&](const Region& r) { return r.begin == args->data; });
  std::free(args->data);
  return nullptr;
}

void add_regions(void** buffers, int64_t count, bool results) {
  for (int64_t i = 0; i < count; ++i) {
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(buffers[i]);
    const auto is = [&](auto... types) { return ((buffer.dtype == types) || ...); };
    size_t bytes = is(XLA_FFI_DataType_F32, XLA_FFI_DataType_S32)    ? 4
                   : is(XLA_FFI_DataType_BF16, XLA_FFI_DataType_F16) ? 2
                                                                     : 1;
    for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
    if (results && bytes) std::memset(buffer.data, 0xA5, bytes);
    call_state.regions.push_back({static_cast<char*>(buffer.data), bytes, results});
  }
}

XLA_FFI_Error* replay(const XLA_FFI_Api& api) {
  ++std::atomic_ref(controls.graph_replays);
  for (const auto& work : call_state.graph) {
    const std::string error = work();
    if (error.empty()) continue;
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.c_str(),
                                   XLA_FFI_Error_Code_INTERNAL};
    return api.XLA_FFI_Error_Create(&args);
  }
  return nullptr;
}

template <int kIndex>
XLA_FFI_Error* adapt(XLA_FFI_CallFrame* frame) {
  Target& target = targets[kIndex];
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Error* error = target.execute(frame);
    const auto* extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
    target.joins_graphs =
        extension->metadata->traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
    return error;
  }
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = get_stream;
  api.XLA_FFI_DeviceMemory_Allocate = allocate;
  api.XLA_FFI_DeviceMemory_Free = release;
  XLA_FFI_CallFrame own = *frame;
  own.api = &api;
  call_state = {};
  add_regions(frame->args.args, frame->args.size, false);
  add_regions(frame->rets.rets, frame->rets.size, true);

  own.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = target.initialize(&own)) return error;
  own.stage = XLA_FFI_ExecutionStage_EXECUTE;
  call_state.capturing = target.joins_graphs;
  if (XLA_FFI_Error* error = target.execute(&own)) return error;
  return target.joins_graphs ? replay(api) : nullptr;
}

}  // namespace

extern "C" XLA_FFI_Handler* adapter(int index, XLA_FFI_Handler* initialize,
                                    XLA_FFI_Handler* execute) {
  constexpr XLA_FFI_Handler* kAdapters[] = {adapt<0>, adapt<1>, adapt<2>};
  targets[index] = {initialize, execute};
  return kAdapters[index];
}

}  // namespace machine
