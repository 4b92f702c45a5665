#pragma once

#include <cstdint>
#include <optional>

#include "layers/projection.h"

namespace narrowgauge {

/// On the host. The vectors are `[E]`, in any float type.
struct RouterWeights {
  /// `[E, H]`. Floats are kept in their type, and codes are decoded to fp32.
  QuantizedWeight weight;
  Routing routing;
  /// Added to the logits.
  std::optional<Tensor> bias = {};
  /// Added to the scores, only to rank them.
  std::optional<Tensor> selection_bias = {};
};

/// Throws, naming the setting, unless so many experts can be routed like this.
void check_routing(const Routing& routing, std::int64_t experts);

/// The fp32 logits of a mixture of experts, in one product: one for each routed expert, and then
/// that of the shared expert's gate. Either may be missing.
class Router {
 public:
  struct Description {
    std::int64_t experts = 1;
    std::int64_t hidden_size = 0;
    /// Their routing has passed `check_routing`.
    std::optional<RouterWeights> weights = {};
    /// `[1, H]`.
    std::optional<QuantizedWeight> shared_gate = {};
    std::optional<NormWeights> norm = {};
  };

  Router(const Description& description, Device device);

  /// Null if there are no logits.
  [[nodiscard]] const Projection* product() const { return product_ ? &*product_ : nullptr; }
  [[nodiscard]] std::int64_t logits() const { return product_ ? product_->spec().n : 0; }
  [[nodiscard]] const std::optional<Routing>& routing() const { return routing_; }
  [[nodiscard]] bool gates_shared() const { return gates_shared_; }

  /// On the device, or null.
  [[nodiscard]] const float* selection_bias() const;

  /// An equal router in memory of its own.
  [[nodiscard]] Router clone() const;

 private:
  std::optional<Routing> routing_;
  bool gates_shared_;
  std::optional<Projection> product_;
  std::optional<Tensor> selection_bias_;
};

}  // namespace narrowgauge
