#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/cache_scales.h"
#include "checkpoint/stored_weight.h"

namespace narrowgauge {

/// A tensor that a model needs.
struct TensorRequest {
  std::string name;
  /// As the model uses it.
  Shape shape;
  /// Whether it is stored with its two axes exchanged.
  bool transposed = false;
  /// If it is one expert's part of the tensor of that name.
  std::optional<StackPlace> place = {};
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

  /// The tensors that are present decide this, and not the config.
  [[nodiscard]] virtual bool is_quantized(const std::string& /*module*/) const { return false; }

  /// Whether the config says that a linear module of a block is quantized.
  [[nodiscard]] virtual bool is_declared_quantized(const std::string& /*module*/) const {
    return false;
  }

  /// Quantized or not. Throws if a tensor is missing or has another shape. The result must not
  /// outlive the source.
  [[nodiscard]] virtual StoredWeight weight(const WeightRequest& request) const;

  [[nodiscard]] virtual StoredCacheScales cache_scales(const std::string& /*attention*/,
                                                       std::int64_t /*heads*/) const {
    return {};
  }

  /// Whether a tensor is a bias of zeros, as old GPTQ files give to modules that have none.
  [[nodiscard]] virtual bool is_idle_bias(const std::string& /*name*/) const { return false; }

  /// Whether all blocks have the same values, so that one can be built and then cloned.
  [[nodiscard]] virtual bool repeats_blocks() const { return false; }
};

}  // namespace narrowgauge
