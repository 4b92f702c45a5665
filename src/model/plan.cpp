#include "model/plan.h"

#include "core/check.h"
#include "core/parallel.h"

namespace narrowgauge {
namespace {

void validate(const LoadOptions& options, const DecoderConfig& config) {
  validate(options.scheme.value_or(Scheme{}));
  validate(options.head_scheme.value_or(Scheme{}));
  const DType dtype = options.dtype.value_or(DType::f32);
  require(is_float(dtype), "load: dtype must be float32, float16 or bfloat16, but is ", dtype);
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
        prefix_(source.contains(concat(names_.final_norm, ".weight")) ? "" : names_.prefix),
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
    plan.head.norm = norm(concat(prefix_, names_.final_norm));

    plan.parameters = modules_.parameters();
    plan.warnings = modules_.warnings(names_.buffers);
    return plan;
  }

 private:
  [[nodiscard]] Vocabulary vocabulary() const {
    return {.embedding = concat(prefix_, names_.token_embedding),
            .head = std::string(names_.head),
            .shape = {config_.vocabulary, config_.hidden_size},
            .tied = config_.tied_embeddings};
  }

  [[nodiscard]] std::optional<TensorRequest> position_table() const {
    if (names_.position_embedding.empty()) {
      return std::nullopt;
    }
    return TensorRequest{.name = concat(prefix_, names_.position_embedding, ".weight"),
                         .shape = {config_.max_positions, config_.hidden_size}};
  }

  NormPlan norm(const std::string& module) {
    NormPlan plan = {.norm = config_.norm, .weight = {module + ".weight", {config_.hidden_size}}};
    modules_.claim(plan.weight);
    if (config_.norm.kind == Norm::Kind::layer) {
      plan.bias = {module + ".bias", {config_.hidden_size}};
      modules_.claim(*plan.bias);
    }
    return plan;
  }

  BlockPlan block(std::int64_t index) {
    const std::string path = concat(prefix_, names_.blocks, '.', index, '.');
    const std::int64_t hidden = config_.hidden_size;
    const std::int64_t queries = config_.heads.query * config_.heads.size;
    const std::int64_t keys = config_.heads.key_value * config_.heads.size;
    const float depth = config_.scale_by_depth ? static_cast<float>(index + 1) : 1;
    const bool gated = names_.up.size() == 2;

    BlockPlan plan = {
        .attention = {.heads = config_.heads,
                      .scale = config_.attention_scale / depth,
                      .rope = config_.rope},
        .qkv = modules_.projection("qkv", {.parent = path,
                                           .names = names_.qkv,
                                           .outputs = {queries, keys, keys},
                                           .inputs = hidden,
                                           .biased = config_.attention_bias,
                                           .transposed = names_.transposed}),
        .output = modules_.projection("output", {.parent = path,
                                                 .names = {names_.attention_output},
                                                 .outputs = {hidden},
                                                 .inputs = queries,
                                                 .biased = config_.attention_bias,
                                                 .transposed = names_.transposed}),
        .up = modules_.projection(gated ? "gate_up" : "up",
                                  {.parent = path,
                                   .names = names_.up,
                                   .outputs = std::vector(names_.up.size(), config_.mlp_size),
                                   .inputs = hidden,
                                   .biased = config_.mlp_bias,
                                   .transposed = names_.transposed}),
        .down = modules_.projection("down", {.parent = path,
                                             .names = {names_.down},
                                             .outputs = {hidden},
                                             .inputs = config_.mlp_size,
                                             .biased = config_.mlp_bias,
                                             .transposed = names_.transposed}),
    };
    plan.qkv.norm = norm(concat(path, names_.attention_norm));
    plan.up.norm = norm(concat(path, names_.mlp_norm));
    plan.up.epilogue = {.activation = config_.activation, .gated = gated};
    return plan;
  }

  const DecoderConfig& config_;
  const ModuleNames& names_;
  const LoadOptions& options_;
  Device device_;
  std::string_view prefix_;
  ModulePlanner modules_;
};

}  // namespace

DecoderPlan plan_for_device(const DecoderConfig& config, const WeightSource& source,
                            const LoadOptions& options, Device device) {
  validate(options, config);
  return Planner(config, source, options, device).plan();
}

}  // namespace narrowgauge
