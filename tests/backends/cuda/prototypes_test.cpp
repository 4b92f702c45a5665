#include <gtest/gtest.h>

#include <cstddef>
#include <type_traits>
#include <vector>

#include "backends/cuda/driver.h"
#include "backends/cuda/nvrtc.h"

// Our declarations of the driver and NVRTC against NVIDIA's own, where the toolkit is installed.
#if __has_include(<cuda.h>) && __has_include(<nvrtc.h>)
#include <cuda.h>
#include <nvrtc.h>
#endif

namespace narrowgauge::cuda {
namespace {

#if CUDA_VERSION / 1000 == 13

/// What a caller must get right: the size of a value, or 100 plus the same of what it points to.
template <class T>
constexpr std::size_t form_of() {
  using Target = std::remove_pointer_t<T>;
  if constexpr (std::is_pointer_v<T> && std::is_scalar_v<Target>) {
    return 100 + sizeof(Target);
  }
  return sizeof(T);
}

template <class Result, class... Arguments>
std::vector<std::size_t> forms_of(Result (* /*function*/)(Arguments...)) {
  return {form_of<Result>(), form_of<Arguments>()...};
}

template <class Theirs, class Ours>
void expect_same(const LibraryFunction<Ours>& function, const char* symbol) {
  EXPECT_STREQ(function.symbol(), symbol);
  EXPECT_EQ(forms_of(static_cast<Ours*>(nullptr)), forms_of(static_cast<Theirs*>(nullptr)))
      << symbol;
}

// Expanding the name first gives the versioned symbol that NVIDIA's header maps it to.
#define QUOTED(name) #name
#define EXPECT_FUNCTION(ours, theirs) expect_same<decltype(theirs)>(ours, QUOTED(theirs))
#define EXPECT_VALUE(ours, theirs) EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs))

TEST(Prototypes, MatchTheDriversFunctions) {
  const Driver ours;
  EXPECT_FUNCTION(ours.init, cuInit);
  EXPECT_FUNCTION(ours.version, cuDriverGetVersion);
  EXPECT_FUNCTION(ours.error_string, cuGetErrorString);
  EXPECT_FUNCTION(ours.device_count, cuDeviceGetCount);
  EXPECT_FUNCTION(ours.device, cuDeviceGet);
  EXPECT_FUNCTION(ours.device_name, cuDeviceGetName);
  EXPECT_FUNCTION(ours.device_attribute, cuDeviceGetAttribute);
  EXPECT_FUNCTION(ours.retain_primary_context, cuDevicePrimaryCtxRetain);
  EXPECT_FUNCTION(ours.current_context, cuCtxGetCurrent);
  EXPECT_FUNCTION(ours.push_context, cuCtxPushCurrent);
  EXPECT_FUNCTION(ours.pop_context, cuCtxPopCurrent);
  EXPECT_FUNCTION(ours.memory_info, cuMemGetInfo);
  EXPECT_FUNCTION(ours.allocate, cuMemAlloc);
  EXPECT_FUNCTION(ours.free, cuMemFree);
  EXPECT_FUNCTION(ours.copy, cuMemcpyAsync);
  EXPECT_FUNCTION(ours.fill, cuMemsetD8Async);
  EXPECT_FUNCTION(ours.pointer_attributes, cuPointerGetAttributes);
  EXPECT_FUNCTION(ours.create_stream, cuStreamCreate);
  EXPECT_FUNCTION(ours.destroy_stream, cuStreamDestroy);
  EXPECT_FUNCTION(ours.synchronize, cuStreamSynchronize);
  EXPECT_FUNCTION(ours.create_event, cuEventCreate);
  EXPECT_FUNCTION(ours.destroy_event, cuEventDestroy);
  EXPECT_FUNCTION(ours.record_event, cuEventRecord);
  EXPECT_FUNCTION(ours.elapsed_milliseconds, cuEventElapsedTime);
  EXPECT_FUNCTION(ours.begin_capture, cuStreamBeginCapture);
  EXPECT_FUNCTION(ours.end_capture, cuStreamEndCapture);
  EXPECT_FUNCTION(ours.capture_status, cuStreamIsCapturing);
  EXPECT_FUNCTION(ours.create_graph, cuGraphCreate);
  EXPECT_FUNCTION(ours.add_kernel_node, cuGraphAddKernelNode);
  EXPECT_FUNCTION(ours.set_node_attribute, cuGraphKernelNodeSetAttribute);
  EXPECT_FUNCTION(ours.add_edges, cuGraphAddDependencies);
  EXPECT_FUNCTION(ours.destroy_graph, cuGraphDestroy);
  EXPECT_FUNCTION(ours.instantiate_graph, cuGraphInstantiateWithFlags);
  EXPECT_FUNCTION(ours.destroy_executable_graph, cuGraphExecDestroy);
  EXPECT_FUNCTION(ours.launch_graph, cuGraphLaunch);
  EXPECT_FUNCTION(ours.load_module, cuModuleLoadData);
  EXPECT_FUNCTION(ours.function, cuModuleGetFunction);
  EXPECT_FUNCTION(ours.function_attribute, cuFuncGetAttribute);
  EXPECT_FUNCTION(ours.set_function_attribute, cuFuncSetAttribute);
  EXPECT_FUNCTION(ours.launch, cuLaunchKernelEx);
  EXPECT_FUNCTION(ours.encode_tensor_map, cuTensorMapEncodeTiled);
}

TEST(Prototypes, MatchNvrtcsFunctions) {
  const Nvrtc ours;
  EXPECT_FUNCTION(ours.version, nvrtcVersion);
  EXPECT_FUNCTION(ours.create, nvrtcCreateProgram);
  EXPECT_FUNCTION(ours.destroy, nvrtcDestroyProgram);
  EXPECT_FUNCTION(ours.compile, nvrtcCompileProgram);
  EXPECT_FUNCTION(ours.log_size, nvrtcGetProgramLogSize);
  EXPECT_FUNCTION(ours.log, nvrtcGetProgramLog);
  EXPECT_FUNCTION(ours.cubin_size, nvrtcGetCUBINSize);
  EXPECT_FUNCTION(ours.cubin, nvrtcGetCUBIN);
  EXPECT_VALUE(NvrtcStatus::success, NVRTC_SUCCESS);
}

TEST(Prototypes, MatchTheDriversConstants) {
  EXPECT_VALUE(Status::success, CUDA_SUCCESS);
  EXPECT_VALUE(Status::out_of_memory, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_VALUE(Status::no_device, CUDA_ERROR_NO_DEVICE);
  EXPECT_VALUE(Status::not_found, CUDA_ERROR_NOT_FOUND);
  EXPECT_VALUE(DeviceAttribute::multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_VALUE(DeviceAttribute::capability_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_VALUE(DeviceAttribute::capability_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_VALUE(DeviceAttribute::max_shared_bytes_per_block,
               CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  EXPECT_VALUE(FunctionAttribute::max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  EXPECT_VALUE(FunctionAttribute::static_shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  EXPECT_VALUE(FunctionAttribute::max_dynamic_shared_bytes,
               CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_VALUE(FunctionAttribute::shared_carveout_percent,
               CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
  EXPECT_VALUE(PointerAttribute::memory_type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
  EXPECT_VALUE(PointerAttribute::device_index, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
  EXPECT_VALUE(MemoryType::pinned, CU_MEMORYTYPE_HOST);
  EXPECT_VALUE(CaptureMode::thread_local_checks, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  EXPECT_VALUE(CaptureStatus::none, CU_STREAM_CAPTURE_STATUS_NONE);
  EXPECT_VALUE(TensorElement::u8, CU_TENSOR_MAP_DATA_TYPE_UINT8);
  EXPECT_VALUE(TensorInterleave::none, CU_TENSOR_MAP_INTERLEAVE_NONE);
  EXPECT_VALUE(TensorSwizzle::bytes_128, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_VALUE(TensorL2Promotion::bytes_256, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  EXPECT_VALUE(TensorFill::zero, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  EXPECT_VALUE(LaunchAttribute::Id::cluster_shape, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_VALUE(LaunchAttribute::Id::programmatic_serialization,
               CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  EXPECT_VALUE(GraphEdge::programmatic().from_port, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC);
  EXPECT_VALUE(GraphEdge::programmatic().type, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
}

TEST(Prototypes, MatchTheDriversStructs) {
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(KernelNode), sizeof(CUDA_KERNEL_NODE_PARAMS));
  EXPECT_EQ(offsetof(KernelNode, shared_bytes), offsetof(CUDA_KERNEL_NODE_PARAMS, sharedMemBytes));
  EXPECT_EQ(offsetof(KernelNode, params), offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams));
  EXPECT_EQ(sizeof(GraphEdge), sizeof(CUgraphEdgeData));
  EXPECT_EQ(offsetof(GraphEdge, type), offsetof(CUgraphEdgeData, type));
}

#else

TEST(Prototypes, MatchNvidiasHeaders) {
  GTEST_SKIP() << "the headers of CUDA 13 are not installed";
}

#endif

}  // namespace
}  // namespace narrowgauge::cuda
