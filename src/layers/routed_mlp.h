#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "layers/activations.h"
#include "layers/experts.h"
#include "layers/mixture_share.h"
#include "layers/router.h"

namespace narrowgauge {

struct RoutedMlpDescription {
  /// Without one, every call brings its routes.
  std::optional<RouterWeights> router;
  ExpertSources experts;
  /// One MLP of any width, which every token passes.
  std::optional<ExpertSources> shared = {};
  /// `[1, H]`, kept like the router's weight. The sigmoid of its product weights the shared expert.
  std::optional<QuantizedWeight> shared_gate = {};
  std::optional<NormWeights> norm = {};
  /// It has no bias.
  std::optional<NormWeights> norm_after = {};
  Math math = Math::exact;
  /// A call takes so many tokens at a time that their rows between the products fit in this.
  std::int64_t scratch_bytes = std::int64_t{1} << 30;
  /// The experts above are what it says, and the rest is whole.
  MixtureShare share = {};
};

/// A mixture of experts: the router's product, `Route`, the experts' two products, the shared
/// expert, and `Combine`. Only the device learns the routes.
class RoutedMlp {
 public:
  /// What varies between calls, less the pointers.
  struct Call {
    std::int64_t tokens = 0;
    DType dtype = DType::f32;
    /// If the caller brings the routes, the slots of a token.
    std::optional<std::int64_t> given_slots = {};
    /// Whether `has_aligned_rows` holds for the input.
    bool aligned = true;
  };

  struct Operands {
    Matrix input;
    /// Null data means none, but `norm_after` needs one. It and the input may be the output.
    Matrix residual = {};
    Matrix output;
    /// Both `[tokens, slots]`: the caller's routes, or else null or a place for the router's.
    std::int32_t* ids = nullptr;
    float* weights = nullptr;
    std::span<const UpdatedTokens> updated = {};
  };

  RoutedMlp(const RoutedMlpDescription& description, Device device);

  [[nodiscard]] const Router& router() const { return router_; }
  [[nodiscard]] const Experts& experts() const { return experts_; }
  [[nodiscard]] const std::optional<Experts>& shared() const { return shared_; }

  [[nodiscard]] bool is_split() const { return !share_.groups().empty(); }

  /// An equal layer in memory of its own.
  [[nodiscard]] RoutedMlp clone() const;

  /// hidden += norm_after(mixture(norm(hidden))).
  void forward(Context& context, const Activations& hidden) const;

  /// Adds such a call of exactly so many rows.
  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const;

  void forward(Context& context, const Call& call, const Operands& operands) const;

  /// Adds exactly this call, in which some tokens have these updates, if any.
  void prepare(Preparation& preparation, const Call& call,
               const RoutedUpdates* updates = nullptr) const;

  [[nodiscard]] std::int64_t slots(const Call& call) const;

  /// The most tokens that are worked on at a time. Calls of more need nothing more prepared than
  /// all calls of up to so many.
  [[nodiscard]] std::int64_t tokens_at_a_time(const Call& call) const;

  /// The kernels of the routed experts.
  [[nodiscard]] Experts::Kernels explain(const Call& call, const Hardware& hardware) const;

 private:
  /// The work on one batch of tokens.
  class Pass;

  Experts experts_;
  std::optional<Experts> shared_;
  Router router_;
  /// Both on the device.
  std::optional<NormWeights> norm_;
  std::optional<NormWeights> norm_after_;
  std::int64_t scratch_bytes_;
  MixtureShare share_;
};

}  // namespace narrowgauge
