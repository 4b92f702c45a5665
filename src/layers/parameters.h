#pragma once

#include <span>
#include <string_view>

#include "narrowgauge/attention_options.h"

// The small tensors that layers are built with. `what` names the layer and the argument.
namespace narrowgauge {

/// A dense fp32 copy of a finite host tensor of any float type.
[[nodiscard]] Tensor host_floats(const Tensor& tensor, std::string_view what);

/// The same, of one that has this shape, or is flat.
[[nodiscard]] Tensor host_floats(const Tensor& tensor, std::string_view what, const Shape& shape);

/// Of a dense fp32 tensor on the host.
[[nodiscard]] std::span<float> floats_in(const Tensor& tensor);

/// fp32 `[count]`, on the host.
[[nodiscard]] Tensor filled(std::int64_t count, float value);

/// `host_floats` of each, on a device.
[[nodiscard]] NormTensors upload(const NormTensors& tensors, std::string_view what,
                                 const Shape& shape, Device device);

void check_epsilon(float epsilon, std::string_view what);

}  // namespace narrowgauge
