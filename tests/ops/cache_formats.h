#pragma once

#include <array>
#include <string>

#include "core/check.h"
#include "ops/cases.h"

// What the tables of `CacheAppend` and of `Attend` share.
namespace narrowgauge::test {

/// Both kinds of codes under both kinds of scale.
inline constexpr std::array kCodedFormats = {
    CacheFormat{.page_tokens = 16, .codes = DType::i8},
    CacheFormat{.page_tokens = 64, .codes = DType::i8, .token_scales = true},
    CacheFormat{.page_tokens = 64, .codes = DType::e4m3},
    CacheFormat{.page_tokens = 16, .codes = DType::e4m3, .token_scales = true},
};

/// Of DeepSeek's latent attention.
[[nodiscard]] constexpr Heads latent_heads(std::int64_t query) {
  return {.query = query, .key_value = 1, .size = 576, .narrow_values = 512};
}

[[nodiscard]] constexpr CacheFormat as_latent(CacheFormat format) {
  format.latent = true;
  return format;
}

/// Its part of a case's name, which is empty for a plain cache.
[[nodiscard]] inline std::string format_label(const CacheFormat& format) {
  std::string label = format.latent ? "latent " : "";
  if (format.codes) {
    label += concat(*format.codes, format.token_scales ? " token_scales" : " static_scales");
  }
  return label;
}

[[nodiscard]] constexpr float largest_code(DType codes) {
  return codes == DType::i8 ? 127 : 448;
}

}  // namespace narrowgauge::test
