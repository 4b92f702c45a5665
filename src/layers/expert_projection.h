#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "layers/projection.h"

namespace narrowgauge {

/// The same product of every expert. It is one stack and one launch, unless the experts' formats
/// keep them apart; a caller need not know which.
class ExpertProjection {
 public:
  /// Empty if `weights.read` gave nothing for some expert. Those that it gives have one shape.
  [[nodiscard]] static std::optional<ExpertProjection> build(const PackedWeights::Stack& weights,
                                                             Device device,
                                                             const ProjectionOptions& options);

  /// It has the first expert.
  [[nodiscard]] const Projection& front() const { return stacks_.front(); }
  [[nodiscard]] const std::vector<Projection>& stacks() const { return stacks_; }

  /// An equal projection in memory of its own.
  [[nodiscard]] ExpertProjection clone() const;

  void forward(Context& context, const CallShape& shape, const CallOperands& operands) const;

  /// Adds a call of exactly this shape, on an aligned input.
  void prepare(Preparation& preparation, const CallShape& shape) const;

  /// For the first expert.
  [[nodiscard]] KernelChoice explain(const CallShape& shape, const Hardware& hardware) const;

 private:
  ExpertProjection() = default;

  [[nodiscard]] CallShape stack_call(CallShape shape) const;

  /// One for all experts, or one for each.
  std::vector<Projection> stacks_;
};

}  // namespace narrowgauge
