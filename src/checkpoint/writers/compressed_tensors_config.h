#pragma once

#include "checkpoint/writers/layout.h"

// What config.json says of a checkpoint in compressed-tensors.
namespace narrowgauge::compressed_tensors {

/// Whether the weights' format is "pack-quantized".
[[nodiscard]] bool is_packed_in_words(const Scheme& scheme);

/// The `quantization_config`. No two of its groups target one module.
[[nodiscard]] nlohmann::json settings_for(const OutputContents& contents);

}  // namespace narrowgauge::compressed_tensors
