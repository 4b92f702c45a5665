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

struct ModuleUse {
  /// Whether it holds a gate and then up, whose rows are to take turns.
  bool interleaves = false;
  /// As in `ModuleTarget`.
  Device device = Device::cpu();
};

/// Of one of a plan's modules, counted across its products.
[[nodiscard]] ExpertWeight read_module(const ProjectionPlan& plan, std::size_t module,
                                       const WeightSource& source, const ModuleUse& use = {});

/// For a plan of one unquantized module. Any adapter is merged into the weight.
[[nodiscard]] ExpertWeight read_merged(const ProjectionPlan& plan, const WeightSource& source);

/// `head` is the planned one on that device, or null if it has not been built.
[[nodiscard]] EmbeddingTables build_embedding(const EmbeddingPlan& plan, Device device,
                                              const Projection* head);

}  // namespace narrowgauge
