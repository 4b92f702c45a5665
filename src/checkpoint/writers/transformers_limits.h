#pragma once

#include <string>
#include <vector>

#include "checkpoint/writers/layout.h"

// What compressed-tensors holds, but a plain `from_pretrained` of transformers 5.17 or 5.27
// misreads or cannot run.
namespace narrowgauge {

/// Whether it finds float experts that are a module each.
[[nodiscard]] bool transformers_finds_float_experts(const OutputContents& contents);

/// The warning, if it will not both load the same weights and run them.
[[nodiscard]] std::vector<std::string> limits_of_transformers(const OutputContents& contents);

}  // namespace narrowgauge
