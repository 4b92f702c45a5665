#include "checkpoint/readers/compressed_tensors_config.h"

#include <algorithm>
#include <array>

#include "checkpoint/packed_codes.h"

namespace narrowgauge::compressed_tensors {
namespace {

enum class Operand : std::uint8_t { weights, inputs };

/// A group's name may stand for its arguments.
struct Preset {
  std::string_view name;
  std::string_view weights;
  std::string_view inputs = "null";
};

constexpr std::string_view kInt8Tokens = R"({"strategy": "token", "dynamic": true})";
constexpr std::string_view kFp8 = R"({"type": "float"})";
constexpr std::string_view kFp8Tokens =
    R"({"type": "float", "strategy": "token", "dynamic": true})";
constexpr std::string_view kInt4 = R"({"num_bits": 4, "group_size": 128})";
constexpr std::string_view kNvfp4 =
    R"({"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16})";
constexpr std::string_view kMxfp4 = R"({"num_bits": 4, "type": "float", "group_size": 32})";
constexpr std::string_view kMxfp8 =
    R"({"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"})";

constexpr auto kPresets = std::to_array<Preset>({
    {"unquantized", "null"},
    {"w8a16", R"({"strategy": "channel"})"},
    {"w4a16", kInt4},
    {"w4a16_asym", R"({"num_bits": 4, "group_size": 128, "symmetric": false})"},
    {"w8a8", R"({"strategy": "channel"})", kInt8Tokens},
    {"int8", R"({"strategy": "channel"})", kInt8Tokens},
    {"w4a8", kInt4, kInt8Tokens},
    {"w4afp8", kInt4, kFp8Tokens},
    {"fp8", kFp8, kFp8},
    {"fp8_dynamic", R"({"type": "float", "strategy": "channel"})", kFp8Tokens},
    {"fp8_block", R"({"type": "float", "strategy": "block", "block_structure": [128, 128]})",
     R"({"type": "float", "group_size": 128, "dynamic": true})"},
    {"nvfp4a16", kNvfp4},
    {"nvfp4", kNvfp4, kNvfp4},
    {"mxfp4a16", kMxfp4},
    {"mxfp4", kMxfp4, kMxfp4},
    {"mxfp8a16", kMxfp8},
    {"mxfp8", kMxfp8, kMxfp8},
});

std::string read_storage_format(const Json& format, std::string_view fallback) {
  return read_choice(
      format,
      {"dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized",
       "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"},
      fallback);
}

std::string read_strategy(const Json& arguments) {
  const Json group_size = arguments["group_size"];
  std::string_view implied = "tensor";
  if (group_size.present()) {
    implied = read_group_size(group_size) == Block::kWhole ? "channel" : "group";
  }
  return read_choice(arguments["strategy"],
                     {"tensor", "channel", "token", "group", "tensor_group", "block"}, implied);
}

Block block_of(const std::string& strategy, const Json& arguments) {
  if (strategy == "block") {
    return read_block(arguments["block_structure"]);
  }
  if (strategy.ends_with("group")) {
    return {.columns = read_group_size(arguments["group_size"])};
  }
  return strategy == "tensor" ? kPerTensor : kPerRow;
}

DType element_of(const Json& arguments, int bits) {
  if (read_choice(arguments["type"], {"int", "float"}, "int") == "int") {
    return BitFields{.bits = bits}.element();
  }
  arguments["num_bits"].expect(bits == 4 || bits == 8, "be 4 or 8 for floats");
  return bits == 4 ? DType::e2m1 : DType::e4m3;
}

/// A switch that may also be a word: true if it is one of `words`.
bool is_on(const Json& value, std::initializer_list<std::string_view> words) {
  return value.is_text() ? std::ranges::count(words, lower_case(value.text())) > 0
                         : value.boolean(false);
}

std::optional<Arguments> read_arguments(const Json& json, Operand operand,
                                        std::string_view storage = "") {
  if (!json.present()) {
    return std::nullopt;
  }
  const int bits = static_cast<int>(json["num_bits"].integer({1, 8}, 8));
  const std::string strategy = read_strategy(json);
  Quantization format = {.element = element_of(json, bits), .block = block_of(strategy, json)};
  if (!json["symmetric"].boolean(true)) {
    format.zero_points = ZeroPoints::integer;
  }

  const bool is_mx = format.block == Block{.columns = 32} &&
                     (format.element == DType::e2m1 || storage == "mxfp8-quantized" ||
                      json["scale_dtype"].text("").ends_with("uint8"));
  bool is_static = !is_on(json["dynamic"], {"true"});
  if (strategy == "tensor_group") {
    format.scale_type = DType::e4m3;
    format.outer_block = operand == Operand::weights ? kPerTensor : kPerRow;
  } else if (is_mx) {
    format.scale_type = DType::e8m0;
    if (operand == Operand::inputs) {
      format.scale_rule = ScaleRule::rounded;
      is_static = false;
    }
  }
  return Arguments{.format = format,
                   .bits = bits,
                   .is_static = is_static,
                   .act_order = is_on(json["actorder"], {"group", "dynamic"})};
}

Json preset_named(const std::string& name, const Json& group) {
  const auto* preset = std::ranges::find(kPresets, lower_case(name), &Preset::name);
  group.expect(preset != kPresets.end(), "be an object, unless its key names a known preset");
  return Json::parse(
      concat(R"({"weights": )", preset->weights, R"(, "input_activations": )", preset->inputs, '}'),
      name);
}

Group read_group(const std::string& name, const Json& json, const std::string& usual_storage) {
  const Json scheme = json.is_list() ? preset_named(name, json) : json;
  const Json targets = json.is_list() ? json : json["targets"];
  const std::string storage = read_storage_format(scheme["format"], usual_storage);

  Group group = {.targets = ModuleList(targets, NameSyntax::exact).entries()};
  if (storage != "dense") {
    group.weights = read_arguments(scheme["weights"], Operand::weights, storage);
  }
  group.inputs = read_arguments(scheme["input_activations"], Operand::inputs, storage);
  group.simulates_weights = !group.weights && scheme["weights"].present();
  group.quantizes_outputs = scheme["output_activations"].present();
  return group;
}

}  // namespace

std::vector<Group> read_groups(const Json& settings) {
  // Many files report how sparse their weights happen to be, and store them all the same.
  const Json sparsity = settings["sparsity_config"];
  sparsity.expect(is_empty(sparsity) || sparsity["format"].text("") == "dense",
                  "be empty or of the format dense, as sparse layouts are not read");
  const Json transforms = settings["transform_config"];
  transforms.expect(is_empty(transforms), "be empty, as transforms are not applied");

  const std::string storage = read_storage_format(settings["format"], "naive-quantized");
  const Json listed = settings["config_groups"];
  std::vector<Group> groups;
  if (listed.present()) {
    for (const std::string& name : listed.keys()) {
      groups.push_back(read_group(name, listed[name], storage));
    }
  }
  return groups;
}

}  // namespace narrowgauge::compressed_tensors
