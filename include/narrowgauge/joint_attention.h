#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "narrowgauge/attention.h"
#include "narrowgauge/linear.h"

namespace narrowgauge {

/// A layer norm of a stream's input. Its tensors are as wide.
struct InputNorm {
  /// Makes it a group norm: statistics then span all of a sequence's tokens, in each of so many
  /// runs of channels.
  std::optional<std::int64_t> groups = {};
  float epsilon = 1e-5F;
  NormTensors tensors = {};
};

/// What one kind of token passes through, in order.
struct JointStream {
  enum class Role : std::uint8_t { both, queries, keys_and_values };

  Role role = Role::both;
  std::optional<InputNorm> input_norm = {};
  /// Side by side, their outputs are the queries, keys and values that the role has.
  std::vector<Linear> inputs;
  std::optional<QueryKeyNorm> norm = {};
  /// Without one, the heads' results are the stream's.
  std::optional<Linear> output = {};
};

struct JointOptions {
  Heads heads;
  /// By default 1 / sqrt(head size).
  std::optional<float> scale = {};
  /// Whether a token sees no later one, with the condition's tokens after the sample's.
  bool causal = false;
  /// Whether the sample's input is added to what its output projection gives.
  bool residual = false;
  /// Divides the sample's result, after that.
  float divisor = 1;
  /// With tensor ranks, the projections are those of this rank's heads.
  Parallel parallel = {};
};

/// One stream's part in a call. Both streams have the same float type and number of sequences.
struct JointRows {
  /// Uncached and packed. Of the masks, it may have a `key_mask`.
  AttentionBatch batch;
  Tensor x;
  /// If the stream has queries. It is apart from the other tensors.
  std::optional<Tensor> y = {};
};

/// The attention of diffusion models, in which a sample and its condition, such as an image and a
/// text, have weights of their own, and each query sees the keys of both. Immutable; copies share
/// their weights.
class JointAttention {
 public:
  /// The sample has queries, and one of the two has keys.
  JointAttention(const JointOptions& options, const JointStream& sample,
                 const std::optional<JointStream>& condition = {});

  [[nodiscard]] Device device() const;

  /// Without a condition, the sample attends to itself.
  void forward(Context& context, const JointRows& sample,
               const std::optional<JointRows>& condition = {}) const;

  /// See `Attention::prepare`. The limits hold for each stream, and have no cache.
  void prepare(Context& context, const AttentionLimits& limits) const;

 private:
  class Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace narrowgauge
