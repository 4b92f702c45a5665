#include "model/block_builder.h"

#include <span>

#include "model/module_builder.h"

namespace narrowgauge {
namespace {

class BlockBuilder {
 public:
  BlockBuilder(const WeightSource& source, Device device) : source_(source), device_(device) {}

  [[nodiscard]] BlockAttention attention(const AttentionPlan& plan) const {
    if (plan.latent) {
      return latent_attention(plan, *plan.latent);
    }
    return DecoderAttention(build_fused_projection(plan.input, source_, device_),
                            last(plan.output, plan.output_norm), attention_options(plan));
  }

  [[nodiscard]] Mlp mlp(const MlpPlan& plan, bool interleaved = false) const {
    return {interleaved ? as_stored(plan.up) : build_fused_projection(plan.up, source_, device_),
            last(plan.down, plan.down_norm)};
  }

  [[nodiscard]] Router router(const MixturePlan& plan) const {
    return {{.experts = std::ssize(plan.experts),
             .hidden_size = plan.router.products.front().spec.k,
             .weights = router_weights(plan),
             .norm = norm(plan.router.norm)},
            device_};
  }

  [[nodiscard]] RoutedMlp mlp(const MixturePlan& plan) const {
    RoutedMlpDescription description = {.router = router_weights(plan),
                                        .experts = sources(plan.experts, plan.interleaved),
                                        .norm = norm(plan.router.norm),
                                        .math = plan.experts.front().up.math,
                                        .share = plan.share};
    description.experts.foreign_before = plan.foreign_before;
    description.experts.foreign_after = plan.foreign_after;
    if (plan.shared) {
      description.shared = sources({&*plan.shared, 1}, /*interleaved=*/false);
    }
    if (plan.shared_gate) {
      description.shared_gate = read_merged(*plan.shared_gate, source_).weight;
    }
    return {description, device_};
  }

 private:
  [[nodiscard]] std::optional<NormWeights> norm(const std::optional<NormPlan>& plan) const {
    return plan ? std::optional(read_norm(*plan, source_)) : std::nullopt;
  }

  [[nodiscard]] std::optional<Tensor> vector(const std::optional<TensorRequest>& request) const {
    return request ? std::optional(source_.read_vector(*request)) : std::nullopt;
  }

  [[nodiscard]] RouterWeights router_weights(const MixturePlan& plan) const {
    const ExpertWeight router = read_merged(plan.router, source_);
    return {.weight = router.weight,
            .routing = plan.routing,
            .bias = router.bias,
            .selection_bias = vector(plan.selection_bias)};
  }

  /// For one module whose rows are already in the order that its epilogue wants.
  [[nodiscard]] FusedProjection as_stored(const ProjectionPlan& plan) const {
    const ExpertWeight module = read_module(plan, 0, source_);
    const ProjectionOptions options = {
        .norm = norm(plan.norm), .bias = module.bias, .epilogue = plan.epilogue, .math = plan.math};
    return FusedProjection({AdaptedProjection(Projection(module.weight, device_, options))});
  }

  [[nodiscard]] ResidualProjection last(const ProjectionPlan& projection,
                                        const std::optional<NormPlan>& norm_after) const {
    return ResidualProjection(build_projection(projection, source_, device_), norm(norm_after));
  }

  [[nodiscard]] AttentionOptions attention_options(const AttentionPlan& plan) const {
    const DecoderAttentionSpec& spec = plan.spec;
    AttentionOptions options = {
        .heads = spec.heads,
        .rope = spec.rope,
        .score = {.scale = spec.scale, .softcap = spec.softcap, .sinks = vector(plan.sinks)},
        .parallel = {.context = plan.context_ranks}};
    if (std::optional<Tensor>& sinks = options.score.sinks) {
      sinks = sinks->slice(0, plan.first_head, plan.first_head + spec.heads.query);
    }
    if (spec.window) {
      options.mask.window = Window{.keys = *spec.window};
    }
    if (plan.query_norm && plan.key_norm) {
      options.norm = {.norm = {.epsilon = plan.query_norm->norm.epsilon},
                      .query = {.weight = read_norm(*plan.query_norm, source_).weight},
                      .key = {.weight = read_norm(*plan.key_norm, source_).weight}};
    }
    return options;
  }

  [[nodiscard]] LatentDecoderAttention latent_attention(const AttentionPlan& plan,
                                                        const LatentPlan& latent) const {
    const AttentionOptions options = attention_options(plan);
    const Heads& heads = options.heads;
    const LatentSizes sizes = {.heads = heads.query,
                               .rank = latent.spec.rank,
                               .own = heads.size - latent.spec.shared,
                               .shared = latent.spec.shared,
                               .value = heads.value_size()};
    const QuantizedWeight expansion = read_merged(latent.expansion, source_).weight;
    return {{.compression = build_fused_projection(plan.input, source_, device_),
             .query = build_projection(latent.query, source_, device_),
             .latent_norm = read_norm(latent.norm, source_).weight,
             .output = last(plan.output, plan.output_norm)},
            {.sizes = sizes,
             .options = {.heads = heads.query,
                         .rope = options.rope,
                         .epsilon = latent.norm.norm.epsilon,
                         .score = options.score,
                         .mask = options.mask,
                         .parallel = options.parallel},
             .expansion = split_key_value_up(expansion, sizes.heads, sizes.own),
             .dtype = expansion.codes().dtype(),
             .device = device_}};
  }

  /// A checkpoint has the same for all the modules that it quantizes.
  [[nodiscard]] static ScaleLimits limits(std::span<const MlpPlan> experts,
                                          ProjectionPlan MlpPlan::*projection) {
    for (const MlpPlan& expert : experts) {
      for (const ProductPlan& product : (expert.*projection).products) {
        if (product.keeps_codes) {
          return product.input().limits;
        }
      }
    }
    return {};
  }

  [[nodiscard]] ExpertSources sources(std::span<const MlpPlan> experts, bool interleaved) const {
    const auto reader = [&](ProjectionPlan MlpPlan::*projection, std::size_t module,
                            bool interleaves = false) -> ExpertReader {
      return [=, this](std::int64_t expert) {
        return read_module(experts[expert].*projection, module, source_,
                           {.interleaves = interleaves, .device = device_});
      };
    };
    const ProjectionPlan& up = experts.front().up;
    const bool has_own_gate = up.products.size() > 1 || up.products.front().parts.size() > 1;
    const bool has_halves = up.epilogue.gated && !has_own_gate && !interleaved;
    return {.count = std::ssize(experts),
            .gate = has_own_gate ? reader(&MlpPlan::up, 0) : nullptr,
            .up = reader(&MlpPlan::up, has_own_gate ? 1 : 0, has_halves),
            .down = reader(&MlpPlan::down, 0),
            .activation = up.epilogue,
            .up_limits = limits(experts, &MlpPlan::up),
            .down_limits = limits(experts, &MlpPlan::down),
            .repeats_first = source_.repeats_blocks(),
            .split = experts.front().down.split};
  }

  const WeightSource& source_;
  Device device_;
};

}  // namespace

DecoderBlock build_block(const BlockPlan& plan, const WeightSource& source, Device device) {
  return {.attention = build_attention(plan.attention, source, device),
          .mlp = build_mlp(plan, source, device)};
}

BlockAttention build_attention(const AttentionPlan& plan, const WeightSource& source,
                               Device device) {
  return BlockBuilder(source, device).attention(plan);
}

BlockMlp build_mlp(const BlockPlan& plan, const WeightSource& source, Device device) {
  const BlockBuilder builder(source, device);
  return std::visit([&](const auto& mlp) { return BlockMlp(builder.mlp(mlp)); }, plan.mlp);
}

Router build_router(const MixturePlan& plan, const WeightSource& source, Device device) {
  return BlockBuilder(source, device).router(plan);
}

Mlp build_mlp(const MlpPlan& plan, bool interleaved, const WeightSource& source, Device device) {
  return BlockBuilder(source, device).mlp(plan, interleaved);
}

}  // namespace narrowgauge
