#include "narrowgauge/scheme.h"

#include <array>
#include <limits>
#include <utility>

#include "core/check.h"
#include "formats/blocks.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

struct Preset {
  std::string_view name;
  Scheme scheme;
};

constexpr Quantization kInt8PerRow = {.element = DType::i8};
constexpr Quantization kFp8PerRow = {.element = DType::e4m3};
constexpr Quantization kFp8PerTensor = {.element = DType::e4m3, .block = kPerTensor};
constexpr Quantization kFp8Groups = {.element = DType::e4m3, .block = {.columns = 128}};
constexpr Quantization kFp8Blocks = {.element = DType::e4m3,
                                     .block = {.rows = 128, .columns = 128}};
constexpr Quantization kInt4Groups = {
    .element = DType::i4, .block = {.columns = 128}, .scale_type = DType::bf16};
constexpr Quantization kQServeChannels = {.element = DType::i4, .zero_points = ZeroPoints::integer};
constexpr Quantization kQServeGroups = {.element = DType::i4,
                                        .block = {.columns = 128},
                                        .scale_type = DType::u8,
                                        .zero_points = ZeroPoints::integer,
                                        .outer_block = kPerRow};
constexpr Quantization kAwqGroups = {.element = DType::i4,
                                     .block = {.columns = 128},
                                     .scale_type = DType::f16,
                                     .outer_block = kPerTensor};

constexpr Quantization mx(DType element) {
  return {.element = element, .block = {.columns = 32}, .scale_type = DType::e8m0};
}

constexpr Quantization nvfp4(Block outer_block) {
  return {.element = DType::e2m1,
          .block = {.columns = 16},
          .scale_type = DType::e4m3,
          .outer_block = outer_block};
}

constexpr auto kPresets = std::to_array<Preset>({
    {"none", {}},
    {"w8a16", {.weights = kInt8PerRow}},
    {"w4a16", {.weights = kInt4Groups}},
    {"w8a8-int8", {.weights = kInt8PerRow, .activations = kInt8PerRow}},
    {"w8a8-fp8", {.weights = kFp8PerRow, .activations = kFp8PerRow}},
    {"w8a8-fp8-tensor", {.weights = kFp8PerTensor, .activations = kFp8PerTensor}},
    {"w8a8-fp8-block", {.weights = kFp8Blocks, .activations = kFp8Groups}},
    {"w4a8-int8", {.weights = kQServeGroups, .activations = kInt8PerRow}},
    {"w4a8-fp8", {.weights = kAwqGroups, .activations = kFp8PerRow}},
    {"mxfp8", {.weights = mx(DType::e4m3), .activations = mx(DType::e4m3)}},
    {"mxfp4", {.weights = mx(DType::e2m1), .activations = mx(DType::e2m1)}},
    {"nvfp4", {.weights = nvfp4(kPerTensor), .activations = nvfp4(kPerRow)}},
});

/// QServe has a second level of scales only where it has groups.
Scheme regrouped(Scheme scheme, std::int64_t columns) {
  if (!scheme.weights) {
    return scheme;
  }
  Quantization& weights = *scheme.weights;
  const bool integer_sums = scheme.activations && scheme.activations->element == DType::i8;
  if (columns == Block::kWhole && weights.scale_type == DType::u8) {
    weights = kQServeChannels;
  } else if (columns != Block::kWhole && integer_sums && weights == kQServeChannels) {
    weights = kQServeGroups;
  }
  weights.block.columns = columns;
  return scheme;
}

std::string_view element_name(const std::optional<Quantization>& side) {
  return side ? name_of(side->element) : "unquantized";
}

/// What one operand is called in a scheme's name.
struct Side {
  std::string_view prefix;
  std::string_view row;
};

constexpr Side kWeights = {.prefix = "", .row = "channel"};
constexpr Side kActivations = {.prefix = "activations: ", .row = "token"};

std::string block_name(const Block& block, const Side& side) {
  if (block == kPerRow) {
    return concat("per ", side.row);
  }
  if (block == kPerTensor) {
    return "per tensor";
  }
  return block.rows == 1 ? concat("group ", block.columns)
                         : concat("block ", block.rows, "x", block.columns);
}

/// In the order of their enumerations.
constexpr std::array kZeroPointNames = {"symmetric", "zero points", "offsets"};
constexpr std::array kScaleRuleNames = {"ratio ceil", "floor", "rounded", "ceil"};

void add_differences(const Quantization& format, const Quantization& usual, const Side& side,
                     std::vector<std::string>& found) {
  const auto add = [&](const auto&... words) { found.push_back(concat(side.prefix, words...)); };
  if (format.block != usual.block) {
    add(block_name(format.block, side));
  }
  if (format.scale_type != usual.scale_type) {
    add(format.scale_type, " scales");
  }
  if (format.zero_points != usual.zero_points) {
    add(kZeroPointNames.at(static_cast<std::size_t>(format.zero_points)));
  }
  if (format.outer_block != usual.outer_block) {
    add(format.outer_block ? "outer scale " + block_name(*format.outer_block, side)
                           : "no outer scale");
  }
  if (format.scale_rule != usual.scale_rule) {
    add(kScaleRuleNames.at(static_cast<std::size_t>(format.scale_rule)), " rule");
  }
}

/// For schemes whose weights have one element type.
std::vector<std::string> differences(const Scheme& scheme, const Scheme& preset) {
  std::vector<std::string> found;
  if (scheme.weights && preset.weights) {
    // What `with_group_size` brings along goes without saying.
    Quantization usual = regrouped(preset, scheme.weights->block.columns).weights.value();
    usual.block = preset.weights->block;
    add_differences(*scheme.weights, usual, kWeights, found);
  }
  if (scheme.activations && preset.activations &&
      scheme.activations->element == preset.activations->element) {
    add_differences(*scheme.activations, *preset.activations, kActivations, found);
  } else if (scheme.activations) {
    found.push_back(concat(scheme.activations->element, " activations"));
    add_differences(*scheme.activations, {}, kActivations, found);
  } else if (preset.activations) {
    found.emplace_back("weight-only");
  }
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
  if (!weights) {
    throw InvalidArgument(concat(
        "scheme ", name(), " has no weight scales, so it takes no group size; got ", columns));
  }
  const Scheme scheme = regrouped(*this, columns);
  validate(scheme);
  return scheme;
}

std::string Scheme::name() const {
  std::string nearest =
      concat(element_name(weights), " weights with ", element_name(activations), " activations");
  // A preset with the same type of activations is nearer than any without.
  std::pair least_distance(true, std::numeric_limits<std::size_t>::max());
  for (const Preset& preset : kPresets) {
    if (element_name(weights) != element_name(preset.scheme.weights)) {
      continue;
    }
    const std::vector<std::string> details = differences(*this, preset.scheme);
    const std::pair distance(element_name(activations) != element_name(preset.scheme.activations),
                             details.size());
    if (distance < least_distance) {
      least_distance = distance;
      nearest = concat(preset.name, details.empty() ? "" : " (" + comma_separated(details) + ")");
    }
  }
  return nearest;
}

}  // namespace narrowgauge
