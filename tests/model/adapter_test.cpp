#include <cstdint>
#include <span>
#include <string>

#include "model/tiny_checkpoint.h"
#include "support/data.h"
#include "support/devices.h"

// The values are compared with peft in tests/python/test_adapted_models.py.
namespace narrowgauge::test {
namespace {

constexpr std::int64_t kRank = 3;

/// For each matrix of the last block and the head, so that the first block stands for no other.
void write_dora(const TinyCheckpoint& base, bool transposed, const TemporaryFolder& folder) {
  Random random(1);
  NamedTensors tensors;
  for (const auto& [name, weight] : base.tensors) {
    const bool is_target = name.find(".1.") != std::string::npos || name == "lm_head.weight";
    if (is_target && weight.shape().size() == 2) {
      const Shape shape = (transposed ? weight.transposed() : weight).shape();
      const std::string module = "base_model.model." + name.substr(0, name.rfind('.'));
      tensors.emplace(module + ".lora_A.weight", random.tensor(DType::f32, {kRank, shape[1]}));
      tensors.emplace(module + ".lora_B.weight", random.tensor(DType::f32, {shape[0], kRank}));
      tensors.emplace(module + ".lora_magnitude_vector", random.tensor(DType::f32, {shape[0]}));
    }
  }
  folder.write("adapter_config.json", R"({"peft_type": "LORA", "r": 3, "use_dora": true})");
  folder.write("adapter_model.safetensors", safetensors(tensors));
}

using AdaptedModel = DeviceTest;

TEST_P(AdaptedModel, TakesNoMemoryAfterPrepare) {
  constexpr std::int64_t kTokens = 20;
  const Tokens tokens = random_tokens(kTokens);
  const auto some = [&tokens](std::size_t count) { return std::span(tokens).first(count); };

  for (const bool is_gpt2 : {false, true}) {
    const TinyCheckpoint base = is_gpt2 ? TinyCheckpoint::gpt2() : TinyCheckpoint::llama();
    const TemporaryFolder adapter;
    write_dora(base, is_gpt2, adapter);
    const Model model = base.load({.device = GetParam(), .adapter = adapter.path()});
    CountingContext counting(GetParam());
    Context& context = counting.context;
    const Tensor logits = context.allocate(DType::f32, {kTokens, TinyCheckpoint::kVocabulary});
    KvCache cache = model.make_cache({.tokens = 200, .sequences = 2});
    model.prepare(context, cache, {.tokens = kTokens, .logits = LogitRows::all});
    const int prepared = counting.allocations;

    model.step(context, {.sequences = {{0, some(1)}, {1, some(9)}}}, cache, logits.slice(0, 0, 2));
    model.step(context, {.sequences = {{0, tokens}}, .logits = LogitRows::all}, cache, logits);
    context.synchronize();
    EXPECT_EQ(counting.allocations, prepared) << model.description().architecture;
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(AdaptedModel);

}  // namespace
}  // namespace narrowgauge::test
