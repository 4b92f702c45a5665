#include "model/decoder_config.h"

#include "model/families/families.h"
#include "model/families/settings.h"

namespace narrowgauge {
namespace {

using Family = families::Named<DecoderConfig (*)(const Json&)>;

Family family_of(const Json& config) {
  static constexpr auto kFamilies = std::to_array<Family>({
      {"llama", families::read_llama},
      {"mistral", families::read_mistral},
      {"ministral", families::read_mistral},
      {"mixtral", families::read_mixtral},
      {"qwen2", families::read_qwen2},
      {"qwen2_moe", families::read_qwen2_moe},
      {"qwen3", families::read_qwen3},
      {"qwen3_moe", families::read_qwen3_moe},
      {"deepseek_v2", families::read_deepseek_v2},
      {"deepseek_v3", families::read_deepseek_v3},
      {"phi3", families::read_phi3},
      {"gemma2", families::read_gemma2},
      {"gemma3_text", families::read_gemma3_text},
      {"gemma3", families::read_gemma3},
      {"gpt2", families::read_gpt2},
      {"gpt_oss", families::read_gpt_oss},
  });
  return families::look_up(kFamilies, config["model_type"]);
}

}  // namespace

DecoderConfig read_decoder_config(const Json& config) {
  const Family family = family_of(config);
  for (const Json& causal : {config["is_causal"], config["text_config"]["is_causal"]}) {
    causal.expect(causal.boolean(true), "be true");
  }
  DecoderConfig decoder = family.value(config);
  decoder.family = family.name;
  return decoder;
}

}  // namespace narrowgauge
