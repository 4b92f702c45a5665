#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "narrowgauge/linear.h"
#include "narrowgauge/moe_options.h"

// A mixture of E experts of width F, on tokens of H features:
//   y = Σ weight_e x down_e(activation(gate_e(x)) ⊙ up_e(x)) + shared(x), over the token's experts.
// What a layer is built from is finite and on the host; vectors may be of any float type.
namespace narrowgauge {

/// The numbers that a named routing leaves open.
struct RoutingSizes {
  std::int64_t top_k = 1;
  std::int64_t groups = 1;
  std::int64_t kept_groups = 1;
  float factor = 1;
};

/// "none", "renormalize", "device_limited", "device_limited_renormalize", "deepseek_v3", "gpt_oss"
/// or "sparse_mixer". The fourth renormalizes and ignores the factor, unless `top_k` is 1.
[[nodiscard]] Routing routing_named(std::string_view name, const RoutingSizes& sizes);

struct MoeRouter {
  /// `[E, H]`. It is never rounded: floats keep their type, and codes are decoded to fp32. A GPU is
  /// fastest if that is the type of the input.
  QuantizedWeight weight;
  Routing routing;
  /// `[E]`, added to the logits.
  std::optional<Tensor> bias = {};
  /// `[E]`, added to the scores to rank them, but not to the weights.
  std::optional<Tensor> selection_bias = {};
};

/// A weight for each expert. They may differ in scheme, but are then a launch each.
struct MoeExperts {
  /// `[F, H]`. If there are none, an expert is down(activation(up(x))).
  std::vector<QuantizedWeight> gate = {};
  /// `[F, H]`.
  std::vector<QuantizedWeight> up;
  /// `[H, F]`.
  std::vector<QuantizedWeight> down;
  /// `[E, F]`, `[E, F]` and `[E, H]`.
  std::optional<Tensor> gate_bias = {};
  std::optional<Tensor> up_bias = {};
  std::optional<Tensor> down_bias = {};
  /// By default silu with a gate, and gelu without.
  std::optional<Activation> activation = {};
  std::optional<ClampedGate> clamped_gate = {};
};

/// `quantize` of each matrix of a tensor `[E, N, K]`.
[[nodiscard]] std::vector<QuantizedWeight> quantize_experts(const Tensor& stacked,
                                                            const Scheme& scheme);

struct MoeOptions {
  /// Without one, every call brings its routes.
  std::optional<MoeRouter> router = {};
  /// One expert of any width, which every token passes.
  std::optional<MoeExperts> shared = {};
  /// `[H]`. The shared expert's weight is the sigmoid of its product with the token, or else 1.
  std::optional<Tensor> shared_gate = {};
  Math math = Math::exact;
  /// Where the packed experts get their memory; by default, from the device.
  Allocator allocator = {};
  /// Every rank gives all the experts, packs only its share, and gets the whole `y`.
  Parallel parallel = {};
};

/// Each token's experts, as `i32`, and their fp32 weights. Both are dense `[..., slots]`, with the
/// leading axes of `x`, on the layer's device.
struct MoeRoutes {
  Tensor ids;
  Tensor weights;
};

/// LoRA for one product of every expert: the weight W of expert e becomes W + scale B[e] A[e].
struct MoeAdapterPart {
  /// `[E, rank, K]` and `[E, N, rank]`; the router's lack the first axis. The rank may be 0.
  Tensor a;
  Tensor b;
  /// LoRA's alpha / rank.
  float scale = 1;
};

struct MoeAdapterParts {
  std::optional<MoeAdapterPart> gate = {};
  std::optional<MoeAdapterPart> up = {};
  std::optional<MoeAdapterPart> down = {};
  std::optional<MoeAdapterPart> router = {};
};

class Moe;

/// LoRA for the routed experts and the router of one layer, whose weights stay as they are.
/// Immutable; copies share their memory.
class MoeAdapter {
 public:
  /// There is at least one part. Their matrices are kept as those of an `Adapter` are.
  MoeAdapter(const Moe& layer, const MoeAdapterParts& parts);

  /// Extends what `Moe::prepare` promises for these arguments to calls with this adapter.
  void prepare(Context& context, std::int64_t max_tokens, DType dtype,
               std::optional<std::int64_t> given_slots = {}) const;

  struct Impl;
  /// For the library's own use.
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

/// Adjacent tokens of a call, such as one request's, and their adapter if they have one.
struct MoeAdapterRun {
  std::int64_t rows = 0;
  std::optional<MoeAdapter> adapter = {};
};

struct MoeCall {
  /// In place of the router's. A token may name an expert more than once, and a slot whose id is
  /// negative or too large is skipped.
  std::optional<MoeRoutes> given_routes = {};
  /// Receives the router's, in the order of choice.
  std::optional<MoeRoutes> chosen_routes = {};
  /// Unless empty, they cover all tokens in order.
  std::span<const MoeAdapterRun> adapters = {};
};

struct MoeKernels {
  KernelChoice up;
  KernelChoice down;
};

/// Experts and their router, packed for one device. No token's values change another's result: a
/// scale that a scheme computes for a whole tensor of activations is computed for each token.
/// Immutable; copies share the weights.
class Moe {
 public:
  /// There are 1 to 1024 experts.
  Moe(const MoeExperts& experts, Device device, const MoeOptions& options = {});

  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t experts() const;
  [[nodiscard]] std::int64_t hidden_size() const;

  /// `x` and `y` are `[..., H]`, both fp32, fp16 or bf16, and must not overlap. The last axis must
  /// be contiguous and the others must amount to one row stride.
  void forward(Context& context, const Tensor& x, const Tensor& y, const MoeCall& call = {}) const;

  /// Compiles kernels and reserves scratch. After it, `forward` on up to `max_tokens` tokens of
  /// `dtype` neither compiles, takes device memory nor synchronizes, whatever the routes. Those are
  /// the router's or, with `given_slots`, the caller's with so many slots.
  void prepare(Context& context, std::int64_t max_tokens, DType dtype,
               std::optional<std::int64_t> given_slots = {}) const;

  /// The kernels that the routed experts get for so many tokens.
  [[nodiscard]] MoeKernels explain(Context& context, std::int64_t tokens, DType dtype,
                                   std::optional<std::int64_t> given_slots = {}) const;

  struct Impl;
  /// For the library's own use.
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

}  // namespace narrowgauge
