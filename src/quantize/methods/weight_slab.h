#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "formats/scale_choice.h"
#include "ops/weight_rounding.h"
#include "quantize/methods/error_metric.h"
#include "quantize/methods/weight_job.h"

namespace narrowgauge {

/// Some channels of a weight, transposed in fp32 on a device, and their scales. Methods take a
/// weight one slab at a time, which bounds their memory. A slab holds whole blocks.
class WeightSlab {
 public:
  /// One for each block, as `[groups, blocks of channels]`.
  using Scales = std::vector<BlockScale>;

  static void for_each(Context& context, const WeightJob& job,
                       const std::function<void(WeightSlab&)>& visit);

  [[nodiscard]] const WeightSpec& spec() const { return spec_; }
  [[nodiscard]] const Quantization& format() const { return spec_.scheme.weights.value(); }

  /// `[K, channels and some padding]`, on the device.
  [[nodiscard]] const Tensor& values() const { return values_; }

  /// The scales that the format's rule gives if each block reached `ratio` times as far.
  [[nodiscard]] Scales scales_at(float ratio) const;

  /// Valid until the next call of this or of `errors_under`.
  [[nodiscard]] WeightGrid grid_of(const Scales& scales);

  /// Of rounding to nearest, for each block.
  [[nodiscard]] std::vector<float> errors_under(const Scales& scales, const ErrorMetric& metric);

  /// These write the slab's part of a whole weight's tensors. The first rounds to nearest; the
  /// second expects `values()` to have been replaced by codes.
  void store_nearest(const Scales& scales, const WeightTensors& tensors) const;
  void store_codes(const Scales& scales, const WeightTensors& tensors) const;

 private:
  /// code x step + offset
  struct Level {
    float step = 1;
    float offset = 0;
  };

  WeightSlab(Context& context, const WeightJob& job, std::int64_t first, std::int64_t end);

  void load();
  [[nodiscard]] std::int64_t block_of(std::int64_t group, std::int64_t channel) const;
  [[nodiscard]] Level level_of(const Scales& scales, std::int64_t group,
                               std::int64_t channel) const;
  void store_scales(const Scales& scales, const WeightTensors& tensors) const;

  Context* context_;
  /// The whole weight, in which the slab begins at `first_`.
  Tensor weight_;
  std::int64_t first_;
  WeightSpec spec_;
  std::int64_t groups_;
  std::int64_t channel_blocks_;
  std::vector<Reach> reaches_;
  /// One for each block of channels.
  std::vector<float> outer_scales_;
  Tensor values_;
  /// The steps, and below them the offsets.
  Tensor grid_;
};

}  // namespace narrowgauge
