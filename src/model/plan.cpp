#include "model/plan.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/parallel.h"
#include "model/adapter_plan.h"

namespace narrowgauge {
namespace {

void validate(const LoadOptions& options, const DecoderConfig& config) {
  validate(options.scheme.value_or(Scheme{}));
  validate(options.head_scheme.value_or(Scheme{}));
  const DType dtype = options.dtype.value_or(DType::f32);
  require(is_float(dtype), "load: dtype must be float32, float16 or bfloat16, but is ", dtype);
  const DType codes = options.cache_codes.value_or(DType::i8);
  require(codes == DType::i8 || codes == DType::e4m3, "load: cache_codes must be ", DType::i8,
          " or ", DType::e4m3, ", but is ", codes);
  const std::int64_t max_context = options.max_context.value_or(config.max_positions);
  require(max_context >= 1 && max_context <= config.max_positions,
          "load: max_context must be from 1 to the model's own limit of ", config.max_positions,
          ", but is ", max_context);
  require(0 <= options.threads && options.threads <= kMaxThreads, "load: threads must be 0 to ",
          kMaxThreads, ", but is ", options.threads);
}

class Planner {
 public:
  Planner(const DecoderConfig& config, const WeightSource& source, const LoadOptions& options,
          Device device)
      : config_(config),
        names_(config.names),
        options_(options),
        device_(device),
        root_(find_root(names_, source)),
        modules_(source, options, device, vocabulary()) {}

  DecoderPlan plan() {
    DecoderPlan plan = {
        .config = config_,
        .device = device_,
        .dtype = modules_.dtype(),
        .checkpoint_dtype = modules_.checkpoint_dtype(),
        .max_context = options_.max_context.value_or(config_.max_positions),
    };
    plan.embedding = modules_.embedding(position_table());
    for (std::int64_t index = 0; index < config_.layers; ++index) {
      plan.blocks.push_back(block(index));
    }
    plan.head = modules_.head();
    plan.head.norm = norm(root_.body, names_.final_norm, config_.hidden_size);
    plan.head.epilogue = {.softcap = config_.logit_softcap};

    plan.checkpoint_cache_codes = checkpoint_cache_codes_;
    plan.parameters = modules_.parameters();
    plan.warnings = modules_.warnings(names_.unused);
    plan.unused_tensors = modules_.unused_tensors(names_.unused);
    return plan;
  }

 private:
  [[nodiscard]] Vocabulary vocabulary() const {
    return {.embedding = concat(root_.body, names_.token_embedding),
            .head = concat(root_.head, names_.head),
            .shape = {config_.vocabulary, config_.hidden_size},
            .tied = config_.tied_embeddings};
  }

  [[nodiscard]] std::optional<TensorRequest> position_table() const {
    if (names_.position_embedding.empty()) {
      return std::nullopt;
    }
    return TensorRequest{.name = concat(root_.body, names_.position_embedding, ".weight"),
                         .shape = {config_.max_positions, config_.hidden_size}};
  }

  /// None if the name is empty.
  std::optional<NormPlan> norm(std::string_view parent, std::string_view name, std::int64_t size) {
    if (name.empty()) {
      return std::nullopt;
    }
    NormPlan plan = {.norm = config_.norm,
                     .weight = {concat(parent, name, ".weight"), {size}},
                     .weight_offset = config_.norm_weight_offset};
    modules_.claim(plan.weight);
    if (config_.norm.kind == Norm::Kind::layer) {
      plan.bias = {concat(parent, name, ".bias"), {size}};
      modules_.claim(*plan.bias);
    }
    return plan;
  }

  CacheLayer cache_layer(const std::string& projection, const DecoderAttentionSpec& attention) {
    CacheLayer layer = {.key_value_heads = attention.heads.key_value,
                        .key_size = attention.heads.size,
                        .codes = options_.cache_codes,
                        .window = attention.window};
    StoredCacheScales stored = modules_.cache_scales(projection, layer.key_value_heads);
    if (stored.codes) {
      checkpoint_cache_codes_ = stored.codes;
    }
    if (stored.codes && stored.codes == layer.codes) {
      layer.key_scales = std::move(stored.scales.keys);
      layer.value_scales = std::move(stored.scales.values);
    }
    return layer;
  }

  BlockPlan block(std::int64_t index) {
    const std::string path = concat(root_.body, names_.blocks, '.', index, '.');
    const std::int64_t hidden = config_.hidden_size;
    const std::int64_t queries = config_.heads.query * config_.heads.size;
    const std::int64_t keys = config_.heads.key_value * config_.heads.size;
    const bool gated = config_.gated;

    BlockPlan plan = {
        .attention = config_.attention[index],
        .qkv = modules_.projection("qkv", {.parent = path,
                                           .names = names_.qkv,
                                           .outputs = {queries, keys, keys},
                                           .inputs = hidden,
                                           .biased = config_.biases.qkv,
                                           .transposed = names_.transposed}),
        .output = modules_.projection("output", {.parent = path,
                                                 .names = {names_.attention_output},
                                                 .outputs = {hidden},
                                                 .inputs = queries,
                                                 .biased = config_.biases.output,
                                                 .transposed = names_.transposed}),
        .up = modules_.projection(gated ? "gate_up" : "up",
                                  {.parent = path,
                                   .names = names_.up,
                                   .outputs = std::vector(gated ? 2 : 1, config_.mlp_size),
                                   .inputs = hidden,
                                   .biased = config_.biases.mlp,
                                   .transposed = names_.transposed}),
        .down = modules_.projection("down", {.parent = path,
                                             .names = {names_.down},
                                             .outputs = {hidden},
                                             .inputs = config_.mlp_size,
                                             .biased = config_.biases.mlp,
                                             .transposed = names_.transposed}),
        .query_norm = norm(path, names_.query_norm, config_.heads.size),
        .key_norm = norm(path, names_.key_norm, config_.heads.size),
        .output_norm = norm(path, names_.attention_output_norm, hidden),
        .down_norm = norm(path, names_.mlp_output_norm, hidden),
        .cache = cache_layer(concat(path, names_.qkv.back()), config_.attention[index]),
    };
    plan.qkv.norm = norm(path, names_.attention_norm, hidden);
    plan.up.norm = norm(path, names_.mlp_norm, hidden);
    plan.up.epilogue = {.activation = config_.activation, .gated = gated};
    return plan;
  }

  const DecoderConfig& config_;
  const ModuleNames& names_;
  const LoadOptions& options_;
  Device device_;
  ModuleNames::Root root_;
  ModulePlanner modules_;
  std::optional<DType> checkpoint_cache_codes_;
};

}  // namespace

ModuleNames::Root find_root(const ModuleNames& names, const WeightSource& source) {
  const auto found = std::ranges::find_if(names.roots, [&](const ModuleNames::Root& root) {
    return source.contains(concat(root.body, names.final_norm, ".weight"));
  });
  return found != names.roots.end() ? *found : names.roots.front();
}

DecoderPlan plan_for_device(const DecoderConfig& config, const WeightSource& source,
                            const LoadOptions& options, Device device) {
  validate(options, config);
  DecoderPlan plan = Planner(config, source, options, device).plan();
  if (options.adapter) {
    plan_adapter(plan, source, *options.adapter);
  }
  return plan;
}

}  // namespace narrowgauge
