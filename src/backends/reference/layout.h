#pragma once

#include "ops/matmul.h"

namespace narrowgauge::reference {

/// The dense rows of the codes, then those of the scales, the zeros and the outer scales.
class PlainLayout final : public WeightLayout {
 public:
  /// A part that the scheme lacks has rows of no bytes.
  struct Parts {
    Matrix codes;
    Matrix scales;
    Matrix zeros;
    Matrix outer_scales;
  };

  [[nodiscard]] static Parts parts_of(const WeightSpec& spec, const std::byte* packed);

  [[nodiscard]] std::int64_t packed_bytes(const WeightSpec& spec) const override;
  void pack(const QuantizedWeight& weight, std::span<std::byte> packed) const override;
  [[nodiscard]] QuantizedWeight unpack(const WeightSpec& spec,
                                       std::span<const std::byte> packed) const override;
};

}  // namespace narrowgauge::reference
