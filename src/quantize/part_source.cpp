#include "quantize/part_source.h"

namespace narrowgauge {
namespace {

LazyTensor held(const std::optional<Tensor>& tensor) {
  return tensor ? LazyTensor([value = *tensor] { return value; }) : nullptr;
}

}  // namespace

Tensor PartSource::read(const TensorRequest& request) const {
  const auto found = part_.tensors.find(request.name);
  return found != part_.tensors.end() ? found->second : original_.read(request);
}

StoredWeight PartSource::weight(const WeightRequest& request) const {
  SourceModule module = {.name = request.module};
  if (request.place) {
    module.expert = request.place->expert;
  }
  const auto found = part_.modules.find(module);
  if (found == part_.modules.end()) {
    // If it has codes, it will be written as floats.
    WeightRequest decoded = request;
    decoded.weight_only = true;
    return original_.weight(decoded);
  }
  const WeightTensors& tensors = found->second.tensors();
  return {.spec = spec_of(found->second),
          .input = {.scale = tensors.input_scale, .zero_point = tensors.input_zero_point},
          .location = request.module,
          .codes = held(tensors.codes),
          .scales = held(tensors.scales),
          .zeros = held(tensors.zeros),
          .outer_scales = held(tensors.outer_scales)};
}

}  // namespace narrowgauge
