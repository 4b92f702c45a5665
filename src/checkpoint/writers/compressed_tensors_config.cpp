#include "checkpoint/writers/compressed_tensors_config.h"

#include <algorithm>
#include <set>

#include "checkpoint/writers/compressed_tensors_targets.h"
#include "checkpoint/writers/plain_tensors.h"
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

/// It decodes experts by code of its own, as it joins them into stacks.
bool transformers_stacks(const Scheme& scheme) {
  const Quantization& weights = scheme.weights.value();
  if (weights.element == DType::e4m3) {
    return is_per_row_or_tensor(weights.block);
  }
  const bool is_mxfp4 = weights.scale_type == DType::e8m0;
  return is_mxfp4 || (is_packed_in_words(scheme) && weights.zero_points == ZeroPoints::none);
}

std::string_view limit_on_float_experts(const OutputContents& contents) {
  const auto is_own_module = [](const std::string& name) {
    return is_expert(name) && !name.substr(0, name.rfind('.')).ends_with(".experts");
  };
  const auto is_not_fp8 = [](const WrittenModule& each) {
    return each.format.scheme.weights.value().element != DType::e4m3;
  };
  const bool is_lost = std::ranges::any_of(contents.floats, is_own_module) &&
                       std::ranges::any_of(contents.quantized, is_not_fp8);
  return is_lost ? "finds float experts beside quantized modules only in stacks" : "";
}

std::string_view limit_on_experts(const OutputContents& contents) {
  const auto is_quantized_expert = [](const WrittenModule& each) { return is_expert(each.name); };
  const auto first = std::ranges::find_if(contents.quantized, is_quantized_expert);
  if (first == contents.quantized.end()) {
    return limit_on_float_experts(contents);
  }
  if (contents.model_type == "gpt_oss") {
    return "does not join gpt-oss's experts into its stacks";
  }
  if (!transformers_stacks(first->format.scheme)) {
    return "decodes experts only from symmetric packed integers, MXFP4, and FP8 by channel or "
           "tensor";
  }
  const auto differs = [&](const WrittenModule& each) {
    return is_expert(each.name) && each.format.scheme.weights != first->format.scheme.weights;
  };
  const bool is_mixed = std::ranges::any_of(contents.quantized, differs) ||
                        std::ranges::any_of(contents.floats, is_expert);
  return is_mixed ? "takes all experts to have one format" : "";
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

std::vector<std::string> limits_of_transformers(const OutputContents& contents) {
  const auto is_convolution = [&](const WrittenModule& module) {
    return is_stored_transposed(contents.model_type, module.name);
  };
  const std::string_view limit = std::ranges::any_of(contents.quantized, is_convolution)
                                     ? "quantizes only Linear modules, and GPT-2's are Conv1D"
                                     : limit_on_experts(contents);
  if (limit.empty()) {
    return {};
  }
  return {concat("transformers will not load this checkpoint correctly, as it ", limit,
                 "; `narrowgauge dequantize` makes one that it does load")};
}

}  // namespace narrowgauge::compressed_tensors
