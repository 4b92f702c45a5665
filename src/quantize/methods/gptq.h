#pragma once

#include <cstdint>
#include <memory>

#include "narrowgauge/quantized_weight.h"
#include "quantize/methods/input_statistics.h"
#include "quantize/methods/weight_job.h"

namespace narrowgauge {

struct GptqOptions {
  /// Rounds the inputs with the most energy first. Groups stay runs of neighbouring inputs, since
  /// their scales are chosen beforehand, so the result needs no `g_idx`.
  bool act_order = true;
  /// Whether those scales come from a clipping search.
  bool clip = true;
  /// The least that is added to the Hessian's diagonal, as a share of its mean.
  float damping = 0.01F;
};

/// Rounds a weight's inputs one at a time, and lets those that remain make up for the error
/// (Frantar et al., 2022). One factorisation serves all the weights that share an input.
class Gptq {
 public:
  /// Takes 4 K² bytes of the device. The statistics, which need `Detail::hessian`, may then go,
  /// but not their context. If they are blank, weights get `quantize_clipped`.
  explicit Gptq(const InputStatistics& inputs, const GptqOptions& options = {});

  [[nodiscard]] QuantizedWeight quantize(const WeightJob& job) const;

  /// The share that was used. It exceeds the option's if there were few rows for so many columns,
  /// or if the factorisation broke down.
  [[nodiscard]] float damping() const;

 private:
  struct Factor;

  Context* context_;
  std::int64_t columns_;
  GptqOptions options_;
  std::shared_ptr<const Factor> factor_;
};

}  // namespace narrowgauge
