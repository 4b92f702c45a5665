#include "model/plan.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "core/check.h"
#include "core/parallel.h"

namespace narrowgauge {
namespace {

/// A type that holds the values of both.
DType common_type(DType first, DType second) {
  return first == second ? first : DType::f32;
}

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

/// The modules that become one projection.
struct Modules {
  std::vector<std::string_view> names;
  /// The outputs of each. One module may also hold them all.
  std::vector<std::int64_t> outputs;
  std::int64_t inputs = 0;
  bool biased = false;
};

class Planner {
 public:
  Planner(const DecoderConfig& config, const WeightSource& source, const LoadOptions& options,
          Device device)
      : config_(config),
        names_(config.names),
        source_(source),
        options_(options),
        device_(device),
        prefix_(source.contains(concat(names_.final_norm, ".weight")) ? "" : names_.prefix),
        checkpoint_dtype_(source.type_of(token_table())),
        dtype_(options.dtype.value_or(device.is_host() ? DType::f32 : checkpoint_dtype_)) {}

  DecoderPlan plan() {
    DecoderPlan plan = {
        .config = config_,
        .device = device_,
        .dtype = dtype_,
        .checkpoint_dtype = checkpoint_dtype_,
        .max_context = options_.max_context.value_or(config_.max_positions),
    };
    plan.embedding = embedding();
    for (std::int64_t index = 0; index < config_.layers; ++index) {
      plan.blocks.push_back(block(index));
    }
    plan.head = head();

    for (const auto& [name, elements] : claimed_) {
      plan.parameters += elements;
    }
    plan.warnings = surplus_warnings();
    if (!device_.is_host() && !options_.dtype && dtype_ == DType::f32) {
      plan.warnings.emplace_back(
          "the checkpoint is float32, and so are the activations; dtype bfloat16 would make "
          "full use of the GPU's tensor cores");
    }
    return plan;
  }

 private:
  /// Checks a tensor and notes that it is used.
  DType claim(const TensorRequest& request) {
    const DType type = source_.type_of(request);
    claimed_[request.name] =
        std::reduce(request.shape.begin(), request.shape.end(), std::int64_t{1}, std::multiplies());
    return type;
  }

  /// The type in which unquantized weights are kept. Tensor cores want both operands alike.
  [[nodiscard]] DType kept_type(DType stored) const {
    return !device_.is_host() && dtype_ != DType::f32 ? dtype_ : stored;
  }

  [[nodiscard]] WeightSpec spec(const std::optional<Scheme>& wanted, DType stored,
                                const Shape& shape) const {
    const Scheme scheme = wanted.value_or(Scheme{});
    const DType element = scheme.weights ? scheme.weights->element : kept_type(stored);
    return {.scheme = scheme, .element = element, .n = shape[0], .k = shape[1]};
  }

  /// Tied tables are usually stored once, under either name.
  [[nodiscard]] TensorRequest vocabulary_table(const std::string& own,
                                               const std::string& twin) const {
    const bool borrows =
        config_.tied_embeddings && !source_.contains(own) && source_.contains(twin);
    return {.name = borrows ? twin : own, .shape = {config_.vocabulary, config_.hidden_size}};
  }

  [[nodiscard]] std::string token_table_name() const {
    return concat(prefix_, names_.token_embedding, ".weight");
  }

  [[nodiscard]] std::string head_name() const { return concat(names_.head, ".weight"); }

  [[nodiscard]] TensorRequest token_table() const {
    return vocabulary_table(token_table_name(), head_name());
  }

  EmbeddingPlan embedding() {
    EmbeddingPlan plan = {.tokens = token_table()};
    DType stored = claim(plan.tokens);
    if (!names_.position_embedding.empty()) {
      plan.positions = {.name = concat(prefix_, names_.position_embedding, ".weight"),
                        .shape = {config_.max_positions, config_.hidden_size}};
      stored = common_type(stored, claim(*plan.positions));
    }
    plan.dtype = kept_type(stored);
    return plan;
  }

  NormPlan norm(const std::string& module) {
    NormPlan plan = {.norm = config_.norm, .weight = {module + ".weight", {config_.hidden_size}}};
    claim(plan.weight);
    if (config_.norm.kind == Norm::Kind::layer) {
      plan.bias = {module + ".bias", {config_.hidden_size}};
      claim(*plan.bias);
    }
    return plan;
  }

  ProjectionPlan projection(std::string_view name, const std::string& block,
                            const Modules& modules) {
    ProjectionPlan plan = {.name = name, .math = options_.math};
    const std::int64_t total = std::reduce(modules.outputs.begin(), modules.outputs.end());
    std::optional<DType> stored;
    for (std::size_t part = 0; part < modules.names.size(); ++part) {
      const std::string module = concat(block, modules.names[part]);
      const std::int64_t outputs = modules.names.size() == 1 ? total : modules.outputs[part];
      plan.weights.push_back({module + ".weight", {outputs, modules.inputs}, names_.transposed});
      const DType type = claim(plan.weights.back());
      stored = common_type(stored.value_or(type), type);
      if (modules.biased) {
        plan.biases.push_back({module + ".bias", {outputs}});
        claim(plan.biases.back());
      }
    }
    plan.spec = spec(options_.scheme, stored.value_or(DType::f32), {total, modules.inputs});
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
        .qkv = projection("qkv", path,
                          {.names = names_.qkv,
                           .outputs = {queries, keys, keys},
                           .inputs = hidden,
                           .biased = config_.attention_bias}),
        .output = projection("output", path,
                             {.names = {names_.attention_output},
                              .outputs = {hidden},
                              .inputs = queries,
                              .biased = config_.attention_bias}),
        .up = projection(gated ? "gate_up" : "up", path,
                         {.names = names_.up,
                          .outputs = std::vector(names_.up.size(), config_.mlp_size),
                          .inputs = hidden,
                          .biased = config_.mlp_bias}),
        .down = projection("down", path,
                           {.names = {names_.down},
                            .outputs = {hidden},
                            .inputs = config_.mlp_size,
                            .biased = config_.mlp_bias}),
    };
    plan.qkv.norm = norm(concat(path, names_.attention_norm));
    plan.up.norm = norm(concat(path, names_.mlp_norm));
    plan.up.epilogue = {.activation = config_.activation, .gated = gated};
    return plan;
  }

  ProjectionPlan head() {
    const TensorRequest weight = vocabulary_table(head_name(), token_table_name());
    return {
        .name = "head",
        .spec = spec(options_.head_scheme, claim(weight), weight.shape),
        .weights = {weight},
        .norm = norm(concat(prefix_, names_.final_norm)),
        .math = options_.math,
    };
  }

  [[nodiscard]] std::vector<std::string> surplus_warnings() const {
    std::vector<std::string> warnings;
    for (const std::string& name : source_.names()) {
      const auto ends_name = [&name](std::string_view end) { return name.ends_with(end); };
      if (!claimed_.contains(name) && std::ranges::none_of(names_.buffers, ends_name)) {
        warnings.push_back(source_.locate(name) + " is not used by this model");
      }
    }
    return warnings;
  }

  const DecoderConfig& config_;
  const ModuleNames& names_;
  const WeightSource& source_;
  const LoadOptions& options_;
  Device device_;
  std::string_view prefix_;
  DType checkpoint_dtype_;
  DType dtype_;
  /// The elements of each tensor in use.
  std::map<std::string, std::int64_t> claimed_;
};

}  // namespace

DecoderPlan plan_for_device(const DecoderConfig& config, const WeightSource& source,
                            const LoadOptions& options, Device device) {
  validate(options, config);
  return Planner(config, source, options, device).plan();
}

}  // namespace narrowgauge
