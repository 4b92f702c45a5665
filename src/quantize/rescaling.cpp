#include "quantize/rescaling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "core/parallel.h"
#include "formats/numbers.h"
#include "layers/parameters.h"

namespace narrowgauge {
namespace {

std::span<const float> factors_of(const std::map<SourceModule, std::vector<float>>& factors,
                                  const Module& module) {
  const auto found = factors.find(module.source);
  return found != factors.end() ? found->second : std::span<const float>();
}

}  // namespace

void Rescaling::apply(const Site& site, std::vector<float> scales) {
  if (site.norm) {
    fold(*site.norm, scales);
  } else {
    fold(site.producer.value(), scales);
  }
  for (const Module& reader : site.readers) {
    column_scales_[reader.source] = scales;
  }
}

std::span<const float> Rescaling::column_scales(const Module& module) const {
  return factors_of(column_scales_, module);
}

std::span<const float> Rescaling::row_divisors(const Module& module) const {
  return factors_of(row_divisors_, module);
}

Tensor Rescaling::values(const Module& module) const {
  const QuantizedWeight stored = module.stored.read();
  Tensor weight = stored.scheme().weights ? module.stored.plain_values(stored) : stored.codes();
  if (const std::span scales = column_scales(module); !scales.empty()) {
    weight = multiply_columns(weight, scales);
  }
  if (const std::span divisors = row_divisors(module); !divisors.empty()) {
    weight = convert(weight, DType::f32);
    const std::int64_t columns = columns_of(weight);
    parallel_for({.items = rows_of(weight), .item_cost = columns}, [&](std::int64_t row) {
      for (float& value : floats_in(weight).subspan(row * columns, columns)) {
        value /= divisors[row];
      }
    });
  }
  return weight;
}

void Rescaling::fold(const NormPlan& norm, std::vector<float>& scales) {
  const DType type = source_.type_of(norm.weight);
  const Tensor weight = source_.read_vector(norm.weight);
  for (std::size_t column = 0; column < scales.size(); ++column) {
    float& stored = floats_in(weight)[column];
    const float gain = stored + norm.weight_offset;
    const float rounded = round_to(type, gain / scales[column] - norm.weight_offset);
    const float achieved = gain / (rounded + norm.weight_offset);
    const bool is_held = std::isnormal(achieved);
    scales[column] = is_held ? achieved : 1;
    stored = is_held ? rounded : stored;
  }
  tensors_.insert_or_assign(norm.weight.name, convert(weight, type));
  if (norm.bias) {
    divide(*norm.bias, scales);
  }
}

void Rescaling::fold(const Producer& producer, std::span<const float> scales) {
  std::vector<float> divisors(producer.module.stored.spec.n, 1);
  for (std::size_t column = 0; column < scales.size(); ++column) {
    divisors[producer.rows[column]] = scales[column];
  }
  if (producer.module.bias) {
    divide(*producer.module.bias, divisors);
  }
  row_divisors_[producer.module.source] = std::move(divisors);
}

void Rescaling::divide(const TensorRequest& vector, std::span<const float> divisors) {
  const Tensor values = source_.read_vector(vector);
  std::ranges::transform(floats_in(values), divisors, floats_in(values).begin(), std::divides());
  tensors_.insert_or_assign(vector.name, convert(values, source_.type_of(vector)));
}

}  // namespace narrowgauge
