#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "narrowgauge/attention_options.h"

// The small tensors that layers are built with. `what` names the layer and the argument.
namespace narrowgauge {

/// A dense fp32 copy of a finite host tensor of any float type.
[[nodiscard]] Tensor host_floats(const Tensor& tensor, std::string_view what);

/// The same, of one that has this shape, or is flat.
[[nodiscard]] Tensor host_floats(const Tensor& tensor, std::string_view what, const Shape& shape);

/// An fp32 copy on a device of a float vector on the host, if there is one.
[[nodiscard]] std::optional<Tensor> upload_vector(const std::optional<Tensor>& vector,
                                                  std::string_view what, std::int64_t length,
                                                  Device device);

/// Of a dense fp32 tensor on the host.
[[nodiscard]] std::span<float> floats_in(const Tensor& tensor);

/// fp32 `[count]`, on the host.
[[nodiscard]] Tensor filled(std::int64_t count, float value);

/// `change` of each that is there.
template <class Change>
[[nodiscard]] NormTensors transformed(const NormTensors& tensors, const Change& change) {
  const auto of = [&change](const std::optional<Tensor>& tensor) {
    return tensor ? std::optional(change(*tensor)) : std::nullopt;
  };
  return {.weight = of(tensors.weight), .bias = of(tensors.bias)};
}

/// `host_floats` of each.
[[nodiscard]] NormTensors host_floats(const NormTensors& tensors, std::string_view what,
                                      const Shape& shape);

/// The same, on a device.
[[nodiscard]] NormTensors upload(const NormTensors& tensors, std::string_view what,
                                 const Shape& shape, Device device);

void check_epsilon(float epsilon, std::string_view what);

}  // namespace narrowgauge
