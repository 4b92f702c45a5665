#include "checkpoint/writers/layout.h"

#include <algorithm>

#include "checkpoint/expert_names.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

std::string first_refusal(const Layout& layout, const OutputContents& contents) {
  for (const WrittenModule& module : contents.quantized) {
    if (const std::string reason = layout.refusal(module); !reason.empty()) {
      return concat(module.name, ' ', module.shape, " in ", module.format.scheme.name(),
                    module.format.has_input_scale ? " with a static input scale" : "", ", as ",
                    reason);
    }
  }
  const std::string reason = contents.cache ? layout.refusal(*contents.cache) : "";
  return reason.empty() ? "" : "the scales of the KV cache, as " + reason;
}

}  // namespace

std::unique_ptr<const Layout> choose_layout(const OutputContents& contents) {
  std::string reasons;
  for (const auto make : {mxfp4_layout, fp8_layout, compressed_tensors_layout, qserve_layout}) {
    std::unique_ptr<const Layout> layout = make();
    if (!layout->suits(contents)) {
      continue;
    }
    const std::string refusal = first_refusal(*layout, contents);
    if (refusal.empty()) {
      return layout;
    }
    reasons += concat(reasons.empty() ? ": " : "; ", layout->name(), " cannot hold ", refusal);
  }
  throw InvalidArgument("no checkpoint layout holds all of these formats" + reasons);
}

ModuleFormat format_of(const std::string& module, const QuantizedWeight& weight) {
  const WeightTensors& tensors = weight.tensors();
  require(!tensors.groups && !tensors.input_multipliers, "write: ", module,
          " has act-order's groups or input multipliers, which no layout holds");
  return {.scheme = weight.scheme(), .has_input_scale = tensors.input_scale.has_value()};
}

bool has_uniform_blocks(const OutputContents& contents) {
  const std::set<std::string> floats = float_experts(contents);
  return std::ranges::none_of(contents.quantized, [&floats](const WrittenModule& module) {
    return is_expert(module.name) && floats.contains(experts_of(module.name));
  });
}

std::set<std::string> float_experts(const OutputContents& contents) {
  std::set<std::string> blocks;
  for (const std::string& module : contents.floats) {
    if (is_expert(module)) {
      blocks.insert(experts_of(module));
    }
  }
  return blocks;
}

std::string uneven_groups(const Quantization& format, std::int64_t inputs) {
  const std::int64_t group = format.block.columns;
  const bool divides = group == Block::kWhole || inputs % group == 0;
  return divides ? "" : concat("groups of ", group, " do not divide ", inputs, " inputs");
}

}  // namespace narrowgauge
