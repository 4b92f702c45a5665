#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "layers/projection.h"
#include "narrowgauge/adapter.h"

namespace narrowgauge {

/// An adapter's parts as one change to a projection's result: y' = gains ⊙ y + up (down x) + bias.
/// All is fp32, on the host.
struct AdapterWeights {
  /// `[R, K]`: each part's A in turn.
  Tensor down;
  /// `[N, R]`: each part's B, times its scale and the gains, among zeros.
  Tensor up;
  /// `[N]`, with DoRA.
  std::optional<Tensor> gains = {};
  /// `[N]`: gives back what the gains do to the projection's own bias.
  std::optional<Tensor> bias = {};
};

/// R, for parts of so many ranks in all. A product needs at least one column.
[[nodiscard]] constexpr std::int64_t stacked_rank(std::int64_t ranks) {
  return ranks > 0 ? ranks : 1;
}

/// Checks the parts.
[[nodiscard]] AdapterWeights stack_parts(const Projection& base,
                                         std::span<const AdapterPart> parts);

/// The same for parts without magnitudes, which need only the extents of their base.
[[nodiscard]] AdapterWeights stack_lora(const WeightSpec& base, std::span<const AdapterPart> parts);

/// The type in which a device keeps the parts' matrices.
[[nodiscard]] DType kept_type(std::span<const AdapterPart> parts, Device device);

/// One of the two matrices in that type. Throws if a value overflows.
[[nodiscard]] QuantizedWeight kept_matrix(const Tensor& values, DType dtype);

}  // namespace narrowgauge
