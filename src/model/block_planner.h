#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "model/block_plan.h"

namespace narrowgauge {

/// Plans the blocks and norms of one decoder, whose names follow `root`.
class BlockPlanner {
 public:
  BlockPlanner(const DecoderConfig& config, const LoadOptions& options, std::string_view root,
               ModulePlanner& modules);

  [[nodiscard]] BlockPlan block(std::int64_t index);

  /// None if the name is empty.
  [[nodiscard]] std::optional<NormPlan> norm(std::string_view parent, std::string_view name,
                                             std::int64_t size);

 private:
  // `path` is the block's, or that of its mixture, and ends with a dot.
  [[nodiscard]] AttentionPlan attention(const std::string& path, const DecoderAttentionSpec& spec);
  [[nodiscard]] LatentPlan latent(const std::string& path, const LatentSpec& spec);
  void add_cache(const std::string& path, BlockPlan& block);

  [[nodiscard]] MlpPlan dense_mlp(const std::string& path);
  [[nodiscard]] MixturePlan mixture(const std::string& block_path, const MixtureSpec& spec);
  [[nodiscard]] const ExpertLayout& expert_layout(const std::string& path) const;
  void add_experts(const std::string& path, const MixtureSpec& spec, MixturePlan& plan);
  void add_shared(const std::string& path, const MixtureSpec& spec, MixturePlan& plan);

  /// Of `size` inner features. `up` needs only its place, its names and how they are stored, which
  /// also hold for `down`.
  [[nodiscard]] MlpPlan mlp(Modules up, std::string_view down, std::int64_t size);

  const DecoderConfig& config_;
  const ModuleNames& names_;
  const LoadOptions& options_;
  std::string_view root_;
  ModulePlanner& modules_;
};

}  // namespace narrowgauge
