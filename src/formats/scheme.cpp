#include "narrowgauge/scheme.h"

#include <array>

#include "core/check.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

struct Preset {
  std::string_view name;
  Scheme scheme;
};

constexpr Quantization kInt8PerRow = {.element = DType::i8};
constexpr Quantization kFp8PerRow = {.element = DType::e4m3};
constexpr Quantization kInt4Groups = {
    .element = DType::i4, .block = {.columns = 128}, .scale_type = DType::bf16};

constexpr auto kPresets = std::to_array<Preset>({
    {"none", {}},
    {"w8a16", {.weights = kInt8PerRow}},
    {"w4a16", {.weights = kInt4Groups}},
    {"w8a8-int8", {.weights = kInt8PerRow, .activations = kInt8PerRow}},
    {"w8a8-fp8", {.weights = kFp8PerRow, .activations = kFp8PerRow}},
});

std::string_view element_name(const std::optional<Quantization>& side) {
  return side ? name_of(side->element) : "unquantized";
}

std::string block_name(const Block& block) {
  if (block.rows == 1) {
    return block.columns == Block::kWhole ? "per channel" : concat("group ", block.columns);
  }
  if (block.rows == Block::kWhole && block.columns == Block::kWhole) {
    return "per tensor";
  }
  return concat("block ", block.rows, "x", block.columns);
}

std::vector<std::string> differences(const Scheme& scheme, const Scheme& preset) {
  std::vector<std::string> found;
  const auto compare = [&](const std::optional<Quantization>& side,
                           const std::optional<Quantization>& usual, std::string_view prefix) {
    if (side && usual && side->block != usual->block) {
      found.push_back(concat(prefix, block_name(side->block)));
    }
    if (side && usual && side->scale_type != usual->scale_type) {
      found.push_back(concat(prefix, side->scale_type, " scales"));
    }
  };
  compare(scheme.weights, preset.weights, "");
  compare(scheme.activations, preset.activations, "activations: ");
  return found;
}

}  // namespace

Scheme Scheme::named(std::string_view name) {
  for (const Preset& preset : kPresets) {
    if (preset.name == name) {
      return preset.scheme;
    }
  }
  throw InvalidArgument(
      concat("unknown scheme '", name, "'; choose from ", comma_separated(names())));
}

std::vector<std::string_view> Scheme::names() {
  std::vector<std::string_view> names;
  names.reserve(kPresets.size());
  for (const Preset& preset : kPresets) {
    names.push_back(preset.name);
  }
  return names;
}

Scheme Scheme::with_group_size(std::int64_t columns) const {
  Scheme scheme = *this;
  if (!scheme.weights) {
    throw InvalidArgument(concat(
        "scheme ", name(), " has no weight scales, so it takes no group size; got ", columns));
  }
  scheme.weights->block.columns = columns;
  validate(scheme);
  return scheme;
}

std::string Scheme::name() const {
  for (const Preset& preset : kPresets) {
    if (element_name(weights) == element_name(preset.scheme.weights) &&
        element_name(activations) == element_name(preset.scheme.activations)) {
      const std::string details = comma_separated(differences(*this, preset.scheme));
      return details.empty() ? std::string(preset.name) : concat(preset.name, " (", details, ")");
    }
  }
  return concat(element_name(weights), " weights with ", element_name(activations), " activations");
}

}  // namespace narrowgauge
