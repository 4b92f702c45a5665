#include "formats/samples.h"

#include "core/check.h"
#include "core/matrix.h"
#include "formats/blocks.h"
#include "formats/selection.h"
#include "support/expect.h"

namespace narrowgauge::test {

std::vector<Scheme> quantized_schemes() {
  using enum DType;
  constexpr ZeroPoints kInteger = ZeroPoints::integer;
  constexpr ZeroPoints kOffset = ZeroPoints::offset;
  std::vector<Scheme> schemes = {
      Scheme::named("w8a16").with_group_size(96),
      Scheme::named("w4a8-int8").with_group_size(Block::kWhole),
      Scheme::named("w4a8-fp8").with_group_size(Block::kWhole),
      Scheme::named("nvfp4").with_group_size(Block::kWhole),
      {.weights = Quantization{.block = kPerTensor},
       .activations = Quantization{.zero_points = kInteger}},
      {.weights = Scheme::named("w4a8-int8").weights,
       .activations = Quantization{.block = kPerTensor, .zero_points = kInteger}},
      {.weights = Quantization{i4, kPerRow, f16, kOffset, kPerTensor},
       .activations = Quantization{}},
      {.weights = Scheme::named("mxfp4").weights, .activations = Quantization{.element = e4m3}}};
  for (const Quantization& weights : {
           Quantization{i4, {.columns = 32}, f16},
           Quantization{i4, {.columns = 64}, f16, kInteger},
           Quantization{i8, {.columns = 32}, bf16, kOffset},
           Quantization{i4, kPerRow, f16, kOffset, kPerTensor},
           Quantization{i8, kPerTensor, bf16, kInteger},
           Quantization{i4, {.rows = 4, .columns = 64}, f32, kInteger, kPerRow},
           Quantization{e2m1, {.rows = 3}, bf16},
           Quantization{e4m3, {.columns = 32}, e8m0, ZeroPoints::none, kPerTensor},
           Scheme::named("nvfp4").weights.value(),
           Scheme::named("w4a8-int8").weights.value(),
       }) {
    schemes.push_back({.weights = weights});
  }
  for (const std::string_view name : Scheme::names()) {
    if (Scheme::named(name).weights) {
      schemes.push_back(Scheme::named(name));
    }
  }
  return schemes;
}

QuantizedWeight sample_weight(Random& random, const Scheme& scheme, const Shape& shape) {
  return quantize(tensor_of(DType::f32, shape, random.activations(shape[0], shape[1], 0.7F)),
                  scheme);
}

std::optional<QuantizedWeight> with_act_order(Random& random, const QuantizedWeight& weight,
                                              bool even) {
  const WeightSpec spec = spec_of(weight);
  const std::optional<Quantization>& activations = spec.scheme.activations;
  // Under another group's scale, QServe's codes need not fit int8.
  if (!spec.has_group_scales() || spec.code_operand() == DType::i8 ||
      (activations && !is_per_row_or_tensor(activations->block))) {
    return std::nullopt;
  }
  Indices groups;
  for (const std::int32_t position : random.permutation(spec.k)) {
    groups.push_back(even ? position / spec.group_size() : random.below(scale_shape(spec)[1]));
  }
  WeightTensors tensors = weight.tensors();
  tensors.groups = index_tensor(groups);
  tensors.input_multipliers = random.tensor(DType::f16, {spec.k});
  return QuantizedWeight(spec.scheme, tensors);
}

std::vector<Sample> sample_weights(Random& random) {
  std::vector<Sample> samples;
  std::vector<Scheme> schemes = quantized_schemes();
  schemes.emplace_back();
  for (const Scheme& scheme : schemes) {
    for (const std::int64_t most_rows : {1, 20, 300}) {
      const Shape shape = {1 + random.below(most_rows), 1 + random.below(400)};
      const QuantizedWeight weight = sample_weight(random, scheme, shape);
      const std::string description = concat(scheme.name(), " ", shape);
      samples.push_back({weight, description});
      for (const bool even : {true, false}) {
        if (const std::optional<QuantizedWeight> dealt = with_act_order(random, weight, even)) {
          samples.push_back({*dealt, description + (even ? ", act-order" : ", uneven groups")});
        }
      }
    }
  }
  return samples;
}

void expect_same_weight(const QuantizedWeight& actual, const QuantizedWeight& expected) {
  using Parts = WeightTensors;
  EXPECT_EQ(actual.scheme(), expected.scheme());
  EXPECT_TRUE(all_equal(actual.codes(), expected.codes()));
  for (const auto part : {&Parts::scales, &Parts::zeros, &Parts::outer_scales, &Parts::groups,
                          &Parts::input_multipliers}) {
    ASSERT_EQ((actual.tensors().*part).has_value(), (expected.tensors().*part).has_value());
    if (const std::optional<Tensor>& wanted = expected.tensors().*part) {
      EXPECT_EQ((actual.tensors().*part).value().dtype(), wanted->dtype());
      EXPECT_TRUE(all_equal((actual.tensors().*part).value(), *wanted));
    }
  }
  EXPECT_EQ(actual.tensors().input_scale, expected.tensors().input_scale);
  EXPECT_EQ(actual.tensors().input_zero_point, expected.tensors().input_zero_point);
}

}  // namespace narrowgauge::test
