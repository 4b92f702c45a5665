#include "checkpoint/writers/companions.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <string_view>
#include <vector>

#include "checkpoint/json_document.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/readers/producers.h"
#include "checkpoint/writers/disk.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

constexpr auto kOutdatedFiles =
    std::to_array<std::string_view>({"config.json", "hf_quant_config.json", "quantize_config.json",
                                     "quant_config.json", "adapter_config.json"});
constexpr auto kCopiedExtensions =
    std::to_array<std::string_view>({".json", ".jinja", ".model", ".tiktoken", ".txt", ".py"});

bool is_outdated(const fs::path& path) {
  const std::string name = lower_case(path.filename());
  return std::ranges::count(kOutdatedFiles, name) > 0 || name.ends_with(".index.json");
}

/// Unlike a mapped file, it may be empty.
std::string bytes_of_file(const fs::path& path) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  check_disk(error, path, "read");
  std::string bytes(size, 0);
  std::ifstream file(path, std::ios::binary);
  require<CheckpointError>(file.read(bytes.data(), std::ssize(bytes)).good(), path.native(),
                           ": cannot be read");
  return bytes;
}

std::vector<nlohmann::json*> sections_of(nlohmann::json& config) {
  std::vector<nlohmann::json*> sections;
  for (nlohmann::json& member : config) {
    if (member.is_object()) {
      sections.push_back(&member);
    }
  }
  sections.push_back(&config);
  return sections;
}

std::string_view non_finite_name(double number) {
  if (std::isnan(number)) {
    return "NaN";
  }
  return number > 0 ? "Infinity" : "-Infinity";
}

void append_json(const nlohmann::json& value, const std::string& indent, std::string& text) {
  if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    text += non_finite_name(value.get<double>());
    return;
  }
  if (!value.is_structured() || value.empty()) {
    text += value.dump();
    return;
  }
  const std::string deeper = indent + "  ";
  char separator = value.is_object() ? '{' : '[';
  for (auto member = value.begin(); member != value.end(); ++member) {
    text += concat(separator, '\n', deeper);
    if (value.is_object()) {
      text += nlohmann::json(member.key()).dump() + ": ";
    }
    append_json(*member, deeper, text);
    separator = ',';
  }
  text += concat('\n', indent, value.is_object() ? '}' : ']');
}

}  // namespace

bool is_companion(const fs::path& path) {
  const std::string name = lower_case(path.filename());
  const bool is_notice = name.starts_with("license") || name.starts_with("notice");
  std::error_code error;
  return fs::is_regular_file(path, error) &&
         (is_notice || std::ranges::count(kCopiedExtensions, path.extension().native()) > 0);
}

void copy_companions(const fs::path& source, const Staging& staging) {
  for (const fs::path& path : entries_of(source)) {
    if (is_companion(path) && !is_outdated(path)) {
      staging.add_text(staging.files() / path.filename(), bytes_of_file(path));
    }
  }
}

nlohmann::json unquantized_config(const fs::path& source) {
  const fs::path path = source / "config.json";
  nlohmann::json config = parse_document(MappedFile(path).contents(), path).root;
  for (nlohmann::json* section : sections_of(config)) {
    section->erase("quantization_config");
    section->erase("compression_config");
  }
  return config;
}

void replace_setting(nlohmann::json& config, const std::string& key, const nlohmann::json& value) {
  for (nlohmann::json* section : sections_of(config)) {
    if (section->contains(key)) {
      (*section)[key] = value;
    }
  }
}

std::string json_text(const nlohmann::json& value) {
  std::string text;
  append_json(value, "", text);
  return text + '\n';
}

}  // namespace narrowgauge
