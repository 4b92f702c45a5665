#pragma once

#include "model/model_impl.h"
#include "model/plan.h"

namespace narrowgauge {

/// If the `head` on that device is given, a tied table may share its memory.
[[nodiscard]] EmbeddingTables build_embedding(const DecoderPlan& plan, Device device,
                                              const Projection* head = nullptr);

[[nodiscard]] Model build_model(const DecoderPlan& plan, const WeightSource& source,
                                const LoadOptions& options);

}  // namespace narrowgauge
