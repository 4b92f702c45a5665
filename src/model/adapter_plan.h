#pragma once

#include <filesystem>

#include "checkpoint/checkpoint.h"
#include "model/plan.h"

// An adapter's tensors are of two kinds. Whole ones take the place of the checkpoint's before it is
// planned, and low-rank ones join the plan's products.
namespace narrowgauge {

/// With the whole tensors of the options' adapter, if there is one.
[[nodiscard]] Checkpoint open_checkpoint(const std::filesystem::path& folder,
                                         const DecoderConfig& config, const LoadOptions& options);

/// For a plan of what `open_checkpoint` gave. Throws if the model has no place for some tensor.
void plan_adapter(DecoderPlan& plan, const WeightSource& source,
                  const std::filesystem::path& adapter);

}  // namespace narrowgauge
