#include <algorithm>
#include <cmath>
#include <limits>

#include "core/matrix.h"
#include "formats/blocks.h"
#include "formats/canonical.h"
#include "formats/join.h"
#include "formats/numbers.h"
#include "formats/samples.h"
#include "formats/selection.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Values = std::vector<float>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

TEST(QuantizedWeights, CheckTheirTensors) {
  const Scheme fp8 = Scheme::named("w8a8-fp8");
  const Tensor codes = tensor_of(e4m3, {2, 2}, {1, 2, 3, 4});
  const Tensor scales = tensor_of(f32, {2, 1}, {1, -2});
  const auto build = [&](const WeightTensors& tensors) { return QuantizedWeight(fp8, tensors); };

  EXPECT_EQ(build({codes, scales}).codes().data(), codes.data());
  EXPECT_EQ(values_of(dequantize(build({codes.transposed(), scales}))), Values({1, 3, -4, -8}));
  EXPECT_REFUSED(build({codes}), "needs scales");
  EXPECT_REFUSED(QuantizedWeight({}, {scales, scales}), "takes no scales");
  EXPECT_REFUSED(build({convert(codes, i8), scales}), "must be float8_e4m3fn, got int8");
  EXPECT_REFUSED(build({codes, scales.transposed()}), "must be float32 [2, 1], got float32 [1, 2]");
  EXPECT_REFUSED(build({codes, tensor_of(f32, {2, 1}, {1, kNan})}), "got nan at [1, 0]");
  EXPECT_REFUSED(build({tensor_of(e4m3, {2, 2}, {1, 2, 3, -kNan}), scales}),
                 "NaN, got one in row 1");
}

/// `change` applied to the tensors of a valid `[2, 40]` weight.
template <class Change>
QuantizedWeight changed(const Scheme& scheme, const Change& change) {
  WeightTensors tensors = quantize(Random(1).tensor(f32, {2, 40}), scheme).tensors();
  change(tensors);
  return {scheme, tensors};
}

template <class Member, class Value>
QuantizedWeight with(const Scheme& scheme, Member WeightTensors::*member, const Value& value) {
  return changed(scheme, [&](WeightTensors& tensors) { tensors.*member = value; });
}

TEST(QuantizedWeights, CheckZerosAndOuterScales) {
  const Scheme qserve = Scheme::named("w4a8-int8");
  const Scheme nvfp4 = Scheme::named("nvfp4");
  const Scheme offsets = {.weights = Quantization{i4, kPerRow, f16, ZeroPoints::offset}};
  constexpr auto kZeros = &WeightTensors::zeros;
  constexpr auto kOuter = &WeightTensors::outer_scales;
  constexpr auto kScales = &WeightTensors::scales;
  EXPECT_REFUSED(with(qserve, kZeros, std::nullopt), "w4a8-int8 needs zeros, got none");
  EXPECT_REFUSED(with(nvfp4, kZeros, tensor_of(i8, {1}, {0})), "nvfp4 takes no zeros");
  EXPECT_REFUSED(with(qserve, kZeros, tensor_of(u8, {2}, {0, 0})),
                 "must be int8 [2, 1], got uint8");
  EXPECT_REFUSED(with(qserve, kZeros, tensor_of(i8, {2}, {0, 8})), "-8 to 7, got 8 at [1, 0]");
  EXPECT_REFUSED(with(offsets, kZeros, tensor_of(f16, {2}, {1e9F, 0})),
                 "finite, got inf at [0, 0]");
  EXPECT_REFUSED(with(qserve, kScales, tensor_of(u8, {2}, {1, 100})),
                 "(code - zero) x scale must be -128 to 127, got ");
  EXPECT_REFUSED(with(nvfp4, kOuter, std::nullopt), "needs outer scales");
  EXPECT_REFUSED(with(nvfp4, kOuter, tensor_of(f32, {2}, {1, 1})),
                 "float32 [1, 1], got float32 [2]");
  EXPECT_REFUSED(with(nvfp4, kOuter, tensor_of(f32, {}, {kNan})), "outer scales must be finite");
  EXPECT_REFUSED(with(nvfp4, kScales, tensor_of(e4m3, {2, 3}, {1, 1, 1, 1, 1, kNan})),
                 "nan at [1, 2]");
  EXPECT_REFUSED(with(Scheme::named("mxfp8"), kScales, tensor_of(e8m0, {2, 2}, {1, kNan, 1, 1})),
                 "nan at [0, 1]");
}

TEST(QuantizedWeights, CheckWhatConcernsTheInput) {
  const Scheme int4 = Scheme::named("w4a16").with_group_size(32);
  constexpr auto kGroups = &WeightTensors::groups;
  constexpr auto kMultipliers = &WeightTensors::input_multipliers;
  constexpr auto kInputScale = &WeightTensors::input_scale;
  Indices groups(40);
  EXPECT_REFUSED(with(Scheme::named("mxfp4"), kGroups, index_tensor(groups)), "takes no groups");
  EXPECT_REFUSED(with({}, kGroups, index_tensor(groups)), "none takes no groups");
  EXPECT_REFUSED(with(int4, kGroups, index_tensor({0, 1})), "must be int32 [40], got int32 [2]");
  groups[7] = 2;
  EXPECT_REFUSED(with(int4, kGroups, index_tensor(groups)), "must be 0 to 1, got 2 at [7]");
  groups[3] = -1;
  EXPECT_REFUSED(with(int4, kGroups, index_tensor(groups)), "got -1 at [3]");
  EXPECT_REFUSED(with(int4, kMultipliers, index_tensor(groups)), "bfloat16, got int32");
  EXPECT_REFUSED(with(int4, kMultipliers, tensor_of(f16, {40}, Values(40, kNan))),
                 "must be finite");
  for (const float scale : {0.0F, -1.0F, kNan, std::numeric_limits<float>::infinity()}) {
    EXPECT_REFUSED(with(Scheme::named("nvfp4"), kInputScale, scale), "finite and positive");
  }
  EXPECT_REFUSED(with(Scheme::named("w8a8-fp8-block"), kInputScale, 1.0F), "takes no input scale");
  EXPECT_REFUSED(with(Scheme::named("w8a8-int8"), &WeightTensors::input_zero_point, 3),
                 "needs an input scale and activations with zero points, got 3");
}

TEST(QuantizedWeights, TakeScalarsAndChannelsWithoutTheirUnitAxes) {
  constexpr auto kScales = &WeightTensors::scales;
  for (const Shape& shape : {Shape{}, Shape{1}, Shape{1, 1}}) {
    EXPECT_EQ(with(Scheme::named("w8a8-fp8-tensor"), kScales, tensor_of(f32, shape, {2}))
                  .scales()
                  .value()
                  .shape(),
              Shape({1, 1}));
  }
  const Values spaced = {2, 0, 3};
  const Tensor strided = Tensor::view(spaced.data(), f32, {2}, {.strides = {2}});
  EXPECT_TRUE(all_equal(with(Scheme::named("w8a16"), kScales, strided).scales().value(),
                        tensor_of(f32, {2, 1}, {2, 3})));
}

Values values_or_none(const std::optional<Tensor>& tensor) {
  return tensor ? values_of(*tensor) : Values();
}

/// From the definitions in scheme.h, one element at a time.
Tensor defined_values(const QuantizedWeight& weight) {
  const WeightTensors& tensors = weight.tensors();
  Values values = values_of(tensors.codes);
  const Values scales = values_or_none(tensors.scales);
  const Values zeros = values_or_none(tensors.zeros);
  const Values outer = values_or_none(tensors.outer_scales);
  const Values groups = values_or_none(tensors.groups);
  for (std::int64_t i = 0; i < std::ssize(values) && !scales.empty(); ++i) {
    const Quantization& format = weight.scheme().weights.value();
    const std::int64_t row = i / weight.in_features();
    const std::int64_t column = i % weight.in_features();
    const std::int64_t block =
        block_index(row, format.block.rows) * columns_of(tensors.scales.value()) +
        (groups.empty() ? block_index(column, format.block.columns) : std::lround(groups[column]));
    values[i] -= format.zero_points == ZeroPoints::integer ? zeros[block] : 0;
    values[i] *= scales[block];
    values[i] += format.zero_points == ZeroPoints::offset ? zeros[block] : 0;
    values[i] *= outer.empty() ? 1 : outer[outer.size() == 1 ? 0 : row];
  }
  return tensor_of(f32, tensors.codes.shape(), values);
}

TEST(Dequantize, FollowsTheDefinition) {
  Random random(1);
  for (const auto& [weight, description] : sample_weights(random)) {
    EXPECT_TRUE(all_equal(dequantize(weight), defined_values(weight))) << description;
  }
}

void expect_canonical_form(const QuantizedWeight& weight) {
  const WeightSpec spec = spec_of(weight);
  EXPECT_EQ(canonical(spec), spec);
  EXPECT_FALSE(weight.tensors().groups || weight.tensors().input_multipliers);
  if (const std::optional<Quantization>& format = spec.scheme.weights) {
    EXPECT_EQ(format->block.rows, 1);
    EXPECT_EQ(format->outer_block.value_or(kPerRow), kPerRow);
    EXPECT_TRUE(spec.has_group_scales() || (format->scale_type == f32 && !format->outer_block &&
                                            format->zero_points != ZeroPoints::offset));
  }
}

TEST(Canonical, StandsForTheSameValues) {
  Random random(2);
  for (const auto& [weight, description] : sample_weights(random)) {
    SCOPED_TRACE(description);
    const CanonicalWeight form = canonical(weight);
    const QuantizedWeight& view = form.weight;
    const WeightRemainder& remainder = form.remainder;
    expect_canonical_form(view);
    Tensor values = dequantize(view);
    if (remainder.column_order) {
      values = take_columns(values,
                            inverse_of(indices_in(*remainder.column_order), weight.in_features()));
    } else {
      EXPECT_EQ(view.codes().data(), weight.codes().data());
    }
    Values offsets = values_or_none(remainder.channel_offsets);
    offsets.resize(weight.out_features());
    Values sums = values_of(values);
    for (std::int64_t i = 0; i < std::ssize(sums); ++i) {
      sums[i] += offsets[i / weight.in_features()];
    }
    // Folding a channel's two scales moves one rounding, and splitting off its offset another.
    EXPECT_TRUE(all_near(
        tensor_of(f32, values.shape(), sums), dequantize(weight), [&](const Element& element) {
          return (std::abs(element.value) + 2 * std::abs(offsets[element.row])) * 0x1p-22;
        }));
    if (!description.ends_with("uneven groups")) {
      EXPECT_EQ(form.spec(), canonical(spec_of(weight)));
    }
  }
}

TEST(Canonical, FindsWideScalesInTheValues) {
  const Scheme blocks = Scheme::named("w8a8-fp8-block");
  const auto weight = [&](std::int64_t n, int seed) {
    return Random(seed).weight({.scheme = blocks, .element = DType::e4m3, .n = n, .k = 200});
  };
  const auto is_wide = [](const QuantizedWeight& merged) {
    return canonical(merged).spec().has_wide_scales;
  };
  EXPECT_TRUE(is_wide(weight(300, 1)));
  EXPECT_TRUE(is_wide(interleave(weight(300, 1), weight(300, 2))));
  EXPECT_TRUE(is_wide(join(std::array{weight(128, 1), weight(70, 2)})));
  EXPECT_FALSE(is_wide(join(std::array{weight(70, 1), weight(128, 2)})));

  Scheme outer = blocks;
  outer.weights.value().outer_block = kPerRow;
  EXPECT_FALSE(
      is_wide(Random(1).weight({.scheme = outer, .element = DType::e4m3, .n = 300, .k = 200})));
}

TEST(Canonical, IsUndoneExactly) {
  Random random(3);
  for (const auto& [weight, description] : sample_weights(random)) {
    SCOPED_TRACE(description);
    const auto [view, remainder] = canonical(weight);
    const QuantizedWeight restored = restore(view, remainder);
    EXPECT_EQ(spec_of(restored), spec_of(weight));
    EXPECT_TRUE(all_equal(restored.codes(), weight.codes()));
    for (const auto part :
         {&WeightTensors::scales, &WeightTensors::zeros, &WeightTensors::outer_scales,
          &WeightTensors::groups, &WeightTensors::input_multipliers}) {
      EXPECT_EQ(values_or_none(restored.tensors().*part), values_or_none(weight.tensors().*part));
    }
    if (spec_of(view) == spec_of(weight) && !description.ends_with("uneven groups")) {
      EXPECT_FALSE(remainder.scales || remainder.zeros || remainder.outer_scales);
    }
  }
}

TEST(Canonical, SortsStablyAndPadsUnevenGroups) {
  const Scheme scheme = {.weights = Quantization{i4, {.columns = 64}, f16, ZeroPoints::integer}};
  const auto [view, remainder] = canonical({scheme,
                                            {.codes = tensor_of(i4, {1, 4}, {1, 2, 3, 4}),
                                             .scales = tensor_of(f16, {1, 3}, {1, 7, 10}),
                                             .zeros = tensor_of(i8, {1, 3}, {-1, 7, 1}),
                                             .groups = index_tensor({2, 0, 2, 0})}});
  Indices order(64, -1);
  Values values(64);
  for (const auto& [position, column, value] :
       {Element{0, 1, 3}, Element{1, 3, 5}, Element{32, 0, 0}, Element{33, 2, 20}}) {
    order[position] = column;
    values[position] = static_cast<float>(value);
  }
  EXPECT_EQ(spec_of(view).group_size(), 32);
  EXPECT_EQ(indices_in(remainder.column_order.value()), order);
  EXPECT_EQ(values_of(dequantize(view)), values);
}

TEST(Canonical, MovesNothingForGroupsThatAreInOrder) {
  Indices groups(40);
  EXPECT_FALSE(canonical(with(Scheme::named("w8a16"), &WeightTensors::groups, index_tensor(groups)))
                   .remainder.column_order);
  std::fill(groups.begin() + 32, groups.end(), 1);
  const Scheme grouped = Scheme::named("w8a16").with_group_size(32);
  EXPECT_FALSE(canonical(with(grouped, &WeightTensors::groups, index_tensor(groups)))
                   .remainder.column_order);
}

TEST(Canonical, GivesQServesScaledZerosBackToTheBit) {
  const Values s1 = {0x1.234p-7F, 0x1.ffcp-3F};
  const Values sz = {round_to(f16, 13 * s1[0]), round_to(f16, 3 * s1[1])};
  const Scheme scheme = {.weights = Quantization{i4, kPerRow, f32, ZeroPoints::offset},
                         .activations = Quantization{}};
  const auto [view, remainder] =
      canonical({scheme,
                 {.codes = tensor_of(i4, {2, 1}, {-8, 7}),
                  .scales = tensor_of(f32, {2}, s1),
                  .zeros = tensor_of(f32, {2}, {8 * s1[0] - sz[0], 8 * s1[1] - sz[1]})}});
  EXPECT_EQ(values_of(dequantize(view)), Values({0, 15 * s1[1]}));
  EXPECT_EQ(values_of(remainder.channel_offsets.value()), Values({-sz[0], -sz[1]}));
}

TEST(Canonical, KeepsTheCalibrationAndSumsIntegerWeights) {
  const Scheme scheme = {.weights = Scheme::named("w4a8-int8").weights,
                         .activations = Quantization{.zero_points = ZeroPoints::integer}};
  const auto [view, remainder] = canonical({scheme,
                                            {.codes = tensor_of(i4, {2, 3}, {1, 2, 3, -8, 7, 0}),
                                             .scales = tensor_of(u8, {2}, {10, 3}),
                                             .zeros = tensor_of(i8, {2}, {-1, 2}),
                                             .outer_scales = tensor_of(f32, {2}, {0.5F, 4}),
                                             .input_scale = 0.25F,
                                             .input_zero_point = -7}});
  EXPECT_EQ(values_of(remainder.weight_sums.value()), Values({90, -21}));
  EXPECT_FALSE(view.tensors().input_scale);
  EXPECT_EQ(restore(view, remainder).tensors().input_scale, 0.25F);
  EXPECT_EQ(restore(view, remainder).tensors().input_zero_point, -7);
}

}  // namespace
}  // namespace narrowgauge::test
