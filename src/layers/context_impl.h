#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "narrowgauge/context.h"
#include "ops/backend.h"

namespace narrowgauge {

[[nodiscard]] const Backend& backend_of(Device::Kind kind);
[[nodiscard]] Runtime& runtime_of(Device device);

/// Uninitialised and dense, from the caller's allocator or else in the device's own memory.
[[nodiscard]] Tensor allocate_on(Device device, DType dtype, Shape shape,
                                 const Allocator& allocator = {});

/// A copy of a dense tensor on the same device, or across the host boundary, complete on return.
[[nodiscard]] Tensor transfer(const Tensor& dense, Device device);

/// A dense copy of a host tensor in a device's own memory, complete on return.
[[nodiscard]] Tensor upload(const Tensor& tensor, Device device);

/// Each level of the call stack has a scratch area of its own, so that they can be live together.
enum class Scratch : std::uint8_t {
  kernel,
  prologue,
  split,
  adapter,
  adapted,
  parts,
  layer,
  experts,
  model
};
constexpr std::size_t kScratchAreas = 9;

class Context::Impl {
 public:
  Impl(Device device, ContextOptions options);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const Backend& backend() const { return backend_; }
  [[nodiscard]] Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Hardware& hardware() const { return hardware_; }
  [[nodiscard]] Stream stream() const { return stream_; }

  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t bytes);

  /// At least `bytes`, aligned to 256. It allocates only to grow, and then loses the contents.
  std::byte* scratch(Scratch area, std::int64_t bytes);

  /// At least `bytes`, for work in this stream. It serves another lease once the pointer is
  /// dropped, so a loop neither allocates nor frees, which would wait for the device.
  [[nodiscard]] std::shared_ptr<void> lease(std::int64_t bytes);

  [[nodiscard]] Execution execution(std::int64_t scratch_bytes);

  /// See `Runtime::run_series`.
  template <class Work>
  void run_series(const Work& work) {
    runtime_.run_series(hardware_, std::cref(work));
  }

  /// Gives up all memory but the counters.
  void release_scratch();

  /// Moves later work to `stream`, and gives up all scratch, which from now on comes from
  /// `allocator`. This takes nothing from the device.
  void rebind(Stream stream, Allocator allocator);

 private:
  struct Area {
    std::shared_ptr<void> memory;
    std::int64_t bytes = 0;
  };

  Device device_;
  const Backend& backend_;
  Runtime& runtime_;
  Hardware hardware_;
  Allocator allocator_;
  std::shared_ptr<void> own_stream_;
  Stream stream_ = nullptr;
  std::shared_ptr<void> counters_;
  std::array<Area, kScratchAreas> areas_;
  /// Queued work and captured graphs may still point into an area that has been outgrown.
  std::vector<std::shared_ptr<void>> outgrown_;
  /// One that has no other owner is free.
  std::vector<std::shared_ptr<Area>> leased_;
};

}  // namespace narrowgauge
