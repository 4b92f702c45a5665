#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "checkpoint/writers/staging.h"

// The files that go with a checkpoint's weights.
namespace narrowgauge {

/// Tokenizers, templates, licences, and the code that other loaders need for a custom architecture.
[[nodiscard]] bool is_companion(const std::filesystem::path& path);

/// All but those that describe the source's own weights.
void copy_companions(const std::filesystem::path& source, const Staging& staging);

/// The source's config.json, less its quantization.
[[nodiscard]] nlohmann::json unquantized_config(const std::filesystem::path& source);

/// Sets a key wherever the config or one of its sections, such as `text_config`, has it.
void replace_setting(nlohmann::json& config, const std::string& key, const nlohmann::json& value);

/// As Python writes it, with `Infinity` and `NaN`.
[[nodiscard]] std::string json_text(const nlohmann::json& value);

}  // namespace narrowgauge
