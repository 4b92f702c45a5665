#include <gmock/gmock.h>

#include <cmath>

#include "core/check.h"
#include "model/model_impl.h"
#include "model/tiny_checkpoint.h"
#include "support/data.h"
#include "support/devices.h"

namespace narrowgauge::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

const std::string kAttention = "model.layers.1.self_attn";

TinyCheckpoint with_attention_tensors(const NamedTensors& tensors) {
  TinyCheckpoint checkpoint = TinyCheckpoint::llama();
  for (const auto& [suffix, tensor] : tensors) {
    checkpoint.tensors.emplace(kAttention + suffix, tensor);
  }
  return checkpoint;
}

/// Without a warning about unused tensors.
std::vector<CacheLayer> cache_layers(const TinyCheckpoint& checkpoint, std::optional<DType> codes) {
  const Model model = checkpoint.load({.device = Device::cpu(), .cache_codes = codes});
  EXPECT_THAT(model.description().warnings, IsEmpty());
  return model.description().cache_layers;
}

TEST(CacheScales, AreKeptUnderEveryProducersNames) {
  const Tensor one = tensor_of(DType::f32, {}, {0.5});
  const Tensor per_head = tensor_of(DType::bf16, {2, 1, 1}, {2, 3});
  for (const auto& [keys, values] :
       {std::pair(".k_scale", ".v_scale"), std::pair(".k_proj.k_scale", ".v_proj.v_scale"),
        std::pair(".k_proj.output_scale", ".v_proj.output_scale")}) {
    const std::vector layers =
        cache_layers(with_attention_tensors({{keys, one}, {values, per_head}}), DType::e4m3);
    EXPECT_THAT(layers[0].key_scales, IsEmpty());
    EXPECT_THAT(layers[1].key_scales, ElementsAre(0.5));
    EXPECT_THAT(layers[1].value_scales, ElementsAre(2, 3));
  }
  const std::vector layers =
      cache_layers(with_attention_tensors({{".kv_scale", one}}), DType::e4m3);
  EXPECT_THAT(layers[1].value_scales, ElementsAre(0.5));
}

TEST(CacheScales, ServeOnlyTheCodesThatTheyWereCalibratedFor) {
  TinyCheckpoint checkpoint =
      with_attention_tensors({{".kv_scale", tensor_of(DType::f32, {}, {2})}});
  const std::vector<std::pair<std::string, std::optional<DType>>> declarations = {
      {R"("FP8")", DType::e4m3},
      {R"("INT8")", DType::i8},
      {R"("NVFP4")", std::nullopt},
      {R"({"type": "int", "num_bits": 8, "symmetric": false})", std::nullopt}};
  for (const auto& [declared, calibrated] : declarations) {
    checkpoint.config["quantization_config"] =
        concat(R"({"quant_method": "modelopt", "kv_cache_quant_algo": )", declared, '}');
    EXPECT_EQ(cache_layers(checkpoint, std::nullopt)[1].codes, std::nullopt);
    for (const DType codes : {DType::i8, DType::e4m3}) {
      const CacheLayer layer = cache_layers(checkpoint, codes)[1];
      EXPECT_EQ(layer.codes, codes);
      EXPECT_EQ(layer.key_scales.size(), codes == calibrated ? 1U : 0U) << declared;
    }
  }
}

TEST(CacheScales, MustBePositiveAndComeInPairs) {
  const auto load = [](const Shape& shape, const std::vector<float>& values) {
    return with_attention_tensors({{".k_scale", tensor_of(DType::f32, shape, values)}}).load();
  };
  EXPECT_REJECTED(load({}, {1}), "model.safetensors", "v_scale\" is missing");
  EXPECT_REJECTED(load({1}, {0}), "k_scale", "positive");
  EXPECT_REJECTED(load({1}, {NAN}), "k_scale", "finite");
  EXPECT_REJECTED(load({3}, {1, 1, 1}), "k_scale", "2 heads");
}

class StoredFormats : public DeviceTest {};

TEST_P(StoredFormats, PartsKeptApartAndATiedTableAllocateNothingOncePrepared) {
  TinyCheckpoint checkpoint = TinyCheckpoint::llama();
  checkpoint.config["tie_word_embeddings"] = "true";
  checkpoint.tensors.erase("lm_head.weight");
  checkpoint.config["quantization_config"] = R"({"quant_algo": "W8A8_SQ_PER_CHANNEL"})";
  for (const std::string& module :
       {kAttention + ".k_proj", std::string("model.layers.1.mlp.up_proj")}) {
    Tensor& weight = checkpoint.tensors.at(module + ".weight");
    const QuantizedWeight quantized = quantize(weight, Scheme::named("w8a16"));
    weight = quantized.codes();
    checkpoint.tensors.emplace(module + ".weight_scale", quantized.scales().value());
    checkpoint.tensors.emplace(module + ".input_scale", tensor_of(DType::f32, {}, {0.05F}));
  }
  const Model model = checkpoint.load({.device = GetParam()});

  CountingContext counting(GetParam());
  const Tensor logits = counting.context.allocate(DType::f32, {1, TinyCheckpoint::kVocabulary});
  KvCache cache = model.make_cache({.tokens = 100});
  model.prepare(counting.context, cache, {.tokens = 40});
  const int prepared = counting.allocations;
  for (const std::int64_t count : {1, 40, 7}) {
    const Tokens tokens = random_tokens(count);
    model.step(counting.context, {.sequences = {{0, tokens}}}, cache, logits);
  }
  counting.context.synchronize();
  EXPECT_EQ(counting.allocations, prepared);
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(StoredFormats);

}  // namespace
}  // namespace narrowgauge::test
