#include <algorithm>
#include <cmath>

#include "formats/numbers.h"
#include "formats/samples.h"
#include "layers/device_tensors.h"
#include "layers/projection.h"
#include "narrowgauge/weight_preparation.h"
#include "ops/cases.h"
#include "support/expect.h"
#include "support/quantizations.h"

namespace narrowgauge::test {
namespace {

using enum DType;

constexpr std::int64_t kM = 19;
constexpr std::int64_t kN = 105;
constexpr std::int64_t kK = 200;

QuantizedWeight weight_in(const Scheme& scheme) {
  const DType element = scheme.weights ? scheme.weights->element : bf16;
  return Random(1).weight({.scheme = scheme, .element = element, .n = kN, .k = kK});
}

Tensor random_input() {
  return tensor_of(bf16, {kM, kK}, Random(2).activations(kM, kK));
}

/// x wᵀ of host matrices, summed in double.
Tensor product(const Tensor& x, const Tensor& w) {
  const std::vector<float> a = values_of(x);
  const std::vector<float> b = values_of(w);
  const std::int64_t k = columns_of(x);
  std::vector<float> sums;
  for (std::int64_t m = 0; m < rows_of(x); ++m) {
    for (std::int64_t n = 0; n < rows_of(w); ++n) {
      double sum = 0;
      for (std::int64_t i = 0; i < k; ++i) {
        sum += static_cast<double>(a[m * k + i]) * b[n * k + i];
      }
      sums.push_back(static_cast<float>(sum));
    }
  }
  return tensor_of(f32, {rows_of(x), rows_of(w)}, sums);
}

/// Within `fraction` of the root mean square of the expected row.
testing::AssertionResult rows_near(const Tensor& actual, const Tensor& expected, double fraction) {
  return all_near(actual, expected, [&](const Element& element) {
    double squares = 0;
    for (const double value : values_of(expected.slice(0, element.row, element.row + 1))) {
      squares += value * value;
    }
    return fraction * std::sqrt(squares / static_cast<double>(columns_of(expected)));
  });
}

class LinearFormats : public ContextTest {
 protected:
  /// A GPU may round each weight to bf16, and its FP8 sums keep 13 bits; a CPU sums in fp32.
  [[nodiscard]] static double tolerance() { return GetParam().is_host() ? 0x1p-16 : 0x1p-6; }

  template <class Input>
  [[nodiscard]] Tensor forward(const Linear& layer, const Input& x, DType output = f32) {
    const Tensor y = context().allocate(output, {kM, kN});
    layer.forward(context(), x, y);
    return on_host(y);
  }

  /// Against the product of the dequantized operands, from floats and from quantized input.
  void check(const QuantizedWeight& weight, Math math = Math::exact, double slack = 0) {
    SCOPED_TRACE(weight.scheme().name());
    const Linear layer(weight, GetParam(), {.math = math});
    expect_same_weight(layer.weight(), weight);
    const Tensor x = on_device(random_input());
    const std::optional<InputForm> form = layer.input_form();
    ASSERT_EQ(form.has_value(), weight.scheme().activations.has_value());
    Tensor values = random_input();
    std::vector<Tensor> results = {forward(layer, x)};
    if (form) {
      const QuantizedTensor codes = quantized(x, form->format, form->options);
      values = dequantized(codes);
      results.push_back(forward(layer, codes));
    }
    for (const Tensor& result : results) {
      EXPECT_TRUE(rows_near(result, product(values, dequantize(weight)), tolerance() + slack));
    }
  }
};

TEST_P(LinearFormats, EverySchemeMultipliesItsDequantizedOperands) {
  for (const std::string_view name : Scheme::names()) {
    check(weight_in(Scheme::named(name)));
  }
}

TEST_P(LinearFormats, TakesAllFourScaleModes) {
  for (const DType element : {i8, e4m3}) {
    for (const Block& weights : {Block{}, kPerTensor}) {
      for (const Block& activations : {Block{}, kPerTensor}) {
        check(weight_in({.weights = Quantization{.element = element, .block = weights},
                         .activations = Quantization{.element = element, .block = activations}}));
      }
    }
  }
}

TEST_P(LinearFormats, EightBitTokensMeetAnyWeight) {
  const Quantization offsets = with_zeros(in_blocks(i4, 64, f16), ZeroPoints::offset);
  for (const Quantization& activations : {kFp8Tokens, kFp8Tensor, kInt8Tokens}) {
    for (const Quantization& weights : {under(kPerTensor, offsets), in_blocks(i8, 32, f16)}) {
      check(weight_in({.weights = weights, .activations = activations}));
    }
  }
}

TEST_P(LinearFormats, TakesScalesOf16Bits) {
  const Scheme expanded = {.weights = kInt8Tokens, .activations = kFp8Tokens};
  for (const auto& [scheme, type] :
       {std::pair(Scheme::named("w4a8-int8"), f16),
        std::pair(Scheme::named("w8a8-fp8-tensor"), f16),
        std::pair(Scheme::named("w8a8-fp8-block"), bf16), std::pair(expanded, f16)}) {
    const QuantizedWeight weight = weight_in(scheme);
    QuantizedFormat format = {.quantization = scheme.activations.value()};
    format.quantization.scale_type = type;
    const QuantizedTensor x = quantized(on_device(random_input()), format);
    EXPECT_TRUE(rows_near(forward(Linear(weight, GetParam()), x),
                          product(dequantized(x), dequantize(weight)), tolerance()))
        << scheme.name();
  }
}

TEST_P(LinearFormats, UsesACalibratedScaleAndZeroPoint) {
  const Scheme asymmetric = {.weights = kInt8Tokens, .activations = with_zeros(kInt8Tokens)};
  check(weight_in(asymmetric));
  for (const Scheme& scheme : {asymmetric, Scheme::named("w8a8-fp8"), Scheme::named("nvfp4")}) {
    WeightTensors tensors = weight_in(scheme).tensors();
    tensors.input_scale = scheme == asymmetric ? 0.07F : 0.004F;
    tensors.input_zero_point = scheme == asymmetric ? 23 : 0;
    const QuantizedWeight weight(scheme, tensors);
    check(weight);
    const InputForm form = Linear(weight, GetParam()).input_form().value();
    EXPECT_EQ(std::get<float>(form.options.scale.value().value), tensors.input_scale);
  }
}

TEST_P(LinearFormats, FastMathTakesMxActivationsPerToken) {
  const QuantizedWeight weight = weight_in(Scheme::named("mxfp8"));
  const Linear layer(weight, GetParam(), {.math = Math::fast});
  EXPECT_EQ(layer.input_form().value().format.quantization, kFp8Tokens);
  // A GPU rounds each weight to e4m3 once more, where its block's scale makes it subnormal.
  check(weight, Math::fast, GetParam().is_host() ? 0 : 0x1p-5);
}

TEST_P(LinearFormats, AnEmptyOrTinyGroupCostsItsRowNothing) {
  const auto with_first_group = [](float factor) {
    std::vector<float> values = Random(3).bells(kN * kK, 5e-4F);
    for (std::int64_t i = 0; i < kN * kK; ++i) {
      values[i] *= i % kK < 128 ? factor : 1;
    }
    return tensor_of(f32, {kN, kK}, values);
  };
  // Folding rounds each weight to e4m3's four bits: a fortieth of a typical sum, on average.
  const double folding = GetParam().is_host() ? 0 : 0x1p-3;
  for (const float factor : {0.0F, 1e-6F}) {
    check(quantize(with_first_group(factor), Scheme::named("w4a8-fp8")), Math::fast, folding);
  }
  // Other quantizers give such a group a scale of 1.
  const QuantizedWeight filled = quantize(with_first_group(0), Scheme::named("w4a8-fp8"));
  const Tensor scales = filled.scales().value();
  for (std::int64_t row = 0; row < kN; ++row) {
    store_number(as_matrix(scales, "scales").row(row), scales.dtype(), 0, 1);
  }
  check(filled, Math::fast, folding);
  const Tensor narrow = with_first_group(1).slice(1, 0, 160);
  check(pad(quantize(narrow, Scheme::named("mxfp8")), {kN, kK}), Math::fast, folding);
}

TEST_P(LinearFormats, GathersActOrderColumnsAndMultipliesThem) {
  const Scheme scheme = {.weights = with_zeros(in_blocks(i4, 64, bf16))};
  std::vector<std::int32_t> even = Random(3).permutation(kK);
  std::ranges::transform(even, even.begin(), [](std::int32_t column) { return column / 64; });
  const std::vector<std::int32_t> uneven = Random(3).indices(kK, 4);
  // Powers of two, so that the products with x are exact.
  std::vector<float> multipliers(kK);
  std::vector<float> inputs = values_of(random_input());
  for (std::int64_t i = 0; i < kM * kK; ++i) {
    multipliers[i % kK] = std::exp2(static_cast<float>(i % kK % 5 - 2));
    inputs[i] *= multipliers[i % kK];
  }

  for (const std::vector<std::int32_t>& groups : {even, uneven}) {
    WeightTensors tensors = weight_in(scheme).tensors();
    tensors.groups = Tensor::view(groups.data(), i32, {kK});
    tensors.input_multipliers = tensor_of(f16, {kK}, multipliers);
    const QuantizedWeight weight(scheme, tensors);
    const Linear layer(weight, GetParam());
    EXPECT_EQ(layer.in_features(), kK);
    expect_same_weight(layer.weight(), weight);
    EXPECT_TRUE(rows_near(forward(layer, on_device(random_input())),
                          product(tensor_of(f32, {kM, kK}, inputs), dequantize(weight)),
                          tolerance()));
  }
}

TEST_P(LinearFormats, TakesEitherOperandTransposed) {
  const QuantizedWeight weight = weight_in(Scheme::named("w8a16"));
  WeightTensors tensors = weight.tensors();
  tensors.codes = convert(weight.codes().transposed(), i8).transposed();
  const Tensor x = on_device(convert(random_input().transposed(), bf16)).transposed();
  EXPECT_TRUE(rows_near(forward(Linear({weight.scheme(), tensors}, GetParam()), x),
                        product(random_input(), dequantize(weight)), tolerance()));
}

TEST_P(LinearFormats, TakesBlockScalesInEitherSwizzle) {
  const Tensor x = on_device(random_input());
  for (const std::string_view name : {"mxfp8", "nvfp4"}) {
    const Linear layer(weight_in(Scheme::named(name)), GetParam());
    QuantizedFormat format = layer.input_form().value().format;
    const Tensor expected = forward(layer, quantized(x, format));
    for (const ScaleLayout layout : {ScaleLayout::swizzled_128x4, ScaleLayout::swizzled_8x4}) {
      format.scale_layout = layout;
      EXPECT_TRUE(all_equal(forward(layer, quantized(x, format)), expected)) << name;
    }
  }
}

TEST_P(LinearFormats, GivesTheIntegerSumsThemselves) {
  const QuantizedWeight weight = weight_in(Scheme::named("w8a8-int8"));
  const QuantizedTensor x = quantized(on_device(random_input()), {.quantization = kInt8Tokens});
  EXPECT_TRUE(all_equal(forward(Linear(weight, GetParam()), x, i32),
                        product(on_host(x.codes), weight.codes())));
  const Linear biased(weight, GetParam(), {.bias = Random(1).tensor(f32, {kN})});
  EXPECT_REFUSED(forward(biased, x, i32), "must have no bias");
  EXPECT_REFUSED(biased.prepare(context(), kM, bf16, i32), "must have no bias");
  const Linear grouped(weight_in(weight.scheme().with_group_size(64)), GetParam());
  EXPECT_REFUSED(forward(grouped, x, i32), "weights that give integer sums");
}

TEST_P(LinearFormats, AllocatesNothingForQuantizedInputOncePrepared) {
  const Scheme expanded = {.weights = kInt8Tokens, .activations = kFp8Tokens};
  for (const auto& [scheme, output] :
       {std::pair(Scheme::named("w8a8-fp8-tensor"), bf16), std::pair(Scheme::named("nvfp4"), f32),
        std::pair(Scheme::named("w8a8-int8"), i32), std::pair(expanded, f16)}) {
    const Linear layer(weight_in(scheme), GetParam());
    const Tensor x = on_device(random_input());
    QuantizedFormat format = layer.input_form().value().format;
    if (format.quantization.scale_type == f32) {
      format.quantization.scale_type = f16;
    }
    const QuantizedTensor codes = quantized(x, format);
    const Tensor y = context().allocate(output, {kM, kN});
    context().synchronize();
    int allocations = 0;
    Context counting(GetParam(), {.allocator = [&](std::size_t bytes) {
                       ++allocations;
                       return runtime_of(GetParam()).allocate(static_cast<std::int64_t>(bytes));
                     }});
    layer.prepare(counting, kM, bf16, output);
    allocations = 0;
    layer.forward(counting, x, y);
    layer.forward(counting, codes, y);
    counting.synchronize();
    EXPECT_EQ(allocations, 0) << scheme.name();
  }
}

TEST_P(LinearFormats, ReachesRowsPast2To31OnEveryKernel) {
  const Tensor dense_x = on_device(random_input().slice(0, 0, kFarRows));
  const Tensor dense_y = context().allocate(bf16, {kFarRows, kN});
  const Tensor rows = far_apart(dense_x, kK + kN);
  const Tensor x = rows.slice(1, 0, kK);
  const Tensor y = rows.slice(1, kK, kK + kN);

  const Hardware& hardware = context().impl().hardware();
  for (const std::string_view name : Scheme::names()) {
    const QuantizedWeight weight = weight_in(Scheme::named(name));
    const CallShape shape = {.rows = {.count = kFarRows}, .input = bf16, .output = bf16};
    const Matmul::Problem problem = Projection(weight, GetParam()).problem(shape);
    for (const std::string_view kernel : accepting_kernels<Matmul>(problem, hardware)) {
      const Linear layer(weight, GetParam(), {.kernel = std::string(kernel)});
      layer.forward(context(), x, y);
      layer.forward(context(), dense_x, dense_y);
      EXPECT_EQ(read_rows(y), read_rows(dense_y)) << name << " on " << kernel;
    }
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(LinearFormats);

TEST(QuantizedInput, MustBeWhatTheLayerWants) {
  Context context(Device::reference());
  const Tensor y = Tensor::allocate(f32, {kM, kN});
  const auto call = [&](const Scheme& scheme, const QuantizedTensor& x) {
    Linear(weight_in(scheme), Device::reference()).forward(context, x, y);
  };
  QuantizedTensor x = QuantizedTensor::allocate(context, {.quantization = kFp8Tokens}, {kM, kK});
  quantize(context, random_input(), x);
  const Scheme fp8 = Scheme::named("w8a8-fp8");
  EXPECT_REFUSED(call(Scheme::named("w4a16"), x), "leaves activations unquantized");
  EXPECT_REFUSED(call(Scheme::named("w8a8-int8"), x),
                 "must be int8 with float32 scales per token, got float8_e4m3fn with");
  static_cast<float*>(x.scales.data())[3] = INFINITY;
  EXPECT_REFUSED(call(fp8, x), "the scales must be finite, got inf at index 3");
  x.scales = x.scales.slice(0, 0, 3);
  EXPECT_REFUSED(call(fp8, x), "the scales must be float32 [19, 1], got float32 [3, 1]");
}

}  // namespace
}  // namespace narrowgauge::test
