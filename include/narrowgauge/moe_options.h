#pragma once

#include <cstdint>

namespace narrowgauge {

/// How a token's logits become a score for each expert.
enum class RouterScore : std::uint8_t {
  softmax,
  sigmoid,
  /// Phi-MoE's, for two experts a token. Each pick is the largest logit m that is left. Its score
  /// is its softmax among the remaining logits l with (m - l) / max(|l|, m) <= 2 `mixer_epsilon`.
  sparse_mixer,
};

/// What ranks a group of experts.
enum class GroupRank : std::uint8_t {
  best,      ///< its largest score
  best_two,  ///< the sum of its two largest
};

/// How a token's logits become its experts and their weights. The `top_k` largest scores are
/// chosen, within the kept groups, and ties go to the lower index.
struct Routing {
  std::int64_t top_k = 1;
  RouterScore score = RouterScore::softmax;
  /// The experts form so many equal runs, of which the best `kept_groups` take part.
  std::int64_t groups = 1;
  std::int64_t kept_groups = 1;
  GroupRank group_rank = GroupRank::best;
  /// Divides the chosen scores by their sum plus 1e-20.
  bool renormalize = false;
  /// Multiplies the weights, last of all.
  float factor = 1;
  float mixer_epsilon = 0.01F;

  bool operator==(const Routing&) const = default;
};

/// gpt-oss's form of SwiGLU: (u + 1) g sigmoid(alpha g), where g is the gate, at most `limit`, and
/// u is the linear half, held within ±`limit`.
struct ClampedGate {
  float limit = 7;
  float alpha = 1.702F;

  bool operator==(const ClampedGate&) const = default;
};

}  // namespace narrowgauge
