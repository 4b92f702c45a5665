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

TEST(CacheScales, AreKeptUnderEveryProducersNames) {
  const Tensor one = tensor_of(DType::f32, {}, {0.5});
  const Tensor per_head = tensor_of(DType::bf16, {2, 1, 1}, {2, 3});
  for (const auto& [keys, values] :
       {std::pair(".k_scale", ".v_scale"), std::pair(".k_proj.k_scale", ".v_proj.v_scale"),
        std::pair(".k_proj.output_scale", ".v_proj.output_scale")}) {
    const Model model = with_attention_tensors({{keys, one}, {values, per_head}}).load();
    EXPECT_THAT(model.description().warnings, IsEmpty());
    EXPECT_THAT(model.impl().blocks[0].cache_scales.keys, IsEmpty());
    EXPECT_THAT(model.impl().blocks[1].cache_scales.keys, ElementsAre(0.5));
    EXPECT_THAT(model.impl().blocks[1].cache_scales.values, ElementsAre(2, 3));
  }
  const Model model = with_attention_tensors({{".kv_scale", one}}).load();
  EXPECT_THAT(model.impl().blocks[1].cache_scales.values, ElementsAre(0.5));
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
