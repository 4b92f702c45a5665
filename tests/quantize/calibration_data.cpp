#include "quantize/calibration_data.h"

#include <algorithm>

#include "formats/selection.h"
#include "layers/context_impl.h"
#include "support/data.h"
#include "support/quantizations.h"

namespace narrowgauge::test {

Tensor correlated_inputs(std::int64_t rows, std::int64_t columns, std::uint64_t seed) {
  constexpr std::int64_t kCauses = 12;
  const std::vector<float> mixing = Random(0).bells(kCauses * columns, 0.5F);
  Random random(seed);
  std::vector<float> values = random.bells(rows * columns, 0.5F);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::vector<float> causes = random.bells(kCauses);
    for (std::int64_t column = 0; column < columns; ++column) {
      float& value = values[row * columns + column];
      for (std::int64_t cause = 0; cause < kCauses; ++cause) {
        value += causes[cause] * mixing[cause * columns + column];
      }
      value *= column % 29 == 3 ? 12 : 1;
    }
  }
  return tensor_of(DType::f32, {rows, columns}, values);
}

InputStatistics statistics_of(Context& context, const Tensor& inputs,
                              InputStatistics::Detail detail) {
  InputStatistics statistics(context, columns_of(inputs), detail);
  const Tensor placed = upload(inputs, context.device());
  const std::int64_t rows = rows_of(inputs);
  statistics.add(placed.slice(0, 0, rows / 3));
  statistics.add(placed.slice(0, rows / 3, rows));
  context.synchronize();
  return statistics;
}

Doubles hessian_of(const Tensor& inputs) {
  const std::int64_t columns = columns_of(inputs);
  const auto rows = static_cast<double>(rows_of(inputs));
  Doubles hessian(columns, std::vector<double>(columns));
  for (std::int64_t row = 0; row < rows_of(inputs); ++row) {
    const std::vector<float> x = load_row(inputs, row);
    for (std::int64_t i = 0; i < columns; ++i) {
      const double share = x[i] / rows;
      for (std::int64_t j = 0; j < columns; ++j) {
        hessian[i][j] += share * x[j];
      }
    }
  }
  return hessian;
}

double output_error(const Tensor& inputs, const Tensor& weight, const QuantizedWeight& quantized) {
  const std::int64_t columns = columns_of(weight);
  const std::vector<float> x = values_of(inputs);
  const std::vector<float> exact = values_of(weight);
  const std::vector<float> rounded = values_of(dequantize(quantized));
  double total = 0;
  for (std::int64_t token = 0; token < std::ssize(x); token += columns) {
    for (std::int64_t channel = 0; channel < std::ssize(exact); channel += columns) {
      double error = 0;
      for (std::int64_t k = 0; k < columns; ++k) {
        error += double{x[token + k]} * (exact[channel + k] - rounded[channel + k]);
      }
      total += error * error;
    }
  }
  return total;
}

double weight_error(const Tensor& weight, const QuantizedWeight& quantized) {
  const std::vector<float> exact = values_of(weight);
  const std::vector<float> rounded = values_of(dequantize(quantized));
  double total = 0;
  for (std::size_t index = 0; index < exact.size(); ++index) {
    const double error = exact[index] - rounded[index];
    total += error * error;
  }
  return total;
}

std::vector<Scheme> every_weight_format() {
  std::vector<Scheme> schemes;
  for (const std::string_view name : Scheme::names()) {
    if (Scheme::named(name).weights) {
      schemes.push_back(Scheme::named(name));
    }
  }
  const Quantization int4 = in_blocks(DType::i4, 96, DType::f16);
  schemes.push_back({.weights = with_zeros(int4)});
  schemes.push_back({.weights = with_zeros(int4, ZeroPoints::offset)});
  schemes.push_back({.weights = Quantization{.element = DType::i4, .block = {8, 32}}});
  schemes.push_back({.weights = mx(DType::e2m1, ScaleRule::floor)});
  schemes.push_back({.weights = nvfp4(kPerRow)});
  schemes.push_back(Scheme::named("w4a8-int8").with_group_size(Block::kWhole));
  return schemes;
}

}  // namespace narrowgauge::test
