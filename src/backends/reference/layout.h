#pragma once

#include "ops/matmul.h"

namespace narrowgauge::reference {

/// The dense rows of the codes, followed by the dense rows of the scales.
class PlainLayout final : public WeightLayout {
 public:
  struct Parts {
    Matrix codes;
    Matrix scales;
  };

  [[nodiscard]] static Parts parts_of(const WeightSpec& spec, const std::byte* packed);

  [[nodiscard]] std::int64_t packed_bytes(const WeightSpec& spec) const override;
  void pack(const QuantizedWeight& weight, std::span<std::byte> packed) const override;
  [[nodiscard]] QuantizedWeight unpack(const WeightSpec& spec,
                                       std::span<const std::byte> packed) const override;
};

}  // namespace narrowgauge::reference
