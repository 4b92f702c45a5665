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

  void linear(const std::string& module, std::int64_t outputs, std::int64_t inputs) {
    const Shape shape = transposed_ ? Shape{inputs, outputs} : Shape{outputs, inputs};
    add(module + ".weight",
        random_.tensor(dtype_, shape, 1 / std::sqrt(static_cast<float>(inputs))));
    bias(module, outputs);
  }

  void norm(const std::string& module) {
    std::vector<float> weights(kHidden);
    std::ranges::generate(weights, [this] { return random_.uniform(0.5F, 1.5F); });
    add(module + ".weight", tensor_of(dtype_, {kHidden}, weights));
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
