#include "narrowgauge/operations.h"

#include <gmock/gmock.h>

#include <cmath>

#include "formats/numbers.h"
#include "layers/device_tensors.h"
#include "narrowgauge/interchange.h"
#include "support/expect.h"
#include "support/quantizations.h"

// Expected values are worked out by hand from each operation's definition.
namespace narrowgauge::test {
namespace {

using enum DType;
using Floats = std::vector<float>;
using testing::FloatNear;
using testing::Pointwise;

using Operations = ContextTest;

TEST_P(Operations, QuantizesTokensWithAClampAndSums) {
  QuantizedTensor y = QuantizedTensor::allocate(context(), {.quantization = kInt8Tokens}, {1, 4});
  y.sums = context().allocate(f32, {1, 1});
  quantize(context(), row({1, -3, 500, 5}), y, {.clamp = Clamp{.low = -254, .high = 254}});
  EXPECT_EQ(read(y.codes), Floats({0, -2, 127, 2}));
  EXPECT_EQ(read(y.scales), Floats{2});
  EXPECT_EQ(read(*y.sums), Floats{257});
}

TEST_P(Operations, QuantizesTokensWithAZeroPointOrABound) {
  const QuantizedTensor skewed = quantized(row({-10, 0, 500}), {with_zeros(kInt8Tokens)});
  EXPECT_EQ(read(skewed.codes), Floats({-128, -123, 127}));
  EXPECT_EQ(read(skewed.zeros.value()), Floats{-123});
  EXPECT_EQ(values_of(dequantized(skewed)), Floats({-10, 0, 500}));

  const QuantizedTensor bounded =
      quantized(row({0.6F, 34, 5000}), {kFp8Tokens}, {.upper_bound = 896});
  EXPECT_EQ(read(bounded.codes), Floats({0.3125F, 16, 448}));
  EXPECT_EQ(read(bounded.scales), Floats{2});
}

TEST_P(Operations, GivesZerosAScaleThatItsTypeHolds) {
  const QuantizedTensor y = quantized(row({0, 0}), {in_blocks(i8, Block::kWhole, f16)});
  EXPECT_EQ(read(y.codes), Floats({0, 0}));
  EXPECT_EQ(read(y.scales), Floats{0x1p-24F});
}

TEST_P(Operations, ScalesATensorByItsOwnLargestOrByAStaticScale) {
  const Tensor x = on_device(tensor_of(f32, {2, 2}, {4, -6, 254, 1}));
  const auto check = [&](const QuantizeOptions& options) {
    const QuantizedTensor y = quantized(x, {kInt8Tensor}, options);
    EXPECT_EQ(read(y.codes), Floats({2, -3, 127, 0}));
    EXPECT_EQ(read(y.scales), Floats{2});
  };
  check({});
  check({.scale = StaticScale{.value = 2.0F}});
  check({.scale = StaticScale{.value = row({0.5F}), .reciprocal = true}});
}

TEST_P(Operations, QuantizesAlongAnAxis) {
  const Tensor x = on_device(tensor_of(f32, {1, 3, 2}, {14, 1, -6, 7, 0, -28}));
  const QuantizedTensor by_index =
      quantized(x, {.quantization = {.element = i8, .block = kEachIndex}, .axis = 1},
                {.scale = StaticScale{.value = row({1, 2, 4})}});
  EXPECT_EQ(read(by_index.codes), Floats({14, 1, -3, 4, 0, -7}));
  EXPECT_EQ(values_of(dequantized(by_index)), Floats({14, 1, -6, 8, 0, -28}));

  const QuantizedTensor in_pairs =
      quantized(x, {.quantization = in_blocks(i4, 2, f32), .axis = -2});
  EXPECT_EQ(in_pairs.scales.shape(), Shape({1, 2, 2}));
  EXPECT_THAT(read(in_pairs.scales), Pointwise(FloatNear(1e-9), Floats{2, 1, 0, 4}));
  EXPECT_EQ(read(in_pairs.codes), Floats({7, 1, -3, 7, 0, -7}));
}

TEST_P(Operations, FollowsEachMxScaleRule) {
  const auto scales = [&](DType element, ScaleRule rule, const Floats& largest) {
    const Tensor x = on_device(tensor_of(f32, {std::ssize(largest), 1}, largest));
    return read(quantized(x, {mx(element, rule)}).scales);
  };
  using enum ScaleRule;
  EXPECT_EQ(scales(e2m1, floor, {6, 6.5, 7, 0}), Floats({1, 1, 1, 0x1p-127F}));
  EXPECT_EQ(scales(e2m1, ratio_ceil, {6, 6.5, 7}), Floats({1, 2, 2}));
  EXPECT_EQ(scales(e2m1, rounded, {6, 6.5, 7}), Floats({1, 1, 2}));
  EXPECT_EQ(scales(e2m1, ceil, {6, 6.5, 7}), Floats({2, 2, 2}));
  EXPECT_EQ(scales(e4m3, ratio_ceil, {448, 480}), Floats({1, 2}));
}

TEST_P(Operations, QuantizesNvfp4WithTheRoundedBlockScale) {
  Floats values(18);
  values[0] = 2688 * 2;
  values[1] = 896;
  // 17 rounds to 16, so 50 / 32 gives 1.5 and 204 / 32 saturates.
  values[16] = 17 * 6 * 2;
  values[17] = 50;
  const QuantizedTensor y = quantized(row(values), {nvfp4(kPerTensor)});
  EXPECT_EQ(read(y.outer_scales.value()), Floats{2});
  EXPECT_EQ(read(y.scales), Floats({448, 16}));
  values[16] = 192;
  values[17] = 48;
  EXPECT_EQ(values_of(dequantized(y)), values);
}

TEST_P(Operations, RoundsGroupScalesUpToPowersOfTwo) {
  const Tensor x = on_device(tensor_of(f32, {2, 1}, {448, 449}));
  EXPECT_EQ(read(quantized(x, {kFp8Groups}, {.power_of_two_scales = true}).scales), Floats({1, 2}));
}

TEST_P(Operations, WritesSwizzledScalesDirectly) {
  const Tensor x = on_device(Random(1).tensor(bf16, {130, 160}));
  const Tensor plain = on_host(quantized(x, {mx(e4m3)}).scales);
  for (const ScaleLayout layout : {ScaleLayout::swizzled_128x4, ScaleLayout::swizzled_8x4}) {
    const QuantizedTensor y = quantized(x, {.quantization = mx(e4m3), .scale_layout = layout});
    EXPECT_TRUE(all_equal(on_host(y.scales), swizzle_scales(plain, layout)));
  }
}

TEST_P(Operations, NormalisesSeveralAxesAfterAddingAResidual) {
  const Shape shape = {1, 2, 2};
  const Tensor x = on_device(tensor_of(f32, shape, {1, 2, 3, 4}));
  const Tensor residual = on_device(tensor_of(f32, shape, {0, -1, 2, 1}));
  const Tensor y = context().allocate(f32, shape);
  // The sums 1, 1, 5, 5 have a mean of 3 and a deviation of 2. The bias starts off its alignment.
  const Tensor bias = row({0, 1, 1, 1, 2}).slice(1, 1, 5);
  norm(context(), x, y,
       {.kind = NormKind::layer,
        .epsilon = 0,
        .axes = 2,
        .weight = on_device(tensor_of(f32, {2, 2}, {1, 2, 3, 4})),
        .bias = Tensor::view(bias.data(), f32, {2, 2}, {.device = GetParam()}),
        .residual = residual,
        .residual_sum = residual});
  EXPECT_THAT(read(y), Pointwise(FloatNear(1e-5), Floats{0, -1, 4, 6}));
  EXPECT_EQ(read(residual), Floats({1, 1, 5, 5}));
}

TEST_P(Operations, FusesANormWithAnyQuantizer) {
  const Shape shape = {3, 4, 64};
  const Tensor x = on_device(Random(1).tensor(bf16, shape));
  const Tensor normed = context().allocate(bf16, shape);
  for (const int axes : {1, 2}) {
    norm(context(), x, normed, {.axes = axes});
    for (const Quantization& format :
         {kInt8Tokens, kFp8Tensor, nvfp4(kPerTensor), in_blocks(i4, 8, f16)}) {
      const QuantizedTensor y = QuantizedTensor::allocate(context(), {format}, shape);
      norm(context(), x, y, {.axes = axes});
      EXPECT_TRUE(all_equal(dequantized(y), dequantized(quantized(normed, {format}))));
    }
  }
  const QuantizedTensor merged = QuantizedTensor::allocate(context(), {kInt8Tokens}, {3, 256});
  norm(context(), x, merged, {.axes = 2});
  const Tensor rows = Tensor::view(normed.data(), bf16, {3, 256}, {.device = GetParam()});
  EXPECT_TRUE(all_equal(dequantized(merged), dequantized(quantized(rows, {kInt8Tokens}))));
}

TEST_P(Operations, GatesTheSecondHalfByTheFirst) {
  const Tensor x = row({-1, 2, 127, 5, 3, 2});
  const Tensor y = context().allocate(f32, {1, 3});
  gated_activation(context(), x, y, Activation::silu);
  EXPECT_THAT(read(y), Pointwise(FloatNear(1e-4), Floats{-1.344707F, 5.284782F, 254}));
  const QuantizedTensor codes = QuantizedTensor::allocate(context(), {kInt8Tokens}, {1, 3});
  gated_activation(context(), x, codes, Activation::relu);
  EXPECT_EQ(read(codes.codes), Floats({0, 3, 127}));
}

TEST_P(Operations, ReachesRowsPast2To31) {
  const Tensor dense = on_device(Random(1).tensor(bf16, {kFarRows, 64}));
  const Tensor expected = context().allocate(bf16, dense.shape());
  const Tensor rows = far_apart(dense, 128);
  for (const Quantization& format : {mx(e4m3), in_blocks(i4, 8, f16)}) {
    dequantize(context(), quantized(rows.slice(1, 0, 64), {format}), rows.slice(1, 64, 128));
    dequantize(context(), quantized(dense, {format}), expected);
    EXPECT_EQ(read_rows(rows.slice(1, 64, 128)), read_rows(expected));
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(Operations);

class OperationArguments : public testing::Test {
 protected:
  [[nodiscard]] QuantizedTensor output(const QuantizedFormat& format) {
    return QuantizedTensor::allocate(context, format, x.shape());
  }

  Context context{Device::reference()};
  Tensor x = Random(1).tensor(f32, {3, 64});
  Tensor y = Tensor::allocate(f32, {3, 64});
};

TEST_F(OperationArguments, MustMatchInTypeShapeAndDevice) {
  QuantizedTensor codes = output({kInt8Tokens});
  EXPECT_REFUSED(quantize(context, convert(x, i8), codes), "x must be float32");
  EXPECT_REFUSED(quantize(context, x.slice(1, 0, 5), codes), "the shape [3, 5], got [3, 64]");
  const Tensor elsewhere = Tensor::view(x.data(), f32, x.shape(), {.device = Device::cuda()});
  EXPECT_REFUSED(quantize(context, elsewhere, codes), "reference, got cuda:0");
  codes.zeros = Tensor::allocate(i32, {3, 1});
  EXPECT_REFUSED(dequantize(context, codes, y), "takes no zeros");
  EXPECT_REFUSED(norm(context, x, convert(y, f16)), "the type of x, float32, got float16");
  EXPECT_REFUSED(norm(context, x, x), "must not overlap");
  EXPECT_REFUSED(norm(context, x, y, {.axes = 3}), "3 axes of the shape [3, 64]");
  EXPECT_REFUSED(norm(context, x, y, {.weight = x}), "must be float32 [64], got float32 [3, 64]");
  EXPECT_REFUSED(norm(context, x, y, {.residual_sum = y}), "needs a residual");
  EXPECT_REFUSED(gated_activation(context, x, y, Activation::silu), "[3, 32], got [3, 64]");
}

TEST_F(OperationArguments, MustBeUsableNumbers) {
  const QuantizedTensor codes = output({kInt8Tensor});
  for (const float scale : {0.0F, -1.0F, INFINITY, NAN}) {
    const std::string text = concat("finite and positive, got ", scale);
    EXPECT_REFUSED(quantize(context, x, codes, {.scale = StaticScale{scale}}), text);
    EXPECT_REFUSED(quantize(context, x, codes, {.scale = StaticScale{tensor_of(f32, {}, {scale})}}),
                   text);
  }
  const QuantizedTensor half = output({{.block = kPerTensor, .scale_type = f16}});
  EXPECT_REFUSED(quantize(context, x, half, {.scale = StaticScale{1e5F}}), "65504, got 100000");
  EXPECT_REFUSED(quantize(context, x, codes, {.clamp = Clamp{2, 1}}), "got 2 and 1");
  EXPECT_REFUSED(norm(context, x, y, {.epsilon = -1}), "got -1");
}

TEST_F(OperationArguments, MustSuitTheFormat) {
  const QuantizedTensor tokens = output({kInt8Tokens});
  EXPECT_REFUSED(quantize(context, x, tokens, {.scale = StaticScale{}}), "a static scale needs");
  EXPECT_REFUSED(quantize(context, x, tokens, {.upper_bound = 1}), "an upper bound needs");
  EXPECT_REFUSED(quantize(context, x, tokens, {.power_of_two_scales = true}), "powers of two");
  EXPECT_REFUSED(quantize(context, x, output({{.block = kEachIndex}})), "static scale is needed");
  EXPECT_REFUSED(output({.quantization = kInt8Tokens, .axis = 2}), "[3, 64] has no axis 2");
  EXPECT_REFUSED(output({.quantization = kFp8Groups, .scale_layout = ScaleLayout::swizzled_8x4}),
                 "can be swizzled, got float8_e4m3fn with float32 scales per 1x128");
}

}  // namespace
}  // namespace narrowgauge::test
