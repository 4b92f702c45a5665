#include "checkpoint/writers/compressed_tensors_config.h"

#include <algorithm>
#include <set>

#include "checkpoint/writers/compressed_tensors_targets.h"
#include "core/check.h"
#include "formats/blocks.h"

namespace narrowgauge::compressed_tensors {
namespace {

using nlohmann::json;

bool is_integer(DType element) {
  return element == DType::i4 || element == DType::i8;
}

std::string_view storage_of(const Scheme& scheme) {
  const Quantization& weights = scheme.weights.value();
  if (is_integer(weights.element)) {
    return is_packed_in_words(scheme) ? "pack-quantized" : "int-quantized";
  }
  if (weights.scale_type == DType::e8m0) {
    return weights.element == DType::e2m1 ? "mxfp4-pack-quantized" : "mxfp8-quantized";
  }
  return weights.element == DType::e2m1 ? "nvfp4-pack-quantized" : "float-quantized";
}

/// `row_strategy` is the word for a scale in each row.
json arguments_of(const Quantization& format, std::string_view row_strategy) {
  json arguments = {{"num_bits", bit_width(format.element)},
                    {"type", is_integer(format.element) ? "int" : "float"},
                    {"symmetric", format.zero_points == ZeroPoints::none},
                    {"dynamic", false}};
  const Block& block = format.block;
  if (is_per_row_or_tensor(block)) {
    arguments["strategy"] = block == kPerRow ? row_strategy : "tensor";
  } else if (block.rows == 1) {
    arguments["strategy"] = format.outer_block ? "tensor_group" : "group";
    arguments["group_size"] = block.columns;
  } else {
    arguments["strategy"] = "block";
    arguments["block_structure"] = {block.rows, block.columns};
  }
  if (format.scale_type == DType::e4m3 || format.scale_type == DType::e8m0) {
    arguments["scale_dtype"] =
        format.scale_type == DType::e4m3 ? "torch.float8_e4m3fn" : "torch.uint8";
  }
  return arguments;
}

json input_arguments(const ModuleFormat& format) {
  if (!format.scheme.activations) {
    return nullptr;
  }
  const Quantization& inputs = *format.scheme.activations;
  json arguments = arguments_of(inputs, format.has_input_scale ? "tensor" : "token");
  arguments["dynamic"] = inputs.outer_block ? json("local") : json(!format.has_input_scale);
  return arguments;
}

json cache_arguments(const std::optional<PlannedCache>& cache) {
  if (!cache) {
    return nullptr;
  }
  return arguments_of({.element = cache->codes},
                      cache->has_scales_by_head ? "attn_head" : "tensor");
}

/// Less its targets.
json group_of(const ModuleFormat& format) {
  return {{"weights", arguments_of(format.scheme.weights.value(), "channel")},
          {"input_activations", input_arguments(format)},
          {"output_activations", nullptr},
          {"format", storage_of(format.scheme)}};
}

struct Group {
  json settings;
  std::set<std::string> modules = {};
};

std::vector<Group> groups_of(const std::vector<WrittenModule>& modules) {
  std::vector<Group> groups;
  for (const WrittenModule& module : modules) {
    const json settings = group_of(module.format);
    auto group = std::ranges::find(groups, settings, &Group::settings);
    if (group == groups.end()) {
      group = groups.insert(group, {.settings = settings});
    }
    group->modules.insert(module.name);
  }
  return groups;
}

}  // namespace

bool is_packed_in_words(const Scheme& scheme) {
  const DType element = scheme.weights.value().element;
  return element == DType::i4 || (element == DType::i8 && !scheme.activations);
}

json settings_for(const OutputContents& contents) {
  std::set<std::string> all(contents.floats.begin(), contents.floats.end());
  const std::set<std::string> floats = all;
  for (const WrittenModule& module : contents.quantized) {
    all.insert(module.name);
  }

  const std::vector<Group> groups = groups_of(contents.quantized);
  json listed = json::object();
  std::set<std::string> storages;
  for (const Group& group : groups) {
    json settings = group.settings;
    settings["targets"] =
        groups.size() == 1 ? std::vector<std::string>{"Linear"} : entries_for(group.modules, all);
    storages.insert(settings["format"].get<std::string>());
    listed.emplace(concat("group_", listed.size()), settings);
  }
  const std::string storage = storages.empty() ? "dense" : *storages.begin();
  return {{"quant_method", "compressed-tensors"},
          {"quantization_status", "compressed"},
          {"format", storages.size() > 1 ? "mixed-precision" : storage},
          {"config_groups", listed},
          {"ignore", entries_for(floats, all)},
          {"kv_cache_scheme", cache_arguments(contents.cache)}};
}

}  // namespace narrowgauge::compressed_tensors
