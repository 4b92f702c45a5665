#pragma once

#include "model/block_plan.h"
#include "model/model_impl.h"

namespace narrowgauge {

/// Reads, quantizes and packs one block, an expert at a time. Only the packed weights outlive the
/// call.
[[nodiscard]] DecoderBlock build_block(const BlockPlan& plan, const WeightSource& source,
                                       Device device);

// Its parts, each on its own.
[[nodiscard]] BlockAttention build_attention(const AttentionPlan& plan, const WeightSource& source,
                                             Device device);
[[nodiscard]] BlockMlp build_mlp(const BlockPlan& plan, const WeightSource& source, Device device);

/// Without the shared expert's gate.
[[nodiscard]] Router build_router(const MixturePlan& plan, const WeightSource& source,
                                  Device device);

/// A dense MLP, or one expert as if it were one. `interleaved` is as in `ExpertLayout`.
[[nodiscard]] Mlp build_mlp(const MlpPlan& plan, bool interleaved, const WeightSource& source,
                            Device device);

}  // namespace narrowgauge
