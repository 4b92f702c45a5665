#include "checkpoint/writers/transformers_limits.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "checkpoint/expert_names.h"
#include "checkpoint/writers/compressed_tensors_config.h"
#include "checkpoint/writers/plain_tensors.h"
#include "core/check.h"
#include "core/matrix.h"
#include "formats/blocks.h"

namespace narrowgauge {
namespace {

/// It decodes all experts by one piece of code of its own, as it joins them into stacks.
enum class ExpertDecoder : std::uint8_t { none, fp8, mxfp4, int4, int8 };

ExpertDecoder decoder_for(const Scheme& scheme) {
  const Quantization& weights = scheme.weights.value();
  if (weights.element == DType::e4m3) {
    return is_per_row_or_tensor(weights.block) ? ExpertDecoder::fp8 : ExpertDecoder::none;
  }
  if (weights.scale_type == DType::e8m0) {
    return ExpertDecoder::mxfp4;
  }
  if (!compressed_tensors::is_packed_in_words(scheme) || weights.zero_points != ZeroPoints::none) {
    return ExpertDecoder::none;
  }
  return weights.element == DType::i4 ? ExpertDecoder::int4 : ExpertDecoder::int8;
}

/// The one that it takes all experts to have: that of the first group with any, or else of the
/// first group. There must be one.
const Scheme& assumed_scheme(const OutputContents& contents) {
  std::vector<ModuleFormat> formats;
  for (const WrittenModule& module : contents.quantized) {
    if (is_expert(module.name) && std::ranges::count(formats, module.format) == 0) {
      formats.push_back(module.format);
    }
  }
  const auto first =
      std::ranges::find_first_of(contents.quantized, formats, {}, &WrittenModule::format);
  return (formats.empty() ? contents.quantized.front() : *first).format.scheme;
}

bool decodes_as(const WrittenModule& expert, const Scheme& assumed) {
  const ExpertDecoder decoder = decoder_for(assumed);
  if (decoder_for(expert.format.scheme) != decoder) {
    return false;
  }
  const std::int64_t inputs = expert.shape[1];
  const auto group_in = [inputs](const Scheme& scheme) {
    const std::int64_t columns = scheme.weights.value().block.columns;
    return columns == Block::kWhole ? inputs : columns;
  };
  // A row's only scale is broadcast over groups of any size.
  const std::int64_t group = group_in(expert.format.scheme);
  return group == group_in(assumed) || (group == inputs && inputs % group_in(assumed) == 0);
}

/// Whether a module is floats in some of a block's experts, and codes in others.
bool has_uneven_stack(const OutputContents& contents) {
  std::set<std::string> quantized;
  for (const WrittenModule& module : contents.quantized) {
    if (const std::optional<ExpertPath> path = expert_path_in(module.name)) {
      quantized.insert(path->parent + path->module);
    }
  }
  return std::ranges::any_of(contents.floats, [&](const std::string& module) {
    const std::optional<ExpertPath> path = expert_path_in(module);
    return path && quantized.contains(path->parent + path->module);
  });
}

std::string_view limit_on_quantized_experts(const OutputContents& contents) {
  if (std::ranges::none_of(contents.quantized, is_expert, &WrittenModule::name)) {
    return "";
  }
  if (!is_loaded_by_expert(contents.model_type)) {
    return "takes gpt-oss's quantized experts only as `quantize --scheme mxfp4 --weight-only "
           "--skip self_attn` writes them";
  }
  const Scheme& assumed = assumed_scheme(contents);
  if (decoder_for(assumed) == ExpertDecoder::none) {
    return "decodes experts only from symmetric packed integers, MXFP4, and FP8 by channel or "
           "tensor";
  }
  const auto is_misread = [&assumed](const WrittenModule& module) {
    return is_expert(module.name) && !decodes_as(module, assumed);
  };
  return std::ranges::any_of(contents.quantized, is_misread)
             ? "takes all experts to have one type of codes and one group size"
             : "";
}

std::string_view limit_on_float_experts(const OutputContents& contents) {
  if (contents.quantized.empty()) {
    const bool joins =
        is_loaded_by_expert(contents.model_type) && std::ranges::any_of(contents.floats, is_expert);
    return joins && contents.cache ? "expects a model with experts to have quantized weights" : "";
  }
  const auto is_own_module = [](const std::string& name) {
    return expert_path_in(name).has_value();
  };
  const bool is_lost = std::ranges::any_of(contents.floats, is_own_module) &&
                       !transformers_finds_float_experts(contents);
  return is_lost || has_uneven_stack(contents)
             ? "finds float experts only as the stacks of a block that has no quantized ones"
             : "";
}

std::string_view limit_on_classes(const OutputContents& contents) {
  for (const WrittenModule& module : contents.quantized) {
    if (is_stored_transposed(contents.model_type, module.name)) {
      return "quantizes only Linear modules, and GPT-2's are Conv1D";
    }
    if (is_router(module.name)) {
      return "quantizes only Linear modules, and a router is not one";
    }
  }
  return "";
}

/// Experts in FP8 or MXFP4 become bf16 too, but it casts their inputs to match.
bool is_linear_in_bf16(const WrittenModule& module) {
  return !is_expert(module.name) && !is_float(module.format.scheme.weights.value().scale_type);
}

std::string_view limit_on_type(const OutputContents& contents) {
  return contents.dtype != DType::bf16 && std::ranges::any_of(contents.quantized, is_linear_in_bf16)
             ? "decodes MX and NVFP4 to bfloat16, which is not the model's type"
             : "";
}

}  // namespace

bool transformers_finds_float_experts(const OutputContents& contents) {
  if (!is_loaded_by_expert(contents.model_type)) {
    return false;
  }
  // It looks for the tensors of that scheme, and only FP8's codes have the name that floats have.
  return contents.quantized.empty() ||
         assumed_scheme(contents).weights.value().element == DType::e4m3;
}

std::vector<std::string> limits_of_transformers(const OutputContents& contents) {
  for (const auto limit_on :
       {limit_on_classes, limit_on_quantized_experts, limit_on_float_experts, limit_on_type}) {
    if (const std::string_view limit = limit_on(contents); !limit.empty()) {
      return {
          concat("transformers will not load this checkpoint correctly by itself, as it ", limit,
                 "; it does once compressed-tensors has decoded the weights, as in narrowgauge's "
                 "examples/transformers_load.py, or after `narrowgauge dequantize`")};
    }
  }
  return {};
}

}  // namespace narrowgauge
