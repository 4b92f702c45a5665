#include "bench/linear.h"

#include <algorithm>
#include <string_view>

#include "bench/timing.h"
#include "core/check.h"
#include "formats/numbers.h"
#include "layers/projection.h"
#include "model/random_model.h"

namespace narrowgauge::bench {
namespace {

constexpr std::uint64_t kWeightSeed = 1;

Matmul::Problem problem_of(const LinearCase& linear, std::int64_t rows) {
  check_size("the weight", linear.out_features, linear.in_features);
  check_size("the input", rows, linear.in_features);
  check_size("the output", rows, linear.out_features);
  const Scheme& scheme = linear.scheme;
  const WeightSpec weight = {.scheme = scheme,
                             .element = scheme.weights ? scheme.weights->element : linear.dtype,
                             .n = linear.out_features,
                             .k = linear.in_features};
  validate(weight);
  return {.rows = {.count = rows},
          .weight = packed_spec(weight, linear.math),
          .input = linear.dtype,
          .output = linear.dtype,
          .math = linear.math};
}

/// For each row count, its kernel or the refusal, and no times yet.
std::vector<LinearTiming> choose_kernels(const LinearCase& linear, const Hardware& hardware) {
  std::vector<LinearTiming> timings;
  for (const std::int64_t rows : linear.rows) {
    const Matmul::Problem problem = problem_of(linear, rows);
    try {
      timings.push_back(
          {.rows = rows, .kernel = choose<Matmul>(problem, hardware, linear.kernel).kernel});
    } catch (const InvalidArgument& refusal) {
      timings.push_back({.rows = rows, .refusal = refusal.what()});
    }
  }
  return timings;
}

/// The copies of one packed weight, and the calls that are timed on them.
class LinearBench {
 public:
  LinearBench(Context& context, const LinearCase& linear, const Projection& projection)
      : context_(context),
        linear_(linear),
        weights_(projection, cold_copies(projection.packed_bytes(), context.device()),
                 &Projection::clone) {}

  void measure(LinearTiming& timing) {
    const Tensor input =
        random_input(timing.rows, linear_.in_features, linear_.dtype, context_.device());
    const Tensor output = context_.allocate(linear_.dtype, {timing.rows, linear_.out_features});
    const Matrix output_rows = as_matrix(output, "bench: the output");
    const CallShape shape = {
        .rows = {.count = timing.rows}, .input = linear_.dtype, .output = linear_.dtype};
    timing.seconds = seconds(input, [&](const Tensor& values) {
      weights_.next().forward(
          context_, shape, {.input = as_matrix(values, "bench: the input"), .output = output_rows});
    });

    if (const std::optional<InputForm> form = weights_.front().input_form()) {
      QuantizedTensor quantized = QuantizedTensor::allocate(context_, form->format, input.shape());
      quantize(context_, input, quantized, form->options);
      timing.prequantized_seconds = seconds(quantized.codes, [&](const Tensor& codes) {
        quantized.codes = codes;
        weights_.next().forward(context_, quantized, linear_.dtype, output_rows);
      });
    }
  }

 private:
  template <class Call>
  double seconds(const Tensor& input, const Call& call) {
    const auto copy = [&](const Tensor& first) {
      Tensor another = context_.allocate(first.dtype(), first.shape());
      context_.copy(first, another);
      return another;
    };
    // An input takes turns only as often as a weight does, however small it is.
    const std::int64_t bytes = std::ssize(bytes_in(input));
    Ring<Tensor> inputs(input, std::min(cold_copies(bytes, context_.device()), weights_.size()),
                        copy);
    return seconds_per_call(context_, weights_.size(), [&] { call(inputs.next()); });
  }

  Context& context_;
  const LinearCase& linear_;
  Ring<Projection> weights_;
};

Projection random_projection(const LinearCase& linear, Device device) {
  Tensor weight = random_matrix(linear.out_features, linear.in_features, kWeightSeed);
  if (!linear.scheme.weights && weight.dtype() != linear.dtype) {
    weight = convert(weight, linear.dtype);
  }
  return {quantize(weight, linear.scheme), device, {.kernel = linear.kernel, .math = linear.math}};
}

}  // namespace

void prepare_linear(Context& context, const std::vector<LinearCase>& cases) {
  const Hardware& hardware = context.impl().hardware();
  Preparation preparation(hardware);
  for (const LinearCase& linear : cases) {
    for (const LinearTiming& timing : choose_kernels(linear, hardware)) {
      if (!timing.refusal.empty()) {
        continue;
      }
      const Matmul::Problem problem = problem_of(linear, timing.rows);
      preparation.add<Matmul>(problem, linear.kernel);
      if (problem.quantizes()) {
        preparation.add<Matmul>(problem.after_prologue(), linear.kernel);
      }
    }
  }
  preparation.finish(context);
}

LinearResult time_linear(Context& context, const LinearCase& linear) {
  LinearResult result = {.timings = choose_kernels(linear, context.impl().hardware())};
  const Projection projection = random_projection(linear, context.device());
  result.packed_bytes = projection.packed_bytes();
  result.read_seconds = read_seconds(context, result.packed_bytes);
  LinearBench bench(context, linear, projection);
  for (LinearTiming& timing : result.timings) {
    if (timing.refusal.empty()) {
      bench.measure(timing);
    }
  }
  return result;
}

}  // namespace narrowgauge::bench
