#include "model/tiny_checkpoint.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "layers/context_impl.h"
#include "support/data.h"

namespace narrowgauge::test {
namespace {

constexpr int kLayers = 2;
constexpr std::int64_t kHidden = TinyCheckpoint::kHidden;
constexpr std::int64_t kInner = 200;

class TensorMaker {
 public:
  TensorMaker(DType dtype, bool transposed) : dtype_(dtype), transposed_(transposed) {}

  void table(const std::string& module, std::int64_t rows) {
    add(module + ".weight", random_.tensor(dtype_, {rows, kHidden}, 0.5F));
  }

  void matrix(const std::string& module, std::int64_t outputs, std::int64_t inputs) {
    const Shape shape = transposed_ ? Shape{inputs, outputs} : Shape{outputs, inputs};
    add(module + ".weight",
        random_.tensor(dtype_, shape, 1 / std::sqrt(static_cast<float>(inputs))));
  }

  void linear(const std::string& module, std::int64_t outputs, std::int64_t inputs) {
    matrix(module, outputs, inputs);
    bias(module, outputs);
  }

  void gated_mlp(const std::string& parent, std::int64_t size) {
    matrix(parent + "gate_proj", size, kHidden);
    matrix(parent + "up_proj", size, kHidden);
    matrix(parent + "down_proj", kHidden, size);
  }

  void norm(const std::string& module, std::int64_t size = kHidden) {
    std::vector<float> weights(size);
    std::ranges::generate(weights, [this] { return random_.uniform(0.5F, 1.5F); });
    add(module + ".weight", tensor_of(dtype_, {size}, weights));
  }

  void bias(const std::string& module, std::int64_t size) {
    add(module + ".bias", random_.tensor(dtype_, {size}, 0.2F));
  }

  [[nodiscard]] const NamedTensors& tensors() const { return tensors_; }

 private:
  void add(const std::string& name, const Tensor& tensor) { tensors_.emplace(name, tensor); }

  DType dtype_;
  bool transposed_;
  Random random_{7};
  NamedTensors tensors_;
};

std::string json_object(const std::map<std::string, std::string>& members) {
  std::vector<std::string> texts;
  for (const auto& [key, value] : members) {
    texts.push_back(concat('"', key, "\": ", value));
  }
  return concat('{', comma_separated(texts), '}');
}

}  // namespace

TinyCheckpoint TinyCheckpoint::llama() {
  constexpr std::int64_t kHeadSize = 16;
  TensorMaker maker(DType::bf16, /*transposed=*/false);
  maker.table("model.embed_tokens", kVocabulary);
  maker.table("lm_head", kVocabulary);
  maker.norm("model.norm");
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = concat("model.layers.", layer, '.');
    maker.norm(block + "input_layernorm");
    maker.linear(block + "self_attn.q_proj", 6 * kHeadSize, kHidden);
    maker.linear(block + "self_attn.k_proj", 2 * kHeadSize, kHidden);
    maker.linear(block + "self_attn.v_proj", 2 * kHeadSize, kHidden);
    maker.linear(block + "self_attn.o_proj", kHidden, 6 * kHeadSize);
    maker.norm(block + "post_attention_layernorm");
    maker.linear(block + "mlp.gate_proj", kInner, kHidden);
    maker.linear(block + "mlp.up_proj", kInner, kHidden);
    maker.linear(block + "mlp.down_proj", kHidden, kInner);
  }
  return {
      .config = {{"model_type", "\"llama\""},
                 {"num_hidden_layers", concat(kLayers)},
                 {"hidden_size", concat(kHidden)},
                 {"intermediate_size", concat(kInner)},
                 {"num_attention_heads", "6"},
                 {"num_key_value_heads", "2"},
                 {"head_dim", concat(kHeadSize)},
                 {"vocab_size", concat(kVocabulary)},
                 {"max_position_embeddings", concat(kContext)},
                 {"attention_bias", "true"},
                 {"mlp_bias", "true"}},
      .tensors = maker.tensors(),
  };
}

TinyCheckpoint TinyCheckpoint::windowed() {
  TinyCheckpoint checkpoint = llama();
  checkpoint.config["model_type"] = "\"qwen2\"";
  checkpoint.config["mlp_bias"] = "false";
  checkpoint.config["use_sliding_window"] = "true";
  checkpoint.config["max_window_layers"] = "1";
  checkpoint.config["sliding_window"] = "21";
  return checkpoint;
}

TinyCheckpoint TinyCheckpoint::deepseek() {
  constexpr std::int64_t kHeads = 3;
  constexpr std::int64_t kQueryRank = 40;
  constexpr std::int64_t kRank = 32;
  constexpr std::int64_t kOwn = 12;
  constexpr std::int64_t kShared = 16;
  constexpr std::int64_t kValue = 20;
  constexpr std::int64_t kExperts = 5;
  constexpr std::int64_t kExpertSize = 48;
  TensorMaker maker(DType::bf16, /*transposed=*/false);
  maker.table("model.embed_tokens", kVocabulary);
  maker.table("lm_head", kVocabulary);
  maker.norm("model.norm");
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = concat("model.layers.", layer, '.');
    maker.norm(block + "input_layernorm");
    maker.matrix(block + "self_attn.q_a_proj", kQueryRank, kHidden);
    maker.norm(block + "self_attn.q_a_layernorm", kQueryRank);
    maker.matrix(block + "self_attn.q_b_proj", kHeads * (kOwn + kShared), kQueryRank);
    maker.matrix(block + "self_attn.kv_a_proj_with_mqa", kRank + kShared, kHidden);
    maker.norm(block + "self_attn.kv_a_layernorm", kRank);
    maker.matrix(block + "self_attn.kv_b_proj", kHeads * (kOwn + kValue), kRank);
    maker.matrix(block + "self_attn.o_proj", kHidden, kHeads * kValue);
    maker.norm(block + "post_attention_layernorm");
  }
  maker.gated_mlp("model.layers.0.mlp.", kInner);
  maker.matrix("model.layers.1.mlp.gate", kExperts, kHidden);
  maker.gated_mlp("model.layers.1.mlp.shared_experts.", kExpertSize);
  for (std::int64_t expert = 0; expert < kExperts; ++expert) {
    maker.gated_mlp(concat("model.layers.1.mlp.experts.", expert, '.'), kExpertSize);
  }
  return {
      .config = {{"model_type", "\"deepseek_v2\""},
                 {"num_hidden_layers", concat(kLayers)},
                 {"hidden_size", concat(kHidden)},
                 {"intermediate_size", concat(kInner)},
                 {"num_attention_heads", concat(kHeads)},
                 {"q_lora_rank", concat(kQueryRank)},
                 {"kv_lora_rank", concat(kRank)},
                 {"qk_nope_head_dim", concat(kOwn)},
                 {"qk_rope_head_dim", concat(kShared)},
                 {"v_head_dim", concat(kValue)},
                 {"first_k_dense_replace", "1"},
                 {"n_routed_experts", concat(kExperts)},
                 {"num_experts_per_tok", "2"},
                 {"n_shared_experts", "1"},
                 {"moe_intermediate_size", concat(kExpertSize)},
                 {"vocab_size", concat(kVocabulary)},
                 {"max_position_embeddings", concat(kContext)}},
      .tensors = maker.tensors(),
  };
}

TinyCheckpoint TinyCheckpoint::gpt2() {
  TensorMaker maker(DType::f32, /*transposed=*/true);
  const auto layer_norm = [&maker](const std::string& module) {
    maker.norm(module);
    maker.bias(module, kHidden);
  };
  maker.table("transformer.wte", kVocabulary);
  maker.table("transformer.wpe", kContext);
  layer_norm("transformer.ln_f");
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = concat("transformer.h.", layer, '.');
    layer_norm(block + "ln_1");
    maker.linear(block + "attn.c_attn", 3 * kHidden, kHidden);
    maker.linear(block + "attn.c_proj", kHidden, kHidden);
    layer_norm(block + "ln_2");
    maker.linear(block + "mlp.c_fc", kInner, kHidden);
    maker.linear(block + "mlp.c_proj", kHidden, kInner);
  }
  return {
      .config = {{"model_type", "\"gpt2\""},
                 {"n_layer", concat(kLayers)},
                 {"n_embd", concat(kHidden)},
                 {"n_inner", concat(kInner)},
                 {"n_head", "3"},
                 {"vocab_size", concat(kVocabulary)},
                 {"n_positions", concat(kContext)}},
      .tensors = maker.tensors(),
  };
}

void TinyCheckpoint::write(const TemporaryFolder& folder, int shards) const {
  folder.write("config.json", json_object(config));
  if (shards == 1) {
    folder.write("model.safetensors", safetensors(tensors));
    return;
  }

  std::map<std::string, NamedTensors> files;
  std::map<std::string, std::string> weight_map;
  for (const auto& [name, tensor] : tensors) {
    const std::string file = concat("model-", weight_map.size() % shards, ".safetensors");
    files[file].emplace(name, tensor);
    weight_map[name] = concat('"', file, '"');
  }
  int misalignment = 0;
  for (const auto& [file, contents] : files) {
    folder.write(file, safetensors(contents, misalignment++));
  }
  folder.write("model.safetensors.index.json",
               json_object({{"weight_map", json_object(weight_map)}}));
}

Model TinyCheckpoint::load(const LoadOptions& options) const {
  const TemporaryFolder folder;
  write(folder);
  return load_model(folder.path(), options);
}

CountingContext::CountingContext(Device device)
    : context(device, {.allocator = [this, device](std::size_t size) {
                ++allocations;
                bytes += static_cast<std::int64_t>(size);
                return runtime_of(device).allocate(static_cast<std::int64_t>(size));
              }}) {}

Tokens random_tokens(std::int64_t count, std::uint64_t seed) {
  return Random(seed).indices(count, TinyCheckpoint::kVocabulary);
}

Tensor logits_of(const Model& model, const Tokens& tokens) {
  Context context(model.device());
  return model.logits(context, tokens);
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  require(actual.shape() == expected.shape(), actual.shape(), " is not ", expected.shape());
  const std::vector<float> ours = values_of(actual);
  const std::vector<float> theirs = values_of(expected);
  const std::size_t columns = expected.shape().back();
  double worst = 0;
  for (std::size_t row = 0; row < ours.size(); row += columns) {
    double difference = 0;
    double length = 0;
    for (std::size_t index = row; index < row + columns; ++index) {
      difference += std::pow(ours[index] - theirs[index], 2);
      length += std::pow(theirs[index], 2);
    }
    const double error = std::sqrt(difference / length);
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

}  // namespace narrowgauge::test
