#include "model/plan.h"

#include <algorithm>

#include "core/check.h"
#include "core/parallel.h"
#include "model/adapter_plan.h"
#include "model/block_planner.h"
#include "model/plan_split.h"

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
    BlockPlanner blocks(config_, options_, root_.body, modules_);
    for (std::int64_t index = 0; index < config_.layers; ++index) {
      const BlockPlan& block = plan.blocks.emplace_back(blocks.block(index));
      if (block.checkpoint_cache_codes) {
        plan.checkpoint_cache_codes = block.checkpoint_cache_codes;
      }
    }
    plan.head = modules_.head();
    plan.head.norm = blocks.norm(root_.body, names_.final_norm, config_.hidden_size);
    plan.head.epilogue = {.softcap = config_.logit_softcap};

    plan.parameters = modules_.parameters();
    plan.warnings = modules_.warnings(names_.unused);
    plan.unused_tensors = modules_.unused_tensors(names_.unused);
    return plan;
  }

  BlockPlan block(std::int64_t index) {
    return BlockPlanner(config_, options_, root_.body, modules_).block(index);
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

  const DecoderConfig& config_;
  const ModuleNames& names_;
  const LoadOptions& options_;
  Device device_;
  ModuleNames::Root root_;
  ModulePlanner modules_;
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
  keep_share(plan, options.parallel);
  return plan;
}

BlockPlan plan_block(const DecoderPlan& plan, std::int64_t index, const WeightSource& source) {
  const LoadOptions as_stored = {.dtype = plan.dtype};
  return Planner(plan.config, source, as_stored, plan.device).block(index);
}

}  // namespace narrowgauge
