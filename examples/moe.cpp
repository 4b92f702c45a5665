// Runs a mixture of experts in 8 bits, shows its routes, and compares it with the unquantized one.

#include "narrowgauge/moe.h"

#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <string_view>
#include <vector>

#include "narrowgauge/error.h"

namespace ng = narrowgauge;

namespace {

constexpr std::int64_t kExperts = 8;
constexpr std::int64_t kTopK = 2;
constexpr std::int64_t kHidden = 256;
constexpr std::int64_t kInner = 384;
constexpr std::int64_t kTokens = 4;

ng::Tensor random_tensor(const ng::Shape& shape, float deviation, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal(0, deviation);
  ng::Tensor tensor = ng::Tensor::allocate(ng::DType::f32, shape);
  for (std::int64_t index = 0; index < tensor.elements(); ++index) {
    static_cast<float*>(tensor.data())[index] = normal(engine);
  }
  return tensor;
}

ng::Moe make_layer(std::string_view scheme) {
  constexpr float kDeviation = 0.06F;
  const auto weights = [scheme](std::int64_t outputs, std::int64_t inputs, unsigned seed) {
    return ng::quantize_experts(random_tensor({kExperts, outputs, inputs}, kDeviation, seed),
                                ng::Scheme::named(scheme));
  };
  const ng::MoeExperts experts = {.gate = weights(kInner, kHidden, 1),
                                  .up = weights(kInner, kHidden, 2),
                                  .down = weights(kHidden, kInner, 3)};
  const ng::MoeRouter router = {
      .weight = ng::quantize(random_tensor({kExperts, kHidden}, kDeviation, 4), ng::Scheme{}),
      .routing = ng::routing_named("renormalize", {.top_k = kTopK})};
  return {experts, ng::Device::cpu(), {.router = router}};
}

std::vector<float> run(std::string_view scheme, const ng::Tensor& x) {
  const ng::Moe layer = make_layer(scheme);
  ng::Context context(layer.device());
  layer.prepare(context, kTokens, ng::DType::f32);

  std::vector<float> y(kTokens * kHidden);
  std::vector<std::int32_t> ids(kTokens * kTopK);
  std::vector<float> weights(kTokens * kTopK);
  const ng::MoeRoutes routes = {
      .ids = ng::Tensor::view(ids.data(), ng::DType::i32, {kTokens, kTopK}),
      .weights = ng::Tensor::view(weights.data(), ng::DType::f32, {kTokens, kTopK})};
  layer.forward(context, x, ng::Tensor::view(y.data(), ng::DType::f32, x.shape()),
                {.chosen_routes = routes});
  context.synchronize();

  std::cout << scheme << ": the first token is " << weights[0] << " of expert " << ids[0] << " and "
            << weights[1] << " of expert " << ids[1] << '\n';
  return y;
}

double relative_error(const std::vector<float>& y, const std::vector<float>& exact) {
  double error = 0;
  double size = 0;
  for (std::size_t index = 0; index < y.size(); ++index) {
    error += std::pow(y[index] - exact[index], 2);
    size += std::pow(exact[index], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

int main() {
  try {
    const ng::Tensor x = random_tensor({kTokens, kHidden}, 1, 5);
    const std::vector<float> exact = run("none", x);
    const double error = relative_error(run("w8a16", x), exact);
    std::cout << "relative error of w8a16: " << error << '\n';
    return error < 0.02 ? 0 : 1;  // each of the three weights is off by about 0.007
  } catch (const ng::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
