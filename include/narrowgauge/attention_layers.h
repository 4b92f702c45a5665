#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "narrowgauge/attention.h"
#include "narrowgauge/linear.h"

// An `Attention` between `Linear`s of any schemes. The layers are immutable, and copies share their
// weights. Activations have the type of `y`, and all leading axes together are the batch's rows.
// Rows of padding are projected too, so they must be finite, and what they give is of no use.
namespace narrowgauge {

struct AttentionProjections {
  /// Side by side, their outputs are the queries, the keys and, unless the layer is latent, the
  /// values: one that is fused, three, or any split between.
  std::vector<Linear> inputs;
  /// If its scheme quantizes activations, as to FP8 or FP4, attention's result enters it so.
  Linear output;
};

/// Of all heads' results together, before the output projection. Its tensors are as wide.
struct InnerNorm {
  NormKind kind = NormKind::rms;
  float epsilon = 1e-6F;
  NormTensors tensors = {};
};

/// All on one device.
struct AttentionWeights {
  AttentionProjections projections;
  std::optional<InnerNorm> inner_norm = {};
  /// For CogVLM's self attention: those of the tokens that the batch marks as `vision`.
  std::optional<AttentionProjections> vision = {};
};

/// Adjacent rows of a call, such as one request's. Each adapter changes the projection that it was
/// built for, which must be one of the layer's, and no projection has two.
struct AdaptedRows {
  std::int64_t rows = 0;
  std::vector<Adapter> adapters = {};
};

/// Floats, or what every input projection takes quantized. Vision tokens need floats.
using LayerInput = std::variant<Tensor, QuantizedTensor>;

struct AttentionCallOptions {
  /// Unless empty, they cover all rows in order.
  std::span<const AdaptedRows> adapters = {};
  /// Copies `x`, which must be like `y`, and does nothing else. Nothing is cached, so later steps
  /// of these sequences must skip the layer too, unless it is cross attention.
  bool skip = false;
};

class ProjectedAttention;

class SelfAttention {
 public:
  SelfAttention(const AttentionOptions& options, const AttentionWeights& weights);

  [[nodiscard]] const Attention& attention() const;

  /// The batch is an appending or an uncached one. `y` may be `x`.
  void forward(Context& context, const AttentionStep& step, const LayerInput& x, const Tensor& y,
               const AttentionCallOptions& options = {}) const;

  /// As `Attention::prepare`. An adapter needs its own, for `limits.rows`.
  void prepare(Context& context, const AttentionLimits& limits) const;

 private:
  std::shared_ptr<const ProjectedAttention> impl_;
};

/// Queries come from `x`, and keys and values from an encoder's output, which may have another
/// width. A projection that gives both kinds runs whole for each, so separate ones are faster.
class CrossAttention {
 public:
  /// The mask's extent is taken to be `cross`, whatever it says.
  CrossAttention(const AttentionOptions& options, const AttentionWeights& weights);

  [[nodiscard]] const Attention& attention() const;

  /// Caches the encoder's keys and values, once. The batch appends the encoder's tokens.
  void store(Context& context, const AttentionStep& step, const LayerInput& encoded,
             std::span<const AdaptedRows> adapters = {}) const;

  /// The batch reads that cache. `y` may be `x`.
  void forward(Context& context, const AttentionStep& step, const LayerInput& x, const Tensor& y,
               const AttentionCallOptions& options = {}) const;

  /// As `SelfAttention::prepare`, for both calls.
  void prepare(Context& context, const AttentionLimits& limits) const;

 private:
  std::shared_ptr<const ProjectedAttention> impl_;
};

}  // namespace narrowgauge
