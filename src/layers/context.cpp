#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/check.h"
#include "core/parallel.h"
#include "formats/numbers.h"
#include "layers/context_impl.h"

namespace narrowgauge {
namespace {

void check_copy_operand(const Tensor& tensor, std::string_view role, Device device) {
  require(tensor.device().is_host() || tensor.device() == device, "copy: the ", role,
          " must be on the host or on the context's device, ", device, ", got ", tensor.device());
  require(is_dense(tensor), "copy: the ", role, " must be dense, got shape ", tensor.shape(),
          " with strides ", tensor.strides());
}

std::shared_ptr<void> allocate_from(const Allocator& allocator, Runtime& runtime,
                                    std::int64_t bytes) {
  bytes = std::max<std::int64_t>(bytes, 1);
  if (!allocator) {
    return runtime.allocate(bytes);
  }
  std::shared_ptr<void> memory = allocator(bytes);
  require<DeviceError>(memory != nullptr, "the allocator returned null for ", bytes, " bytes");
  require(reinterpret_cast<std::uintptr_t>(memory.get()) % 256 == 0,
          "the allocator must return memory aligned to 256 bytes, got ", memory.get());
  return memory;
}

}  // namespace

const Backend& backend_of(Device::Kind kind) {
  if (kind == Device::Kind::cuda) {
    return cuda::backend();
  }
  return kind == Device::Kind::cpu ? cpu::backend() : reference::backend();
}

Runtime& runtime_of(Device device) {
  return backend_of(device.kind).runtime(device.index);
}

Tensor allocate_on(Device device, DType dtype, Shape shape, const Allocator& allocator) {
  const std::shared_ptr<void> memory =
      allocate_from(allocator, runtime_of(device), dense_bytes(dtype, shape));
  return Tensor::view(memory.get(), dtype, std::move(shape), {.device = device, .owner = memory});
}

Tensor transfer(const Tensor& dense, Device device) {
  Tensor copy = allocate_on(device, dense.dtype(), dense.shape());
  if (dense.elements() > 0) {
    Runtime& runtime = runtime_of(dense.device().is_host() ? device : dense.device());
    runtime.copy(bytes_in(dense), static_cast<std::byte*>(copy.data()), nullptr);
    runtime.synchronize(nullptr);
  }
  return copy;
}

Tensor upload(const Tensor& tensor, Device device) {
  return transfer(is_dense(tensor) ? tensor : convert(tensor, tensor.dtype()), device);
}

Context::Impl::Impl(Device device, ContextOptions options)
    : device_(device),
      backend_(backend_of(device.kind)),
      runtime_(runtime_of(device)),
      hardware_(runtime_.hardware()),
      allocator_(std::move(options.allocator)),
      own_stream_(options.stream ? nullptr : runtime_.make_stream()),
      stream_(options.stream.value_or(own_stream_.get())) {
  require(0 <= options.threads && options.threads <= kMaxThreads, "Context: threads must be 0 to ",
          kMaxThreads, ", got ", options.threads);
  if (device.is_host() && options.threads > 0) {
    hardware_.processors = options.threads;
  }
  constexpr std::size_t kCounterBytes = Execution::kCounters * sizeof(std::uint32_t);
  counters_ = allocate(kCounterBytes);
  runtime_.fill({static_cast<std::byte*>(counters_.get()), kCounterBytes}, std::byte{0}, stream_);
}

std::shared_ptr<void> Context::Impl::allocate(std::int64_t bytes) {
  return allocate_from(allocator_, runtime_, bytes);
}

std::byte* Context::Impl::scratch(Scratch area, std::int64_t bytes) {
  Area& current = areas_.at(static_cast<std::size_t>(area));
  if (bytes > current.bytes) {
    // Doubling keeps all the outgrown areas together smaller than the live one.
    const std::int64_t grown = std::max(bytes, 2 * current.bytes);
    std::shared_ptr<void> memory = allocate(grown);
    outgrown_.push_back(std::move(current.memory));
    current = {.memory = std::move(memory), .bytes = grown};
  }
  return static_cast<std::byte*>(current.memory.get());
}

std::shared_ptr<void> Context::Impl::lease(std::int64_t bytes) {
  constexpr std::uint64_t kLeastBytes = 4096;
  const auto rounded =
      static_cast<std::int64_t>(std::bit_ceil(std::max<std::uint64_t>(bytes, kLeastBytes)));
  auto found = std::ranges::find_if(leased_, [rounded](const std::shared_ptr<Area>& area) {
    return area.use_count() == 1 && area->bytes == rounded;
  });
  if (found == leased_.end()) {
    const Area area = {.memory = allocate(rounded), .bytes = rounded};
    found = leased_.insert(found, std::make_shared<Area>(area));
  }
  return {*found, (*found)->memory.get()};
}

Execution Context::Impl::execution(std::int64_t scratch_bytes) {
  return {.device = device_,
          .hardware = hardware_,
          .stream = stream_,
          .scratch = scratch(Scratch::kernel, scratch_bytes),
          .counters = static_cast<std::uint32_t*>(counters_.get())};
}

void Context::Impl::release_scratch() {
  areas_ = {};
  outgrown_.clear();
  leased_.clear();
}

void Context::Impl::rebind(Stream stream, Allocator allocator) {
  release_scratch();
  stream_ = stream;
  allocator_ = std::move(allocator);
}

Context::Context(Device device, ContextOptions options)
    : impl_(std::make_unique<Impl>(device, std::move(options))) {}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Device Context::device() const {
  return impl_->device();
}

Tensor Context::allocate(DType dtype, Shape shape) {
  const std::shared_ptr<void> memory = impl_->allocate(dense_bytes(dtype, shape));
  return Tensor::view(memory.get(), dtype, std::move(shape), {.device = device(), .owner = memory});
}

void Context::copy(const Tensor& source, const Tensor& destination) {
  require(source.dtype() == destination.dtype() && source.shape() == destination.shape(),
          "copy: the types and shapes must be equal, got ", source.dtype(), " ", source.shape(),
          " and ", destination.dtype(), " ", destination.shape());
  check_copy_operand(source, "source", device());
  check_copy_operand(destination, "destination", device());
  const std::span<const std::byte> bytes = bytes_in(source);
  if (bytes.empty()) {
    return;
  }
  if (source.device().is_host() && destination.device().is_host()) {
    std::memmove(destination.data(), bytes.data(), bytes.size());
    return;
  }
  impl_->runtime().copy(bytes, static_cast<std::byte*>(destination.data()), impl_->stream());
  if (destination.device().is_host()) {
    synchronize();
  }
}

void Context::synchronize() {
  impl_->runtime().synchronize(impl_->stream());
}

}  // namespace narrowgauge
