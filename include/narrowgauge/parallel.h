#pragma once

#include <cstdint>
#include <memory>

#include "narrowgauge/device.h"
#include "narrowgauge/tensor.h"

namespace narrowgauge {

/// Exchanges among a group of ranks, which the caller implements, on NCCL or Gloo for example. All
/// ranks make the same calls in the same order. Tensors are dense, on the calling layer's device,
/// and apart from each other; on a GPU, the exchange is ordered in `stream`. A call throws if a
/// rank has failed.
class Collectives {
 public:
  virtual ~Collectives() = default;

  [[nodiscard]] virtual std::int64_t rank() const = 0;
  [[nodiscard]] virtual std::int64_t ranks() const = 0;

  /// Replaces fp32, fp16 or bf16 `values` by their sums over all ranks.
  virtual void all_reduce(const Tensor& values, Stream stream) = 0;

  /// `parts` is `[ranks, ...]`, and gets each rank's `part`.
  virtual void all_gather(const Tensor& part, const Tensor& parts, Stream stream) = 0;

  /// Both are `[ranks, ...]`. Entry r is sent to rank r, and received from it.
  virtual void all_to_all(const Tensor& sent, const Tensor& received, Stream stream) = 0;
};

/// The groups of ranks among which work is split; see docs/parallel.md. Null is this rank alone.
struct Parallel {
  /// Each rank has some of the heads, and a share of the width of each MLP.
  std::shared_ptr<Collectives> tensor = {};
  /// Each rank has some of the experts, whole.
  std::shared_ptr<Collectives> expert = {};
  /// Each rank has all the weights, and some of the tokens.
  std::shared_ptr<Collectives> context = {};
};

}  // namespace narrowgauge
