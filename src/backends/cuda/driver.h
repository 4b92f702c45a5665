#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "backends/cuda/library_function.h"

// The part of the CUDA driver's interface that we use, declared here so that building needs no
// toolkit. A test compares it with `cuda.h`. Device addresses are pointers, as everywhere else.
namespace narrowgauge::cuda {

// The driver reads and writes these as ints.
// NOLINTBEGIN(performance-enum-size)
enum class Status : int { success = 0, out_of_memory = 2, no_device = 100, not_found = 500 };

enum class DeviceAttribute : int {
  multiprocessors = 16,
  capability_major = 75,
  capability_minor = 76,
  max_shared_bytes_per_block = 97,
};

enum class FunctionAttribute : int {
  max_threads = 0,
  static_shared_bytes = 1,
  max_dynamic_shared_bytes = 8,
  shared_carveout_percent = 9,
};

enum class PointerAttribute : int { memory_type = 2, device_index = 9 };
enum class MemoryType : int { pageable = 0, pinned = 1 };
enum class CaptureMode : int { thread_local_checks = 1 };
enum class CaptureStatus : int { none = 0 };

enum class TensorElement : int { u8 = 0 };
enum class TensorInterleave : int { none = 0 };
enum class TensorSwizzle : int { bytes_128 = 3 };
enum class TensorL2Promotion : int { bytes_256 = 3 };
enum class TensorFill : int { zero = 0 };

struct LaunchAttribute {
  enum class Id : int { cluster_shape = 4, programmatic_serialization = 6 };

  Id id = {};
  alignas(8) std::array<unsigned, 16> value = {};
};
// NOLINTEND(performance-enum-size)

struct LaunchConfig {
  std::array<unsigned, 3> grid = {};
  std::array<unsigned, 3> block = {};
  unsigned shared_bytes = 0;
  Stream stream = nullptr;
  const LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

using ContextHandle = struct OpaqueContext*;
using ModuleHandle = struct OpaqueModule*;
using FunctionHandle = struct OpaqueFunction*;
using EventHandle = struct OpaqueEvent*;
using GraphHandle = struct OpaqueGraph*;
using GraphNodeHandle = struct OpaqueGraphNode*;
using ExecutableGraphHandle = struct OpaqueExecutableGraph*;

struct KernelNode {
  FunctionHandle function = nullptr;
  std::array<unsigned, 3> grid = {};
  std::array<unsigned, 3> block = {};
  unsigned shared_bytes = 0;
  const void** params = nullptr;
  std::array<void*, 3> unused = {};
};

/// By default, a node waits for the end of the one before.
struct GraphEdge {
  std::uint8_t from_port = 0;
  std::uint8_t to_port = 0;
  std::uint8_t type = 0;
  std::array<std::uint8_t, 5> reserved = {};

  /// It waits only for `allow_next_kernel`.
  [[nodiscard]] static constexpr GraphEdge programmatic() { return {.from_port = 1, .type = 1}; }
};

[[nodiscard]] std::string describe(Status status);

struct Driver {
  template <class... Arguments>
  using Call = LibraryFunction<Status(Arguments...)>;

  void* library = nullptr;

  Call<unsigned> init{library, "cuInit"};
  Call<int*> version{library, "cuDriverGetVersion"};
  Call<Status, const char**> error_string{library, "cuGetErrorString"};

  Call<int*> device_count{library, "cuDeviceGetCount"};
  Call<int*, int> device{library, "cuDeviceGet"};
  Call<char*, int, int> device_name{library, "cuDeviceGetName"};
  Call<int*, DeviceAttribute, int> device_attribute{library, "cuDeviceGetAttribute"};

  Call<ContextHandle*, int> retain_primary_context{library, "cuDevicePrimaryCtxRetain"};
  Call<ContextHandle*> current_context{library, "cuCtxGetCurrent"};
  Call<ContextHandle> push_context{library, "cuCtxPushCurrent_v2"};
  Call<ContextHandle*> pop_context{library, "cuCtxPopCurrent_v2"};

  Call<std::size_t*, std::size_t*> memory_info{library, "cuMemGetInfo_v2"};
  Call<void**, std::size_t> allocate{library, "cuMemAlloc_v2"};
  Call<void*> free{library, "cuMemFree_v2"};
  Call<void*, const void*, std::size_t, Stream> copy{library, "cuMemcpyAsync"};
  Call<void*, unsigned char, std::size_t, Stream> fill{library, "cuMemsetD8Async"};
  Call<unsigned, PointerAttribute*, void**, const void*> pointer_attributes{
      library, "cuPointerGetAttributes"};

  Call<Stream*, unsigned> create_stream{library, "cuStreamCreate"};
  Call<Stream> destroy_stream{library, "cuStreamDestroy_v2"};
  Call<Stream> synchronize{library, "cuStreamSynchronize"};

  Call<EventHandle*, unsigned> create_event{library, "cuEventCreate"};
  Call<EventHandle> destroy_event{library, "cuEventDestroy_v2"};
  Call<EventHandle, Stream> record_event{library, "cuEventRecord"};
  Call<float*, EventHandle, EventHandle> elapsed_milliseconds{library, "cuEventElapsedTime_v2"};

  Call<Stream, CaptureMode> begin_capture{library, "cuStreamBeginCapture_v2"};
  Call<Stream, GraphHandle*> end_capture{library, "cuStreamEndCapture"};
  Call<Stream, CaptureStatus*> capture_status{library, "cuStreamIsCapturing"};
  Call<GraphHandle*, unsigned> create_graph{library, "cuGraphCreate"};
  Call<GraphNodeHandle*, GraphHandle, const GraphNodeHandle*, std::size_t, const KernelNode*>
      add_kernel_node{library, "cuGraphAddKernelNode_v2"};
  Call<GraphNodeHandle, LaunchAttribute::Id, const void*> set_node_attribute{
      library, "cuGraphKernelNodeSetAttribute"};
  Call<GraphHandle, const GraphNodeHandle*, const GraphNodeHandle*, const GraphEdge*, std::size_t>
      add_edges{library, "cuGraphAddDependencies_v2"};
  Call<GraphHandle> destroy_graph{library, "cuGraphDestroy"};
  Call<ExecutableGraphHandle*, GraphHandle, std::uint64_t> instantiate_graph{
      library, "cuGraphInstantiateWithFlags"};
  Call<ExecutableGraphHandle> destroy_executable_graph{library, "cuGraphExecDestroy"};
  Call<ExecutableGraphHandle, Stream> launch_graph{library, "cuGraphLaunch"};

  Call<ModuleHandle*, const void*> load_module{library, "cuModuleLoadData"};
  Call<FunctionHandle*, ModuleHandle, const char*> function{library, "cuModuleGetFunction"};
  Call<int*, FunctionAttribute, FunctionHandle> function_attribute{library, "cuFuncGetAttribute"};
  Call<FunctionHandle, FunctionAttribute, int> set_function_attribute{library,
                                                                      "cuFuncSetAttribute"};
  Call<const LaunchConfig*, FunctionHandle, const void**, void**> launch{library,
                                                                         "cuLaunchKernelEx"};

  Call<void*, TensorElement, std::uint32_t, const void*, const std::uint64_t*, const std::uint64_t*,
       const std::uint32_t*, const std::uint32_t*, TensorInterleave, TensorSwizzle,
       TensorL2Promotion, TensorFill>
      encode_tensor_map{library, "cuTensorMapEncodeTiled"};
};

/// Opens the driver on first use, and never closes it. Throws `DeviceError` if there is none.
[[nodiscard]] const Driver& driver();

/// The deleter ignores failure: at exit the driver may have shut down first.
template <class Opaque>
[[nodiscard]] std::shared_ptr<Opaque> own(Opaque* handle, const Driver::Call<Opaque*>& destroy) {
  return {handle, [&destroy](Opaque* owned) { destroy.unchecked(owned); }};
}

/// One attribute of the memory at `address`; zero if the driver does not know that memory.
[[nodiscard]] int pointer_attribute(const void* address, PointerAttribute attribute);

}  // namespace narrowgauge::cuda
