#pragma once

#include "checkpoint/weight_source.h"
#include "checkpoint/writers/checkpoint_writer.h"

namespace narrowgauge {

/// A source as it will be once a part has been written, so that a layer can run in that form.
class PartSource final : public WeightSource {
 public:
  /// Both outlive it.
  PartSource(const WeightSource& original, const OutputPart& part)
      : original_(original), part_(part) {}

  [[nodiscard]] bool contains(const std::string& name) const override {
    return original_.contains(name);
  }
  [[nodiscard]] std::vector<std::string> names() const override { return original_.names(); }
  [[nodiscard]] DType type_of(const TensorRequest& request) const override {
    return original_.type_of(request);
  }
  [[nodiscard]] std::string locate(const std::string& name) const override {
    return original_.locate(name);
  }
  [[nodiscard]] bool is_quantized(const std::string& module) const override {
    return original_.is_quantized(module);
  }

  [[nodiscard]] Tensor read(const TensorRequest& request) const override;
  [[nodiscard]] StoredWeight weight(const WeightRequest& request) const override;

 private:
  const WeightSource& original_;
  const OutputPart& part_;
};

}  // namespace narrowgauge
