#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "layers/expert_projection.h"
#include "layers/low_rank_update.h"

namespace narrowgauge {

/// Where the weights of some MLPs of one shape come from.
struct ExpertSources {
  std::int64_t count = 1;
  /// `[F, H]`, the half that is activated. Gated experts may leave it empty: `up` is then
  /// `[2F, H]`, with a row of the gate and a linear one in turn.
  ExpertReader gate = {};
  /// `[F, H]`.
  ExpertReader up;
  /// `[H, F]`.
  ExpertReader down;
  /// What follows the first product. It has no softcap.
  Epilogue activation;
  /// On the activations that enter the gate and up, and down.
  ScaleLimits up_limits = {};
  ScaleLimits down_limits = {};
  /// Reads only the first expert, and copies it on the device.
  bool repeats_first = false;
  /// For the packed weights.
  Allocator allocator = {};
  /// The experts that other ranks have. Readers do not count them.
  std::int64_t foreign_before = 0;
  std::int64_t foreign_after = 0;
  /// Of down, if F is one rank's share. It does not sum.
  std::optional<InputSplit> split = {};

  [[nodiscard]] std::int64_t all() const { return foreign_before + count + foreign_after; }
};

/// Low-rank changes to the products of a mixture of experts. The last two are stacks, and `up`
/// writes the gate's outputs and then the linear ones.
struct RoutedUpdates {
  std::optional<LowRankUpdate> router = {};
  std::optional<LowRankUpdate> up = {};
  std::optional<LowRankUpdate> down = {};
};

/// Adjacent tokens that have the same updates.
struct UpdatedTokens {
  std::int64_t first = 0;
  std::int64_t end = 0;
  const RoutedUpdates* updates = nullptr;

  /// Those among `count` tokens from `start` on, counted from there.
  [[nodiscard]] UpdatedTokens among(std::int64_t start, std::int64_t count) const;
};

/// MLPs of one shape: down(activation(up(norm(x)))), each on rows of its own.
class Experts {
 public:
  struct Options {
    /// Begins every error.
    std::string_view name;
    std::optional<NormWeights> norm = {};
    Math math = Math::exact;
  };

  struct Call {
    /// The tokens' slots, gathered and sorted among the experts. Or dense rows, for one expert.
    Rows rows;
    DType dtype = DType::f32;
    bool skips_norm = false;
  };

  struct Operands {
    /// Both aligned.
    Matrix tokens;
    Matrix output;
    /// As `Route` wrote them for all ranks' experts, unless the rows are dense.
    Route::Operands routes = {};
    std::span<const UpdatedTokens> updated = {};
    /// The place of the first of `tokens`, as `updated` counts.
    std::int64_t first_token = 0;
  };

  struct Kernels {
    KernelChoice up;
    KernelChoice down;
  };

  Experts(const ExpertSources& sources, Device device, const Options& options);

  [[nodiscard]] Device device() const { return down_.front().device(); }
  /// This rank's, and those of all ranks.
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t all() const { return all_; }
  [[nodiscard]] std::int64_t hidden_size() const { return down_.front().spec().n; }
  [[nodiscard]] std::int64_t inner_size() const { return down_.front().spec().k; }
  /// Of all ranks together.
  [[nodiscard]] std::int64_t whole_inner_size() const { return whole_inner_size_; }
  [[nodiscard]] bool gated() const { return activation_.gated; }

  /// Gated experts that have no product for the gate hold its rows and those of `up` in turn.
  [[nodiscard]] const std::optional<ExpertProjection>& gate() const { return first_.gate; }
  [[nodiscard]] const ExpertProjection& up() const { return first_.up; }
  [[nodiscard]] const ExpertProjection& down() const { return down_; }

  /// Equal experts in memory of their own.
  [[nodiscard]] Experts clone() const;

  void forward(Context& context, const Call& call, const Operands& operands) const;

  /// Adds exactly this call, in which some tokens have these updates, if any.
  void prepare(Preparation& preparation, const Call& call,
               const RoutedUpdates* updates = nullptr) const;

  [[nodiscard]] Kernels explain(const Call& call, const Hardware& hardware) const;

 private:
  /// The gate's product, if it is not part of up's.
  struct FirstProducts {
    std::optional<ExpertProjection> gate;
    ExpertProjection up;
  };
  /// The work of one call.
  class Pass;

  [[nodiscard]] static FirstProducts build_first(const ExpertSources& sources, Device device,
                                                 const Options& options);
  [[nodiscard]] std::int64_t first_outputs() const;

  std::int64_t count_;
  std::int64_t all_;
  std::int64_t foreign_before_;
  Epilogue activation_;
  FirstProducts first_;
  ExpertProjection down_;
  std::int64_t whole_inner_size_;
  /// On the device, for an activation that is a pass of its own: the order that parts interleaved
  /// columns or, without a gate, a row of ones in each float type.
  Tensor halving_table_;
};

}  // namespace narrowgauge
