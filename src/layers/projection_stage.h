#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "layers/dispatch.h"
#include "layers/vision_rows.h"
#include "narrowgauge/attention_layers.h"

namespace narrowgauge {

/// `Linear`s that read one input and write side by side, and perhaps others in their place for the
/// rows of vision.
class ProjectionStage {
 public:
  struct Call {
    const LayerInput& x;
    /// Checked, and apart from `x`.
    const Tensor& y;
    /// They cover the rows. Those of other stages are passed over.
    std::span<const AdaptedRows> adapters;
    const std::optional<VisionRows>& vision;
  };

  /// Throws unless they are on the device, and agree in their widths. `language` is not empty.
  ProjectionStage(std::vector<Linear> language, std::vector<Linear> vision, Device device);

  [[nodiscard]] std::int64_t in_features() const { return language_.front().in_features(); }
  [[nodiscard]] std::int64_t out_features() const;
  [[nodiscard]] bool owns(const Adapter& adapter) const;

  /// Sorted rows pass through `Scratch::parts`.
  void forward(Context& context, const Call& call) const;

  /// Adds every call of up to so many rows.
  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const;

 private:
  void forward_sorted(Context& context, const Call& call, const VisionRows& vision) const;

  std::vector<Linear> language_;
  std::vector<Linear> vision_;
};

/// Of them all, side by side.
[[nodiscard]] std::int64_t out_features_of(std::span<const Linear> linears);

}  // namespace narrowgauge
