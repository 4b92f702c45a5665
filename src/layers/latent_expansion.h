#pragma once

#include <cstdint>

#include "narrowgauge/latent_attention.h"

// The matrices that latent attention makes of `kv_b_proj`.
namespace narrowgauge {

/// Unquantized, in a float type. `matrix` is on the host, with any strides.
[[nodiscard]] QuantizedWeight float_weight(const Tensor& matrix, DType dtype);

/// One head's matrix, of either part of an expansion.
[[nodiscard]] Tensor matrix_of_head(const Tensor& matrices, std::int64_t head);

/// From a latent vector and the channels after it to all heads' keys, and then all their values.
/// Each key gets a copy of those channels.
[[nodiscard]] Tensor whole_expansion(const LatentExpansion& expansion,
                                     std::int64_t shared_channels);

}  // namespace narrowgauge
