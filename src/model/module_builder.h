#pragma once

#include "layers/fused_projection.h"
#include "model/model_impl.h"
#include "model/module_planner.h"

// Reading, quantizing and packing what `ModulePlanner` planned. Only the result outlives a call.
namespace narrowgauge {

/// For a plan of one module.
[[nodiscard]] AdaptedProjection build_projection(const ProjectionPlan& plan,
                                                 const WeightSource& source, Device device);

[[nodiscard]] FusedProjection build_fused_projection(const ProjectionPlan& plan,
                                                     const WeightSource& source, Device device);

/// `head` is the planned one on that device, or null if it has not been built.
[[nodiscard]] EmbeddingTables build_embedding(const EmbeddingPlan& plan, Device device,
                                              const Projection* head);

}  // namespace narrowgauge
