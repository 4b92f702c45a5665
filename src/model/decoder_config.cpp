#include "model/decoder_config.h"

#include "model/families/families.h"
#include "model/families/settings.h"

namespace narrowgauge {

DecoderConfig read_decoder_config(const Json& config) {
  using namespace families;
  static constexpr auto kFamilies = std::to_array<Named<DecoderConfig (*)(const Json&)>>({
      {"llama", read_llama},
      {"mistral", read_mistral},
      {"ministral", read_mistral},
      {"qwen2", read_qwen2},
      {"qwen3", read_qwen3},
      {"phi3", read_phi3},
      {"gemma2", read_gemma2},
      {"gemma3_text", read_gemma3_text},
      {"gemma3", read_gemma3},
      {"gpt2", read_gpt2},
  });
  const auto& family = look_up(kFamilies, config["model_type"]);
  for (const Json& causal : {config["is_causal"], config["text_config"]["is_causal"]}) {
    causal.expect(causal.boolean(true), "be true");
  }
  DecoderConfig decoder = family.value(config);
  decoder.family = family.name;
  return decoder;
}

}  // namespace narrowgauge
