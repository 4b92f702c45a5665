#include "checkpoint/writers/module_encoder.h"

#include "checkpoint/writers/layout.h"

namespace narrowgauge {

ModuleEncoder::ModuleEncoder(const std::string& model_type, DType dtype,
                             const NamedWeights& quantized,
                             const std::vector<std::string>& floats) {
  OutputContents contents = {.model_type = model_type, .dtype = dtype, .floats = floats};
  for (const auto& [name, weight] : quantized) {
    contents.quantized.push_back({name, weight.codes().shape(), format_of(name, weight)});
  }
  layout_ = choose_layout(contents);
  settings_ = quantized.empty() ? "null" : layout_->settings(contents).dump();
  warnings_ = layout_->warnings(contents);
}

NamedTensors ModuleEncoder::encode(const QuantizedWeight& weight) const {
  return layout_->encode(weight);
}

}  // namespace narrowgauge
