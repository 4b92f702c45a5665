#include "model/random_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <string>

#include "core/check.h"
#include "formats/numbers.h"
#include "model/build.h"

namespace narrowgauge {
namespace {

struct NamedShape {
  std::string_view name;
  /// The settings of config.json that bear on speed.
  std::string_view config;
};

constexpr auto kShapes = std::to_array<NamedShape>({
    {"smollm2-135m", R"({
      "model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576,
      "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3,
      "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": true})"},
    {"llama-3.2-1b", R"({
      "model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048,
      "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8,
      "vocab_size": 128256, "max_position_embeddings": 131072, "tie_word_embeddings": true})"},
    {"llama-3.2-3b", R"({
      "model_type": "llama", "num_hidden_layers": 28, "hidden_size": 3072,
      "intermediate_size": 8192, "num_attention_heads": 24, "num_key_value_heads": 8,
      "vocab_size": 128256, "max_position_embeddings": 131072, "tie_word_embeddings": true})"},
    {"llama-3.1-8b", R"({
      "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
      "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
      "vocab_size": 128256, "max_position_embeddings": 131072})"},
    {"llama-3.1-70b", R"({
      "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192,
      "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8,
      "vocab_size": 128256, "max_position_embeddings": 131072})"},
    {"qwen3-30b-a3b", R"({
      "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 128,
      "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128,
      "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
      "vocab_size": 151936, "max_position_embeddings": 40960})"},
    {"deepseek-v2-lite", R"({
      "model_type": "deepseek_v2", "num_hidden_layers": 27, "hidden_size": 2048,
      "intermediate_size": 10944, "num_attention_heads": 16, "q_lora_rank": null,
      "first_k_dense_replace": 1, "n_routed_experts": 64, "n_shared_experts": 2,
      "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "vocab_size": 102400,
      "max_position_embeddings": 163840})"},
});

constexpr DType kStoredType = DType::bf16;

Tensor ones(std::int64_t count) {
  const std::vector<float> values(count, 1);
  return convert(Tensor::view(values.data(), DType::f32, {count}), kStoredType);
}

class RandomWeights final : public WeightSource {
 public:
  RandomWeights(const DecoderConfig& config, std::uint64_t seed) : config_(config), seed_(seed) {}

  [[nodiscard]] bool contains(const std::string& name) const override {
    return !(config_.tied_embeddings && name.starts_with(config_.names.head));
  }

  [[nodiscard]] std::vector<std::string> names() const override { return {}; }

  [[nodiscard]] DType type_of(const TensorRequest& /*request*/) const override {
    return kStoredType;
  }

  /// The only vectors in these shapes are the norms' weights.
  [[nodiscard]] Tensor read(const TensorRequest& request) const override {
    if (request.shape.size() == 1) {
      return ones(request.shape[0]);
    }
    return random_matrix(request.shape[0], request.shape[1],
                         seed_ ^ std::hash<std::string>()(request.name));
  }

  [[nodiscard]] std::string locate(const std::string& name) const override {
    return concat("random tensor \"", name, '"');
  }

  [[nodiscard]] bool repeats_blocks() const override { return true; }

 private:
  const DecoderConfig& config_;
  std::uint64_t seed_;
};

DecoderConfig config_named(std::string_view name) {
  const auto* shape = std::ranges::find(kShapes, name, &NamedShape::name);
  require(shape != kShapes.end(), "unknown model shape \"", name, "\"; the shapes are ",
          comma_separated(random_model_names()));
  return read_decoder_config(Json::parse(shape->config, std::string(name)));
}

void check_no_adapter(const LoadOptions& options) {
  require(!options.adapter, "load: a random model takes no adapter");
}

}  // namespace

Tensor random_matrix(std::int64_t rows, std::int64_t columns, std::uint64_t seed) {
  // Rows are windows on one short pool, because drawing a billion numbers takes most of a minute.
  std::mt19937_64 engine(seed);
  const std::int64_t windows = 8 * rows;
  std::vector<float> values(windows + columns);
  std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(columns)));
  std::ranges::generate(values, [&] { return normal(engine); });
  const Tensor pool =
      convert(Tensor::view(values.data(), DType::f32, {std::ssize(values)}), kStoredType);

  Tensor matrix = Tensor::allocate(kStoredType, {rows, columns});
  const Matrix destination = as_matrix(matrix, "a random weight");
  std::uniform_int_distribution<std::int64_t> window(0, windows);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t first = window(engine);
    std::memcpy(destination.row(row), pool.slice(0, first, first + columns).data(),
                destination.row_bytes);
  }
  return matrix;
}

std::vector<std::string_view> random_model_names() {
  std::vector<std::string_view> names(kShapes.size());
  std::ranges::transform(kShapes, names.begin(), &NamedShape::name);
  return names;
}

Model make_random_model(std::string_view name, const LoadOptions& options, std::uint64_t seed) {
  check_no_adapter(options);
  const DecoderConfig config = config_named(name);
  const RandomWeights weights(config, seed);
  return build_model(plan_decoder(config, weights, options), weights, options);
}

ModelDescription describe_random_model(std::string_view name, const LoadOptions& options) {
  check_no_adapter(options);
  const DecoderConfig config = config_named(name);
  return describe(plan_decoder(config, RandomWeights(config, 0), options));
}

}  // namespace narrowgauge
