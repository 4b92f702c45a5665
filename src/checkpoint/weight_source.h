#pragma once

#include <string>
#include <vector>

#include "narrowgauge/tensor.h"

namespace narrowgauge {

/// A tensor that a model needs.
struct TensorRequest {
  std::string name;
  /// As the model uses it.
  Shape shape;
  /// Whether it is stored with its two axes exchanged.
  bool transposed = false;
};

/// Where a model's weights come from. Nothing past this interface knows how they were stored.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  [[nodiscard]] virtual bool contains(const std::string& name) const = 0;

  /// Everything that it holds, so that a surplus can be reported.
  [[nodiscard]] virtual std::vector<std::string> names() const = 0;

  /// The tensor's float type, without reading it. Throws if it is missing or has another shape.
  [[nodiscard]] virtual DType type_of(const TensorRequest& request) const = 0;

  /// On the host, with any strides. It takes memory only while it is held.
  [[nodiscard]] virtual Tensor read(const TensorRequest& request) const = 0;

  /// As dense fp32. Throws unless all is finite.
  [[nodiscard]] Tensor read_vector(const TensorRequest& request) const;

  /// The start of a message about a tensor: `FILE: tensor "NAME"`.
  [[nodiscard]] virtual std::string locate(const std::string& name) const = 0;

  /// Whether all blocks have the same values, so that one can be built and then cloned.
  [[nodiscard]] virtual bool repeats_blocks() const { return false; }
};

}  // namespace narrowgauge
