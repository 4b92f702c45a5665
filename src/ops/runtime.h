#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "narrowgauge/device.h"
#include "ops/kernel.h"

namespace narrowgauge {

/// One device's memory, streams and compiler. Safe to use from several threads.
class Runtime {
 public:
  using Replay = std::function<void(Stream)>;

  virtual ~Runtime() = default;

  [[nodiscard]] virtual const Hardware& hardware() const = 0;
  [[nodiscard]] virtual std::int64_t free_bytes() const = 0;

  /// Aligned to 256 bytes.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::int64_t bytes) = 0;

  /// A stream that lives as long as the pointer; null on the host.
  [[nodiscard]] virtual std::shared_ptr<void> make_stream() = 0;

  /// In stream order, between the host and this device in any direction. On return a host source
  /// may be reused; a host destination may be read after `synchronize`.
  virtual void copy(std::span<const std::byte> source, std::byte* destination, Stream stream) = 0;

  virtual void fill(std::span<std::byte> memory, std::byte value, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;

  /// Compiles and loads, in parallel, those programs that are not yet ready to launch.
  virtual void load(std::span<const Program> programs) = 0;

  /// Does `work`, which runs many short kernels. The CPU keeps its threads at hand meanwhile.
  virtual void run_series(const Hardware& /*hardware*/, const std::function<void()>& work) {
    work();
  }

  /// Does `work`, all on one stream, and returns a quicker way to issue the same kernels on the
  /// same memory again. That is null on the host, and if the work also copied or filled.
  [[nodiscard]] virtual Replay record(const std::function<void()>& work) = 0;

  /// The median seconds that the device takes for what `work` issues on `stream`. A GPU replays it
  /// as a graph, so it must have been prepared.
  [[nodiscard]] virtual double time(const std::function<void()>& work, Stream stream,
                                    int repeats) = 0;

  /// Reads aligned device memory as fast as it can and does nothing else: the floor of a benchmark.
  virtual void read(std::span<const std::byte> memory, const Execution& execution) = 0;
};

}  // namespace narrowgauge
