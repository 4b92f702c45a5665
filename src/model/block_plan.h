#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "layers/mixture_share.h"
#include "model/decoder_config.h"
#include "model/module_planner.h"

namespace narrowgauge {

/// What latent attention has between its compression and its output.
struct LatentPlan {
  LatentSpec spec;
  ProjectionPlan query;
  /// Of the keys' latent vector.
  NormPlan norm;
  /// From that to keys and values. It runs as two float matrices for each head.
  ProjectionPlan expansion;
};

struct AttentionPlan {
  DecoderAttentionSpec spec;
  /// q, k and v, or the compression of latent attention.
  ProjectionPlan input;
  std::optional<LatentPlan> latent = {};
  ProjectionPlan output = {};
  /// Of each head. Both or neither.
  std::optional<NormPlan> query_norm = {};
  std::optional<NormPlan> key_norm = {};
  std::optional<TensorRequest> sinks = {};
  /// Of what is added to the hidden states.
  std::optional<NormPlan> output_norm = {};
  /// Among those of the whole layer. `spec` has only the heads whose weights this rank has.
  std::int64_t first_head = 0;
  std::shared_ptr<Collectives> context_ranks = {};

  [[nodiscard]] std::vector<const ProjectionPlan*> projections() const;
};

struct MlpPlan {
  ProjectionPlan up;
  ProjectionPlan down;
  /// Of what is added to the hidden states.
  std::optional<NormPlan> down_norm = {};

  [[nodiscard]] std::vector<const ProjectionPlan*> projections() const { return {&up, &down}; }
};

/// The router and every `up` carry the block's norm.
struct MixturePlan {
  Routing routing;
  ProjectionPlan router;
  std::optional<TensorRequest> selection_bias = {};
  std::vector<MlpPlan> experts = {};
  /// As in `ExpertLayout`.
  bool interleaved = false;
  std::optional<MlpPlan> shared = {};
  std::optional<ProjectionPlan> shared_gate = {};
  MixtureShare share = {};
  /// The experts that other ranks have.
  std::int64_t foreign_before = 0;
  std::int64_t foreign_after = 0;

  [[nodiscard]] std::int64_t all_experts() const {
    return foreign_before + std::ssize(experts) + foreign_after;
  }

  [[nodiscard]] std::vector<const ProjectionPlan*> projections() const;

  /// Whether the experts differ in what this product of theirs does to its input.
  [[nodiscard]] bool has_prologue_by_expert(ProjectionPlan MlpPlan::*product) const;
};

struct BlockPlan {
  AttentionPlan attention;
  std::variant<MlpPlan, MixturePlan> mlp;
  CacheLayer cache = {};
  /// The codes that the checkpoint's scales of keys and values are for.
  std::optional<DType> checkpoint_cache_codes = {};

  [[nodiscard]] std::vector<const ProjectionPlan*> mlp_projections() const;
  [[nodiscard]] std::vector<const ProjectionPlan*> projections() const;
};

/// Whether two blocks of one model run the same kernels.
[[nodiscard]] bool same_format(const BlockPlan& first, const BlockPlan& second);

}  // namespace narrowgauge
