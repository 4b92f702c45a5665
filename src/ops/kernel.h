#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "narrowgauge/device.h"
#include "ops/program.h"

namespace narrowgauge {

/// Why a kernel will not take a problem, as a literal; empty if it will.
using Refusal = std::optional<std::string_view>;

/// What a kernel may use while it runs.
struct Execution {
  static constexpr std::int64_t kCounters = 4096;

  Device device;
  const Hardware& hardware;
  Stream stream = nullptr;
  /// `Kernel::scratch_bytes` of device memory, aligned to 256 bytes, holding anything.
  std::byte* scratch = nullptr;
  /// `kCounters` words of device memory. They are zero on entry and must be left so.
  std::uint32_t* counters = nullptr;
};

/// One way to carry out an operation. An operation is a struct with a `kName`, a `Problem` (types,
/// sizes and options: no pointers) and its `Operands` (the pointers). Only `run` needs a device.
///
/// Kernels hold no state, are never given an empty problem, and give the same bits on every run.
template <class Op>
class Kernel {
 public:
  using Problem = typename Op::Problem;
  using Operands = typename Op::Operands;

  virtual ~Kernel() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  [[nodiscard]] virtual Refusal refusal(const Problem& /*problem*/,
                                        const Hardware& /*hardware*/) const {
    return std::nullopt;
  }

  /// Whether a pass that gathers the rows before it would save more time than it takes.
  [[nodiscard]] virtual bool prefers_gathered_rows(const Problem& /*problem*/) const {
    return false;
  }

  [[nodiscard]] virtual std::int64_t scratch_bytes(const Problem& /*problem*/,
                                                   const Hardware& /*hardware*/) const {
    return 0;
  }

  /// What `run` would have to compile.
  [[nodiscard]] virtual std::vector<Program> programs(const Problem& /*problem*/,
                                                      const Hardware& /*hardware*/) const {
    return {};
  }

  virtual void run(const Problem& problem, const Operands& operands,
                   const Execution& execution) const = 0;
};

/// A back end's kernels for one operation, fastest first. The last takes any shape.
template <class Op>
using KernelList = std::span<const Kernel<Op>* const>;

}  // namespace narrowgauge
