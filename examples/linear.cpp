// Runs a 4-bit Linear on buffers that the program owns, and compares it with the exact product.

#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

#include "narrowgauge/error.h"
#include "narrowgauge/linear.h"

namespace ng = narrowgauge;

namespace {

constexpr std::int64_t kRows = 8;
constexpr std::int64_t kOutputs = 256;
constexpr std::int64_t kInputs = 576;

std::vector<float> random_values(std::int64_t count, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) {
    value = normal(engine);
  }
  return values;
}

std::vector<float> multiply(const std::vector<float>& x, const std::vector<float>& weight) {
  const ng::Tensor weight_view =
      ng::Tensor::view(weight.data(), ng::DType::f32, {kOutputs, kInputs});
  const ng::Linear layer(ng::quantize(weight_view, ng::Scheme::named("w4a16")), ng::Device::cpu());

  // For a GPU, use Device::cuda(), give the context your stream, and view your device pointers
  // with {.device = Device::cuda()}.
  ng::Context context(layer.device());
  layer.prepare(context, kRows, ng::DType::f32);

  std::vector<float> y(kRows * kOutputs);
  layer.forward(context, ng::Tensor::view(x.data(), ng::DType::f32, {kRows, kInputs}),
                ng::Tensor::view(y.data(), ng::DType::f32, {kRows, kOutputs}));
  context.synchronize();
  return y;
}

double relative_error(const std::vector<float>& y, const std::vector<float>& x,
                      const std::vector<float>& weight) {
  double error = 0;
  double size = 0;
  for (std::int64_t m = 0; m < kRows; ++m) {
    for (std::int64_t n = 0; n < kOutputs; ++n) {
      double exact = 0;
      for (std::int64_t k = 0; k < kInputs; ++k) {
        exact += x[m * kInputs + k] * weight[n * kInputs + k];
      }
      error += std::pow(y[m * kOutputs + n] - exact, 2);
      size += exact * exact;
    }
  }
  return std::sqrt(error / size);
}

}  // namespace

int main() {
  const std::vector<float> weight = random_values(kOutputs * kInputs, 1);
  const std::vector<float> x = random_values(kRows * kInputs, 2);
  try {
    const double error = relative_error(multiply(x, weight), x, weight);
    std::cout << "relative error of w4a16: " << error << '\n';
    return error < 0.12 ? 0 : 1;  // sixteen levels leave about a tenth
  } catch (const ng::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
