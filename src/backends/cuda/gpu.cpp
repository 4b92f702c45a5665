#include "backends/cuda/gpu.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <vector>

#include "backends/cuda/nvrtc.h"

namespace narrowgauge::cuda {
namespace {

int usable_device(int index) {
  const int count = device_count();
  require<DeviceError>(count > 0,
                       "cuda: the NVIDIA driver sees no GPU (is CUDA_VISIBLE_DEVICES hiding it?)");
  require<DeviceError>(index >= 0 && index < count, "cuda: there is no device cuda:", index,
                       "; the last one is cuda:", count - 1);
  const Version version = driver_version();
  require<DeviceError>(version.major >= Nvrtc::kMajorVersion,
                       "cuda: the NVIDIA driver must support CUDA ", Nvrtc::kMajorVersion,
                       ", but this one ends at ", version.name(), "; update it");
  int device = 0;
  driver().device(&device, index);
  return device;
}

Hardware hardware_of(int device) {
  const auto query = [device](DeviceAttribute attribute) {
    int value = 0;
    driver().device_attribute(&value, attribute, device);
    return value;
  };
  std::array<char, 256> name = {};
  driver().device_name(name.data(), name.size(), device);
  return {
      .kind = Device::Kind::cuda,
      .name = name.data(),
      .processors = query(DeviceAttribute::multiprocessors),
      .compute_capability =
          10 * query(DeviceAttribute::capability_major) + query(DeviceAttribute::capability_minor),
      .shared_memory_bytes = query(DeviceAttribute::max_shared_bytes_per_block),
  };
}

LoadedKernel load_kernel(const Binary& binary, std::string_view entry, const Gpu& gpu) {
  const Driver& cuda = driver();
  ModuleHandle module = nullptr;
  cuda.load_module(&module, binary.cubin.data());

  LoadedKernel kernel = {.gpu = gpu, .name = entry};
  cuda.function(&kernel.function, module, std::string(entry).c_str());
  cuda.function_attribute(&kernel.threads, FunctionAttribute::max_threads, kernel.function);

  int static_bytes = 0;
  cuda.function_attribute(&static_bytes, FunctionAttribute::static_shared_bytes, kernel.function);
  cuda.set_function_attribute(kernel.function, FunctionAttribute::max_dynamic_shared_bytes,
                              gpu.hardware().shared_memory_bytes - static_bytes);
  // Two kernels share a multiprocessor only if they split its L1 and shared memory alike.
  cuda.set_function_attribute(kernel.function, FunctionAttribute::shared_carveout_percent, 100);
  return kernel;
}

}  // namespace

ContextScope::ContextScope(ContextHandle context) {
  ContextHandle current = nullptr;
  driver().current_context.unchecked(&current);
  if (current != context) {
    // Deleters use this, so it cannot throw. If it fails, so does the call that it was made for.
    pushed_ = driver().push_context.unchecked(context) == Status::success;
  }
}

ContextScope::~ContextScope() {
  if (pushed_) {
    ContextHandle popped = nullptr;
    driver().pop_context.unchecked(&popped);
  }
}

Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto& opened = *new std::map<int, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Gpu>& gpu = opened[index];
  if (!gpu) {
    gpu.reset(new Gpu(usable_device(index)));
  }
  return *gpu;
}

Gpu::Gpu(int device) : hardware_(hardware_of(device)), compiler_(hardware_.compute_capability) {
  driver().retain_primary_context(&context_, device);
}

std::size_t Gpu::ProgramHash::operator()(const Program& program) const {
  // Every launch pays for this, and the constants' names follow from the kernel's.
  std::size_t hash = std::hash<std::string_view>{}(program.kernel);
  for (const Program::Constant& constant : program.constants) {
    hash = hash * 131 + std::hash<decltype(constant.value)>{}(constant.value);
  }
  return hash;
}

const LoadedKernel* Gpu::find(const Program& program) const {
  const std::shared_lock lock(kernels_mutex_);
  const auto found = kernels_.find(program);
  return found != kernels_.end() ? &found->second : nullptr;
}

void Gpu::load(std::span<const Program> programs) {
  const std::scoped_lock loading(loading_mutex_);
  std::vector<Program> missing;
  for (const Program& program : programs) {
    if (find(program) == nullptr && std::ranges::count(missing, program) == 0) {
      missing.push_back(program);
    }
  }
  const std::vector<Binary> binaries = compiler_.compile(missing);

  const ContextScope scope(context_);
  for (std::size_t index = 0; index < missing.size(); ++index) {
    const LoadedKernel kernel = load_kernel(binaries[index], missing[index].kernel, *this);
    const std::scoped_lock lock(kernels_mutex_);
    kernels_.emplace(missing[index], kernel);
  }
}

const LoadedKernel& Gpu::kernel(const Program& program) {
  if (const LoadedKernel* const kernel = find(program)) [[likely]] {
    return *kernel;
  }
  load({&program, 1});
  return *find(program);
}

}  // namespace narrowgauge::cuda
