#include "bench/moe.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "bench/timing.h"
#include "formats/numbers.h"
#include "layers/parameters.h"
#include "layers/routed_mlp.h"
#include "model/random_model.h"

namespace narrowgauge::bench {
namespace {

constexpr std::uint64_t kRouterSeed = 1;
constexpr std::uint64_t kExpertSeed = 2;
/// Calls on fewer tokens take turns through so many, and so have different routes.
constexpr std::int64_t kMinInputTokens = 1024;
constexpr Epilogue kSwiGlu = {.activation = Activation::silu, .gated = true};

Routing routing_of(const MoeCase& moe) {
  return {.top_k = moe.top_k, .renormalize = true};
}

void check_case(const MoeCase& moe) {
  check_routing(routing_of(moe), moe.experts);
  check_size("an expert's gate and up", 2 * moe.inner_size, moe.hidden_size);
  for (const std::int64_t tokens : moe.tokens) {
    check_size("the input", tokens, moe.hidden_size);
  }
}

WeightSpec expert_spec(const MoeCase& moe, std::int64_t n, std::int64_t k) {
  const WeightSpec spec = {.scheme = expert_scheme(moe.scheme),
                           .element = moe.scheme.weights ? moe.scheme.weights->element : moe.dtype,
                           .n = n,
                           .k = k};
  validate(spec);
  return packed_spec(spec, moe.math);
}

WeightSpec up_spec(const MoeCase& moe) {
  return expert_spec(moe, 2 * moe.inner_size, moe.hidden_size);
}

WeightSpec down_spec(const MoeCase& moe) {
  return expert_spec(moe, moe.hidden_size, moe.inner_size);
}

/// Its rows are independent, unlike those of `random_matrix`, so that every expert is as likely.
QuantizedWeight random_router(const MoeCase& moe) {
  const Tensor weight = Tensor::allocate(DType::f32, {moe.experts, moe.hidden_size});
  std::mt19937_64 engine(kRouterSeed);
  std::bernoulli_distribution is_positive;
  std::ranges::generate(floats_in(weight), [&] { return is_positive(engine) ? 1.0F : -1.0F; });
  return quantize(convert(weight, moe.dtype), Scheme{});
}

ExpertReader random_expert(const MoeCase& moe, const WeightSpec& spec) {
  return [&moe, spec](std::int64_t /*expert*/) {
    Tensor weight = random_matrix(spec.n, spec.k, kExpertSeed);
    if (!moe.scheme.weights && weight.dtype() != moe.dtype) {
      weight = convert(weight, moe.dtype);
    }
    return ExpertWeight{.weight = quantize(weight, moe.scheme)};
  };
}

RoutedMlp random_layer(const MoeCase& moe, Device device) {
  return {{.router = RouterWeights{.weight = random_router(moe), .routing = routing_of(moe)},
           .experts = {.count = moe.experts,
                       .up = random_expert(moe, up_spec(moe)),
                       .down = random_expert(moe, down_spec(moe)),
                       .activation = kSwiGlu,
                       .repeats_first = true},
           .math = moe.math},
          device};
}

std::int64_t expert_bytes(const MoeCase& moe, Device device) {
  const WeightLayout& layout = backend_of(device.kind).layout;
  return layout.packed_bytes(up_spec(moe)) + layout.packed_bytes(down_spec(moe));
}

/// The bytes of the experts that so many tokens use.
std::int64_t bytes_in_use(const MoeCase& moe, std::int64_t tokens, Device device) {
  return std::llround(moe.experts_in_use(tokens) * static_cast<double>(expert_bytes(moe, device)));
}

double layer_seconds(Context& context, const MoeCase& moe, const RoutedMlp& layer,
                     std::int64_t tokens) {
  const std::int64_t turns = ceil_div(kMinInputTokens, tokens);
  const Tensor input = random_input(turns * tokens, moe.hidden_size, moe.dtype, context.device());
  const Tensor output = context.allocate(moe.dtype, {tokens, moe.hidden_size});
  const Matrix input_rows = as_matrix(input, "bench: the input");

  const Device device = context.device();
  Ring<RoutedMlp> layers(layer, moe.cold_layers(tokens, expert_bytes(moe, device), device),
                         &RoutedMlp::clone);
  std::int64_t turn = 0;
  return seconds_per_call(context, layers.size(), [&] {
    layers.next().forward(context, {.tokens = tokens, .dtype = moe.dtype},
                          {.input = {input_rows.row(turn++ % turns * tokens), input_rows.row_bytes},
                           .output = as_matrix(output, "bench: the output")});
  });
}

}  // namespace

double MoeCase::experts_in_use(std::int64_t token_count) const {
  const auto count = static_cast<double>(experts);
  const double passed_over = 1 - static_cast<double>(top_k) / count;
  return count * (1 - std::pow(passed_over, static_cast<double>(token_count)));
}

std::int64_t MoeCase::cold_layers(std::int64_t token_count, std::int64_t expert_bytes,
                                  Device device) const {
  // A graph replays its routes. On the host they change, so fewer layers do, and take less memory.
  const double least_experts = device.is_host() ? static_cast<double>(experts) / 4 : 0;
  const double counted = std::max(experts_in_use(token_count), least_experts);
  return cold_copies(std::llround(counted * static_cast<double>(expert_bytes)), device);
}

void prepare_moe(Context& context, const std::vector<MoeCase>& cases) {
  Preparation preparation(context.impl().hardware());
  for (const MoeCase& moe : cases) {
    check_case(moe);
    for (const std::int64_t tokens : moe.tokens) {
      Matmul::Problem product = {.rows = {.count = tokens * moe.top_k, .experts = moe.experts},
                                 .weight = down_spec(moe),
                                 .input = moe.dtype,
                                 .output = moe.dtype,
                                 .math = moe.math};
      preparation.add<Matmul>(product);
      product.rows.gathered = true;
      product.rows.sources = tokens;
      product.weight = up_spec(moe);
      product.epilogue = kSwiGlu;
      preparation.add<Matmul>(product);
    }
  }
  preparation.finish(context);
}

std::vector<MoeTiming> time_moe(Context& context, const MoeCase& moe) {
  check_case(moe);
  const Hardware& hardware = context.impl().hardware();
  const RoutedMlp layer = random_layer(moe, context.device());
  Preparation preparation(hardware);
  for (const std::int64_t tokens : moe.tokens) {
    layer.prepare(preparation, tokens, moe.dtype);
  }
  preparation.finish(context);

  std::vector<MoeTiming> timings;
  for (const std::int64_t tokens : moe.tokens) {
    const Experts::Kernels kernels =
        layer.explain({.tokens = tokens, .dtype = moe.dtype}, hardware);
    const std::int64_t bytes = round_up(bytes_in_use(moe, tokens, context.device()), 256);
    timings.push_back({.tokens = tokens,
                       .seconds = layer_seconds(context, moe, layer, tokens),
                       .read_seconds = read_seconds(context, bytes),
                       .up_kernel = kernels.up.kernel,
                       .down_kernel = kernels.down.kernel});
  }
  return timings;
}

}  // namespace narrowgauge::bench
