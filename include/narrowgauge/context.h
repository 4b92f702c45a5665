#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "narrowgauge/device.h"
#include "narrowgauge/tensor.h"

namespace narrowgauge {

/// Returns device memory aligned to 256 bytes; the pointer's deleter gives it back.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes)>;

struct ContextOptions {
  /// The stream to run on. Without one, a CUDA context makes its own, ordered with the default one.
  std::optional<Stream> stream = {};
  /// CPU threads; 0 takes OpenMP's default.
  int threads = 0;
  /// Where scratch and `Context::allocate` get their memory; by default, from the device.
  Allocator allocator = {};
};

/// A stream of work on one device, and the scratch memory for it. Layers are immutable and may be
/// shared between threads; each thread needs its own context.
class Context {
 public:
  explicit Context(Device device, ContextOptions options = {});
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] Device device() const;

  /// Uninitialised memory on this context's device.
  [[nodiscard]] Tensor allocate(DType dtype, Shape shape);

  /// Copies between dense tensors of one type and shape, on the host or this device, in stream
  /// order. On return a host source may be reused and a host destination may be read.
  void copy(const Tensor& source, const Tensor& destination);

  /// Waits for all work issued through this context.
  void synchronize();

  class Impl;
  /// For the library's own use.
  [[nodiscard]] Impl& impl() { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace narrowgauge
