#pragma once

#include "ops/runtime.h"

namespace narrowgauge {

/// The runtime of every back end that works in host memory. Work is complete when a call returns,
/// so there are no streams, and there is nothing to compile.
class HostRuntime : public Runtime {
 public:
  explicit HostRuntime(Hardware hardware);

  [[nodiscard]] const Hardware& hardware() const override { return hardware_; }
  [[nodiscard]] std::int64_t free_bytes() const override;
  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t bytes) override;
  [[nodiscard]] std::shared_ptr<void> make_stream() override { return nullptr; }

  void copy(std::span<const std::byte> source, std::byte* destination, Stream stream) override;
  void fill(std::span<std::byte> memory, std::byte value, Stream stream) override;
  void synchronize(Stream /*stream*/) override {}
  void load(std::span<const Program> /*programs*/) override {}

  [[nodiscard]] Replay record(const std::function<void()>& work) override {
    work();
    return nullptr;
  }

  [[nodiscard]] double time(const std::function<void()>& work, Stream stream, int repeats) override;

  /// On one thread; a back end with faster loads overrides it.
  void read(std::span<const std::byte> memory, const Execution& execution) override;

 private:
  Hardware hardware_;
};

}  // namespace narrowgauge
