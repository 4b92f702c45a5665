#include "checkpoint/weight_source.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/check.h"
#include "formats/numbers.h"

namespace narrowgauge {

Tensor WeightSource::read_vector(const TensorRequest& request) const {
  Tensor vector = convert(read(request), DType::f32);
  const std::span values(static_cast<const float*>(vector.data()), vector.elements());
  require<CheckpointError>(
      std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
      locate(request.name), " has values that are not finite");
  return vector;
}

StoredWeight WeightSource::weight(const WeightRequest& request) const {
  const TensorRequest matrix = {.name = request.tensor(".weight"),
                                .shape = request.shape.value(),
                                .transposed = request.transposed,
                                .place = request.place};
  return {
      .spec = {.scheme = {},
               .element = type_of(matrix),
               .n = matrix.shape[0],
               .k = matrix.shape[1]},
      .location = locate(matrix.name),
      .tensors = {matrix.name},
      .codes = [this, matrix] { return read(matrix); },
  };
}

}  // namespace narrowgauge
