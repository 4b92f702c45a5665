#pragma once

#include "model/decoder_config.h"

// Each function gives config.json the meaning, and the defaults, that transformers gives it.
namespace narrowgauge::families {

[[nodiscard]] DecoderConfig read_llama(const Json& config);
[[nodiscard]] DecoderConfig read_mistral(const Json& config);
[[nodiscard]] DecoderConfig read_qwen2(const Json& config);
[[nodiscard]] DecoderConfig read_qwen3(const Json& config);
[[nodiscard]] DecoderConfig read_phi3(const Json& config);
[[nodiscard]] DecoderConfig read_gemma2(const Json& config);
[[nodiscard]] DecoderConfig read_gemma3_text(const Json& config);
/// The text model of a checkpoint that also sees images.
[[nodiscard]] DecoderConfig read_gemma3(const Json& config);
[[nodiscard]] DecoderConfig read_gpt2(const Json& config);

// Mixtures of experts.
[[nodiscard]] DecoderConfig read_mixtral(const Json& config);
[[nodiscard]] DecoderConfig read_qwen2_moe(const Json& config);
[[nodiscard]] DecoderConfig read_qwen3_moe(const Json& config);
[[nodiscard]] DecoderConfig read_deepseek_v2(const Json& config);
[[nodiscard]] DecoderConfig read_deepseek_v3(const Json& config);
[[nodiscard]] DecoderConfig read_gpt_oss(const Json& config);

}  // namespace narrowgauge::families
