#include <gmock/gmock.h>

#include <cmath>

#include "core/check.h"
#include "formats/numbers.h"
#include "model/random_model.h"
#include "model/tiny_checkpoint.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

testing::AssertionResult same_logits(const Model& first, const Model& second) {
  return all_equal(logits_of(first, random_tokens(9)), logits_of(second, random_tokens(9)));
}

Model load_with(TinyCheckpoint checkpoint, const std::string& key, const std::string& value) {
  checkpoint.config[key] = value;
  return checkpoint.load();
}

TEST(Load, UnalignedShardsEqualOneFile) {
  for (const TinyCheckpoint& checkpoint : {TinyCheckpoint::llama(), TinyCheckpoint::gpt2()}) {
    const TemporaryFolder folder;
    checkpoint.write(folder, 3);
    for (const char* scheme : {"none", "w4a16"}) {
      const LoadOptions options = {.device = Device::cpu(), .scheme = Scheme::named(scheme)};
      EXPECT_TRUE(same_logits(load_model(folder.path(), options), checkpoint.load(options)));
    }
  }
}

TEST(Load, FindsTensorsWithoutTheirPrefix) {
  const TinyCheckpoint prefixed = TinyCheckpoint::gpt2();
  TinyCheckpoint bare = {.config = prefixed.config, .tensors = {}};
  for (const auto& [name, tensor] : prefixed.tensors) {
    bare.tensors.emplace(name.substr(name.find('.') + 1), tensor);
  }
  EXPECT_TRUE(same_logits(bare.load(), prefixed.load()));
}

TEST(Load, FindsTiedEmbeddingsUnderEitherName) {
  TinyCheckpoint both = TinyCheckpoint::llama();
  both.tensors.at("lm_head.weight") = both.tensors.at("model.embed_tokens.weight");
  for (const char* absent : {"lm_head.weight", "model.embed_tokens.weight"}) {
    TinyCheckpoint one = both;
    one.tensors.erase(absent);
    EXPECT_TRUE(same_logits(load_with(one, "tie_word_embeddings", "true"), both.load()));
    EXPECT_REJECTED(one.load(), absent, "is missing");
  }
}

TEST(Load, KeepsEveryBitOfMixedFloatTypes) {
  TinyCheckpoint mixed = TinyCheckpoint::llama();
  mixed.tensors.at("model.layers.1.self_attn.k_proj.weight") =
      Random(1).tensor(DType::f32, {32, TinyCheckpoint::kHidden}, 0.1F);
  TinyCheckpoint wide = mixed;
  for (auto& [name, tensor] : wide.tensors) {
    tensor = convert(tensor, DType::f32);
  }
  const LoadOptions options = {.device = Device::reference()};
  EXPECT_TRUE(same_logits(mixed.load(options), wide.load(options)));
}

TEST(Load, WarnsOfSurplusTensorsButNotOfBuffers) {
  TinyCheckpoint checkpoint = TinyCheckpoint::gpt2();
  const Tensor filler = tensor_of(DType::f32, {1}, {0});
  checkpoint.tensors.emplace("transformer.h.0.attn.bias", filler);
  checkpoint.tensors.emplace("transformer.h.0.attn.masked_bias", filler);
  checkpoint.tensors.emplace("score.weight", filler);
  EXPECT_THAT(checkpoint.load().description().warnings, ElementsAre(HasSubstr("score.weight")));
}

TEST(Load, NamesAnyTensorThatIsNotFinite) {
  for (const auto& [name, sound] : TinyCheckpoint::gpt2().tensors) {
    TinyCheckpoint checkpoint = TinyCheckpoint::gpt2();
    static_cast<float*>(checkpoint.tensors.at(name).data())[5] = NAN;
    EXPECT_REJECTED(checkpoint.load(), "model.safetensors", name, "finite");
  }
}

TEST(Load, RejectsSettingsThatItCannotHonour) {
  const TinyCheckpoint llama = TinyCheckpoint::llama();
  EXPECT_REJECTED(load_with(llama, "model_type", "\"mamba\""), "config.json", "mamba",
                  "llama, mistral");
  EXPECT_REJECTED(load_with(llama, "hidden_act", "\"mish\""), "hidden_act", "mish");
  EXPECT_REJECTED(load_with(llama, "rope_scaling", R"({"type": "mrope"})"), "mrope", "llama3");
  EXPECT_REJECTED(load_with(llama, "rope_parameters", R"({"rope_type": "linear"})"),
                  "rope_parameters.factor");
  EXPECT_REJECTED(load_with(llama, "partial_rotary_factor", "0.5"), "partial_rotary_factor");
  EXPECT_REJECTED(load_with(llama, "num_key_value_heads", "4"), "divide the 6 attention heads");
  EXPECT_REJECTED(load_with(llama, "head_dim", "15"), "head_dim", "even");
  EXPECT_REJECTED(load_with(llama, "head_dim", "512"), "head_dim", "to 256");
  EXPECT_REJECTED(load_with(llama, "hidden_size", "1000000000000"), "hidden_size");
  EXPECT_REJECTED(load_with(TinyCheckpoint::gpt2(), "n_head", "5"), "n_embd", "5 heads");
}

TEST(Load, RejectsAttentionThatIsNotCausal) {
  for (const TinyCheckpoint& checkpoint : {TinyCheckpoint::llama(), TinyCheckpoint::gpt2()}) {
    EXPECT_REJECTED(load_with(checkpoint, "is_causal", "false"), "is_causal", "be true");
    EXPECT_TRUE(same_logits(load_with(checkpoint, "is_causal", "true"), checkpoint.load()));
  }
}

TEST(Load, RejectsAliasesThatDisagree) {
  const TinyCheckpoint gpt2 = TinyCheckpoint::gpt2();
  for (const auto& names :
       {std::pair("hidden_size", "n_embd"), std::pair("num_attention_heads", "n_head"),
        std::pair("num_hidden_layers", "n_layer"),
        std::pair("max_position_embeddings", "n_positions")}) {
    const char* const alias = names.first;
    const char* const key = names.second;
    EXPECT_REJECTED(load_with(gpt2, alias, "1"), alias, key);
    EXPECT_TRUE(same_logits(load_with(gpt2, alias, gpt2.config.at(key)), gpt2.load()));
  }
}

TEST(Load, RejectsAConfigThatContradictsTheTensors) {
  const TinyCheckpoint llama = TinyCheckpoint::llama();
  EXPECT_REJECTED(load_with(llama, "num_hidden_layers", "3"), "model.layers.2.", "is missing");
  EXPECT_REJECTED(load_with(llama, "intermediate_size", "64"), "gate_proj", "[200, 72]",
                  "[64, 72]");
}

TEST(Load, ReadsRopeInTheOldAndTheNewSpelling) {
  const TinyCheckpoint plain = TinyCheckpoint::llama();
  TinyCheckpoint old = plain;
  old.config["rope_theta"] = "500";
  old.config["rope_scaling"] = R"({"type": "linear", "factor": 4})";
  const Model current = load_with(plain, "rope_parameters",
                                  R"({"rope_type": "linear", "factor": 4, "rope_theta": 500})");
  EXPECT_TRUE(same_logits(old.load(), current));
  EXPECT_FALSE(same_logits(plain.load(), current));
}

TEST(Load, RefusesBadOptions) {
  const TinyCheckpoint checkpoint = TinyCheckpoint::llama();
  EXPECT_REFUSED(checkpoint.load({.dtype = DType::i8}), "dtype must be");
  EXPECT_REFUSED(checkpoint.load({.max_context = 0}), "max_context");
  EXPECT_REFUSED(checkpoint.load({.max_context = TinyCheckpoint::kContext + 1}), "limit of 4400");
  EXPECT_REFUSED(checkpoint.load({.threads = -1}), "threads");
  EXPECT_REFUSED(checkpoint.load({.threads = 1025}), "0 to 1024");
  EXPECT_THROW(std::ignore = checkpoint.load({.device = Device::cuda(99)}), DeviceError);
}

TEST(Load, SaysWhyItChoseADevice) {
  EXPECT_THAT(TinyCheckpoint::llama().load({}).description().device_reason,
              testing::ContainsRegex("no GPU can be used|MiB free"));
  EXPECT_EQ(TinyCheckpoint::llama().load().description().device_reason, "");
}

TEST(Load, ReportsProgressUpToItsTotal) {
  std::vector<std::pair<std::int64_t, std::int64_t>> reports;
  std::ignore = TinyCheckpoint::llama().load({
      .device = Device::cpu(),
      .progress = [&](std::int64_t done, std::int64_t total) { reports.emplace_back(done, total); },
  });
  EXPECT_THAT(reports,
              ElementsAre(std::pair(1, 4), std::pair(2, 4), std::pair(3, 4), std::pair(4, 4)));
}

TEST(Describe, NeedsNeitherValuesNorTheDevice) {
  const TinyCheckpoint checkpoint = TinyCheckpoint::llama();
  const TemporaryFolder folder;
  checkpoint.write(folder);
  const ModelDescription model =
      describe_model(folder.path(), {.device = Device::cuda(99), .scheme = Scheme::named("w4a16")});

  std::int64_t parameters = 0;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    parameters += tensor.elements();
  }
  EXPECT_EQ(model.parameters, parameters);
  EXPECT_EQ(model.dtype, DType::bf16);
  EXPECT_EQ(model.cache_bytes_per_token, 2 * 2 * 32 * 2);

  std::vector<std::string> rows;
  for (const ProjectionDescription& projection : model.projections) {
    rows.push_back(concat(projection.count, ' ', projection.name, ' ', projection.out_features, 'x',
                          projection.in_features, ' ', projection.scheme.name()));
    EXPECT_NE(projection.explain(1, Hardware::named("h100")).kernel, "");
  }
  EXPECT_THAT(rows,
              ElementsAre("2 qkv 160x72 w4a16", "2 output 72x96 w4a16", "2 gate_up 400x72 w4a16",
                          "2 down 72x200 w4a16", "1 head 101x72 none"));
}

TEST(Describe, WarnsOfFloat32OnAGpuUnlessItWasAskedFor) {
  const TemporaryFolder folder;
  TinyCheckpoint::gpt2().write(folder);
  const auto warnings = [&](const LoadOptions& options) {
    return describe_model(folder.path(), options).warnings;
  };
  EXPECT_THAT(warnings({.device = Device::cuda()}), ElementsAre(HasSubstr("dtype bfloat16")));
  EXPECT_THAT(warnings({.device = Device::cuda(), .dtype = DType::f32}), ElementsAre());
  EXPECT_THAT(warnings({.device = Device::cpu()}), ElementsAre());
}

TEST(RandomModel, HasTheRealShapeAndSaneLogits) {
  const Model model = make_random_model("smollm2-135m", {.device = Device::cpu()});
  EXPECT_EQ(model.description().parameters, 134'515'008);

  double squares = 0;
  const std::vector<float> logits = values_of(logits_of(model, {1, 2, 3}));
  for (const float logit : logits) {
    squares += logit * logit;
  }
  EXPECT_NEAR(squares / static_cast<double>(logits.size()), 1, 0.1);
  EXPECT_REFUSED(make_random_model("llama-9"), "llama-3.1-8b");
}

TEST(RandomModel, ThoseWithExpertsHaveThePublishedSizes) {
  const LoadOptions options = {.device = Device::cpu()};
  EXPECT_EQ(describe_random_model("qwen3-30b-a3b", options).parameters, 30'532'122'624);
  EXPECT_EQ(describe_random_model("deepseek-v2-lite", options).parameters, 15'706'484'224);
}

}  // namespace
}  // namespace narrowgauge::test
