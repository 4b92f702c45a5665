#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "narrowgauge/generation.h"

// What `Generator` checks, for a caller that would rather know before it loads the model.
namespace narrowgauge {

/// The rules that hold for any model.
void check_generation_options(const GenerationOptions& options);

/// Those, and the rules that depend on the device, the vocabulary and the context.
void check_generation(const ModelDescription& model,
                      std::span<const std::vector<std::int32_t>> prompts,
                      const GenerationOptions& options);

}  // namespace narrowgauge
