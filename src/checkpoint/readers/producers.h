#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/module_list.h"
#include "checkpoint/readers/reader.h"
#include "core/check.h"
#include "formats/blocks.h"

// The readers, and the words that they share.
namespace narrowgauge {

/// Where a folder declares its quantization.
struct Declaration {
  Json settings;
  /// All of config.json, or an empty object.
  Json config;
  std::filesystem::path folder;

  /// GPTQModel's own copy of the settings, which it trusts before config.json. Empty if absent.
  [[nodiscard]] Json side_settings() const;
};

/// Throws if GPTQModel would do more to a module than multiply by its weight.
void refuse_extra_steps(const Declaration& declaration);

[[nodiscard]] std::unique_ptr<const Reader> gptq_reader(const Declaration& declaration);
[[nodiscard]] std::unique_ptr<const Reader> awq_reader(const Declaration& declaration);
[[nodiscard]] std::unique_ptr<const Reader> compressed_tensors_reader(
    const Declaration& declaration);
[[nodiscard]] std::unique_ptr<const Reader> modelopt_reader(const Declaration& declaration);
[[nodiscard]] std::unique_ptr<const Reader> fp8_reader(const Declaration& declaration);
[[nodiscard]] std::unique_ptr<const Reader> fbgemm_fp8_reader(const Declaration& declaration);
[[nodiscard]] std::unique_ptr<const Reader> mxfp4_reader(const Declaration& declaration);
[[nodiscard]] std::unique_ptr<const Reader> qserve_reader();

constexpr Quantization kInt8PerToken = {.element = DType::i8};
constexpr Quantization kFp8PerToken = {.element = DType::e4m3};
constexpr Quantization kFp8PerTensor = {.element = DType::e4m3, .block = kPerTensor};

constexpr std::string_view kStaticActivations = "static activations";

[[nodiscard]] bool is_empty(const Json& object);

[[nodiscard]] std::string lower_case(std::string text);

/// "a, b, c"
template <class Table, class Row>
[[nodiscard]] std::string names_in(const Table& table, std::string_view Row::*name) {
  std::vector<std::string_view> names;
  names.reserve(table.size());
  for (const Row& row : table) {
    names.push_back(row.*name);
  }
  return comma_separated(names);
}

/// The items of a list. Any other value counts as one item, and an absent one as none.
[[nodiscard]] std::vector<Json> items_of(const Json& value);

/// A string in lower case, which must be one of `choices`.
std::string read_choice(const Json& value, std::initializer_list<std::string_view> choices,
                        std::optional<std::string_view> fallback = {});

/// A number of inputs, where -1 means all.
[[nodiscard]] std::int64_t read_group_size(const Json& value,
                                           std::optional<std::int64_t> fallback = {});

/// `[rows, columns]`, or "ROWSxCOLUMNS".
[[nodiscard]] Block read_block(const Json& value);

/// The type of a model's floats, and usually of its scales.
[[nodiscard]] DType read_model_type(const Json& config);

/// "fp8", from that name or from the arguments of compressed-tensors; empty if it is absent.
[[nodiscard]] std::string read_kv_cache(const Json& scheme);

/// "3 bits, widened to int4", or nothing if codes of that width are kept as they are.
[[nodiscard]] std::vector<std::string> width_traits(int bits);

}  // namespace narrowgauge
