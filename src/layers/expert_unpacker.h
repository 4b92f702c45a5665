#pragma once

#include <cstdint>
#include <vector>

#include "formats/canonical.h"
#include "layers/experts.h"
#include "narrowgauge/moe.h"

namespace narrowgauge {

/// Gives back exactly the weights that experts were built from. A stack forgets how each expert
/// wrote its scales, so this keeps that on the host, and reads the rest from the stack.
class ExpertUnpacker {
 public:
  enum class Product : std::uint8_t { gate, up, down };

  explicit ExpertUnpacker(const MoeExperts& given);

  /// `packed` holds all of the given experts, whole.
  [[nodiscard]] QuantizedWeight unpack(const Experts& packed, Product product,
                                       std::int64_t expert) const;

 private:
  /// For each product, one for each expert.
  std::vector<std::vector<WeightRemainder>> remainders_;
};

}  // namespace narrowgauge
