#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>

#include "formats/numbers.h"
#include "ops/rig.h"
#include "support/data.h"
#include "support/expect.h"

// The back end's own number conversions, functions and 4-bit arithmetic, over their whole ranges.
// The tests are named like the shared cases, so that they too run on every instruction set.
namespace narrowgauge::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// One row that holds every bit pattern of a type of up to 16 bits.
Tensor every_code(DType type) {
  const std::int64_t count = std::int64_t{1} << bit_width(type);
  Tensor codes = Tensor::allocate(type, {1, count});
  if (bit_width(type) == 4) {
    const std::uint64_t nibbles = 0xFEDCBA9876543210;
    std::memcpy(codes.data(), &nibbles, sizeof(nibbles));
  } else if (bit_width(type) == 8) {
    std::iota(static_cast<std::uint8_t*>(codes.data()),
              static_cast<std::uint8_t*>(codes.data()) + count, 0);
  } else {
    std::iota(static_cast<std::uint16_t*>(codes.data()),
              static_cast<std::uint16_t*>(codes.data()) + count, 0);
  }
  return codes;
}

/// Every finite value of a type, the ties between neighbours, and the floats next to those ties.
std::vector<float> rounding_edges(DType type) {
  std::vector<float> values = values_of(every_code(type));
  std::erase_if(values, [](float value) { return !std::isfinite(value); });
  std::ranges::sort(values);
  std::vector<float> edges = values;
  for (std::size_t i = 1; i < values.size(); ++i) {
    const float tie = std::midpoint(values[i - 1], values[i]);
    edges.insert(edges.end(),
                 {std::nextafter(tie, -kInfinity), tie, std::nextafter(tie, kInfinity)});
  }
  return edges;
}

Tensor row_of(const std::vector<float>& values) {
  return tensor_of(DType::f32, {1, std::ssize(values)}, values);
}

/// The embedding of token 0 is a conversion of the table's one row.
Tensor convert_on_cpu(const Tensor& row, DType type) {
  Rig rig(Device::cpu());
  const Placed output = rig.output(type, row.shape());
  rig.run<Embedding>({.tokens = 1, .columns = row.elements(), .table = row.dtype(), .output = type},
                     {.tokens = rig.input(std::vector<std::int32_t>{0}),
                      .token_table = rig.input(row),
                      .output = output.matrix});
  return Rig::read(output);
}

/// Input that is already quantized has scales of 1.
Tensor multiply_on_cpu(const Tensor& input, const QuantizedWeight& weight, Epilogue epilogue = {},
                       Math math = Math::exact) {
  const std::int64_t rows = input.shape()[0];
  const bool expanded = weight.scheme().activations && input.dtype() == DType::bf16;
  Rig rig(Device::cpu());
  const Placed output = rig.output(DType::f32, {rows, weight.out_features()});
  rig.run<Matmul>({.rows = {.count = rows},
                   .weight = spec_of(weight),
                   .input = input.dtype(),
                   .input_expanded = expanded,
                   .epilogue = epilogue,
                   .math = math},
                  {.input = {.values = rig.input(input)},
                   .input_scales = {rig.input(std::vector(rows, 1.0F))},
                   .weight = rig.input(weight),
                   .output = output.matrix});
  return Rig::read(output);
}

/// One scale of 1 for each row of `codes`.
QuantizedWeight unscaled(std::string_view scheme_name, const Tensor& codes) {
  const Scheme scheme = Scheme::named(scheme_name).with_group_size(Block::kWhole);
  const std::int64_t channels = codes.shape()[0];
  const Tensor scales =
      tensor_of(scheme.weights->scale_type, {channels, 1}, std::vector(channels, 1.0F));
  return {scheme, {.codes = codes, .scales = scales}};
}

/// A weight of `element` that gives back each activation, in the form in which the kernel sees it.
QuantizedWeight identity_of(DType element, std::int64_t size,
                            std::optional<Quantization> activations = {}) {
  std::vector<float> codes(size * size);
  for (std::int64_t column = 0; column < size; ++column) {
    codes[column * (size + 1)] = 1;
  }
  return {{.weights = Quantization{.element = element}, .activations = activations},
          {.codes = tensor_of(element, {size, size}, codes),
           .scales = tensor_of(DType::f32, {size, 1}, std::vector(size, 1.0F))}};
}

TEST(PrecisionCases, cpu_widens_every_16_bit_value) {
  for (const DType type : {DType::f16, DType::bf16}) {
    const Tensor codes = every_code(type);
    EXPECT_TRUE(all_equal(convert_on_cpu(codes, DType::f32), codes)) << name_of(type);
  }
}

TEST(PrecisionCases, cpu_rounds_to_16_bits_as_the_scalar_code_does) {
  for (const DType type : {DType::f16, DType::bf16}) {
    std::vector<float> values = rounding_edges(type);
    values.insert(values.end(), {65519.0F, 65520.0F, -1e10F, std::numeric_limits<float>::max(),
                                 kInfinity, -kInfinity, std::bit_cast<float>(0x7FFFFFFF)});
    const Tensor row = row_of(values);
    EXPECT_TRUE(all_equal(convert_on_cpu(row, type), convert(row, type))) << name_of(type);
  }
}

constexpr std::array kCodeTypes = {DType::e4m3, DType::e5m2, DType::e2m1, DType::i8, DType::i4};

/// One row under a single scale, which is 1 unless it is given.
BlockView cast_of(DType element, std::int64_t count) {
  return {.outer = 1,
          .axis = count,
          .quantization = {.element = element, .block = {Block::kWhole, Block::kWhole}}};
}

TEST(PrecisionCases, cpu_widens_every_code) {
  for (const DType type : kCodeTypes) {
    const Tensor codes = every_code(type);
    Rig rig(Device::cpu());
    const Placed values = rig.output(DType::f32, codes.shape());
    rig.run<BlockDequantize>(cast_of(type, codes.elements()),
                             {.codes = rig.input(codes), .values = values.matrix});
    EXPECT_TRUE(all_equal(Rig::read(values), codes)) << name_of(type);
  }
}

TEST(PrecisionCases, cpu_rounds_to_codes_as_the_scalar_code_does) {
  for (const DType type : kCodeTypes) {
    std::vector<float> values = rounding_edges(type);
    values.insert(values.end(), {1e10F, -1e10F, kInfinity, -kInfinity, 1e-40F,
                                 std::numeric_limits<float>::quiet_NaN()});
    values.resize(round_up(std::ssize(values), 2));
    const Tensor row = row_of(values);
    Rig rig(Device::cpu());
    const Placed codes = rig.output(type, row.shape());
    const Placed scale = rig.output(DType::f32, {1, 1});
    rig.run<BlockQuantize>(
        {.view = cast_of(type, row.elements()), .scaling = Scaling::divisor},
        {.values = rig.input(row), .codes = codes.matrix, .scales = scale.matrix.data});
    EXPECT_TRUE(all_equal(Rig::read(codes), convert(row, type))) << name_of(type);
  }
}

TEST(PrecisionCases, cpu_multiplies_every_pair_of_8_bit_codes_exactly) {
  for (const std::string_view scheme : {"w8a8-fp8", "w8a8-int8"}) {
    const DType type = Scheme::named(scheme).weights->element;
    const std::vector<float> inputs = values_of(every_code(type));
    std::vector<float> weights = inputs;
    std::erase_if(weights, [](float value) { return std::isnan(value); });
    std::vector<float> products;
    for (const float x : inputs) {
      for (const float w : weights) {
        products.push_back(x * w);
      }
    }
    const std::int64_t channels = std::ssize(weights);
    const QuantizedWeight weight = unscaled(scheme, tensor_of(type, {channels, 1}, weights));
    EXPECT_TRUE(all_equal(multiply_on_cpu(tensor_of(type, {256, 1}, inputs), weight),
                          tensor_of(DType::f32, {256, channels}, products)))
        << scheme;
  }
}

TEST(PrecisionCases, cpu_activations_are_accurate_to_fp32) {
  struct Function {
    Activation activation;
    /// The activation is x / (1 + e^-z), or x times a tail of about e^-|z|.
    double (*exponent)(double x);
    double (*exact)(double x);
  };
  static constexpr auto tanh_exponent = [](double x) {
    return std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  };
  const std::array<Function, 3> functions = {{
      {Activation::silu, [](double x) { return x; },
       [](double x) { return x / (1 + std::exp(-x)); }},
      {Activation::gelu, [](double x) { return x * x / 2; },
       [](double x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }},
      {Activation::gelu_tanh, tanh_exponent,
       [](double x) { return x / (1 + std::exp(-tanh_exponent(x))); }},
  }};

  std::vector<float> points = {0, 1e-30F, -1e-30F, 1e30F, -1e30F};
  for (int step = -20000; step <= 20000; ++step) {
    points.push_back(static_cast<float>(step) / 199);
  }
  const Tensor column = tensor_of(DType::f32, {std::ssize(points), 1}, points);
  const QuantizedWeight weight(Scheme::named("none"), {.codes = column});

  for (const Function& function : functions) {
    std::vector<float> expected(points.size());
    std::ranges::transform(points, expected.begin(), function.exact);
    const Tensor actual = multiply_on_cpu(row_of({1}), weight, {.activation = function.activation});
    EXPECT_TRUE(all_near(actual, row_of(expected), [&](const Element& element) {
      // Far below zero, the rounding of the exponent is a relative error of the result.
      const double x = points[element.column];
      const double magnification = x < 0 ? std::abs(function.exponent(x)) : 0;
      return (8 + 4 * magnification) * 0x1p-24 * std::abs(element.value) + 1e-35;
    }));
  }
}

/// With few rows, each activation may move by 2^-23 of the largest in its block of 32, and 1% more.
void expect_4_bit_product_within_bound(const std::vector<float>& x, const Tensor& codes) {
  const std::vector<float> weights = values_of(codes);
  const std::int64_t k = std::ssize(x);
  std::vector<float> expected;
  std::vector<double> bounds;
  for (std::int64_t channel = 0; channel < codes.shape()[0]; ++channel) {
    double sum = 0;
    double bound = 0;
    for (std::int64_t column = 0; column < k; ++column) {
      const auto block = std::span(x).subspan(column / 32 * 32, 32);
      const auto [lowest, highest] = std::ranges::minmax(block);
      const double weight = weights[channel * k + column];
      sum += weight * x[column];
      bound += std::abs(weight) * 1.01 * 0x1p-23 * std::max(-lowest, highest);
    }
    expected.push_back(static_cast<float>(sum));
    // Both this sum and the kernel's are then rounded to fp32.
    bounds.push_back(bound + 2 * rounding_error(DType::f32, sum));
  }
  const Tensor actual = multiply_on_cpu(row_of(x), unscaled("w4a16", codes));
  EXPECT_TRUE(all_near(actual, row_of(expected),
                       [&](const Element& element) { return bounds[element.column]; }));
}

TEST(PrecisionCases, cpu_4_bit_product_keeps_each_activation_to_24_bits) {
  constexpr std::int64_t kColumns = 512;
  const Tensor codes = identity_of(DType::i4, kColumns).codes();
  for (const float deviation : {1e-25F, 1.0F, 1e30F}) {
    std::vector<float> x = Random(1).bells(kColumns, deviation);
    // Outliers, which must not harm the blocks beside theirs.
    x[40] *= 1e3F;
    x[127] *= 1e7F;
    expect_4_bit_product_within_bound(x, codes);
  }
}

TEST(PrecisionCases, cpu_4_bit_product_does_not_overflow_at_the_extremes) {
  std::vector<float> extremes(32, -8);
  extremes.resize(64, 7);
  const Tensor codes = tensor_of(DType::i4, {2, 32}, extremes);
  // As integers, these have limbs at both ends of their range, or only just fit or do not.
  for (const int integer : {0x7DFFFF, 0x7E0000, 0x7F7F7F, 0x7F7F80, 0x7FFFFF, 0x7C7F7F, 0x7C7F80}) {
    const auto value = static_cast<float>(integer);
    expect_4_bit_product_within_bound(std::vector(32, value), codes);
    expect_4_bit_product_within_bound(std::vector(32, -value), codes);
  }
}

TEST(PrecisionCases, cpu_4_bit_product_does_not_hide_an_infinity) {
  std::vector<float> x(64, 1);
  x[33] = kInfinity;
  const Tensor codes = tensor_of(DType::i4, {1, 64}, std::vector(64, 1.0F));
  for (const Math math : {Math::exact, Math::fast}) {
    const Tensor product = multiply_on_cpu(row_of(x), unscaled("w4a16", codes), {}, math);
    EXPECT_FALSE(std::isfinite(values_of(product)[0]));
  }
}

TEST(PrecisionCases, cpu_e2m1_product_does_not_overflow_at_the_extremes) {
  std::vector<float> extremes(64, -6);
  extremes.resize(128, 6);
  const QuantizedWeight weight({.weights = Quantization{.element = DType::e2m1}},
                               {.codes = tensor_of(DType::e2m1, {2, 64}, extremes),
                                .scales = tensor_of(DType::f32, {2, 1}, {1, 1})});
  for (const int integer : {0x7DFFFF, 0x7C7F7F, 0x7C7F80, -0x7DFFFF, -0x7C7F7F, -0x7C8080}) {
    const auto value = static_cast<float>(integer);
    EXPECT_TRUE(all_near(multiply_on_cpu(row_of(std::vector(64, value)), weight),
                         row_of({-384 * value, 384 * value}), [](const Element& element) {
                           return 4 * rounding_error(DType::f32, element.value);
                         }));
  }
}

TEST(PrecisionCases, cpu_one_limb_holds_e2m1_activations_whatever_their_largest_code) {
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  constexpr float kScale = 0.40625F;
  std::vector<float> x;
  for (std::size_t codes = 1; codes <= kMagnitudes.size(); ++codes) {
    for (std::size_t column = 0; column < 16; ++column) {
      x.push_back(kMagnitudes[column % codes] * (column < 8 ? kScale : -kScale));
    }
  }
  const std::int64_t k = std::ssize(x);
  const QuantizedWeight weight = identity_of(DType::e2m1, k, Scheme::named("nvfp4").activations);
  EXPECT_TRUE(all_near(
      multiply_on_cpu(tensor_of(DType::bf16, {1, k}, x), weight), row_of(x),
      [](const Element& element) { return 4 * rounding_error(DType::f32, element.value); }));
}

TEST(PrecisionCases, cpu_fast_math_moves_an_activation_by_at_most_half_an_int8_step) {
  constexpr std::int64_t kRows = 7;
  constexpr std::int64_t kColumns = 128;
  std::vector<float> x = Random(1).activations(kRows, kColumns);
  // An outlier, which must not harm the blocks beside its own.
  x[40] *= 1e5F;
  const Tensor input = tensor_of(DType::f32, {kRows, kColumns}, x);
  const auto half_step = [&](const Element& element) {
    const auto block = std::span(x).subspan(element.row * kColumns + element.column / 32 * 32, 32);
    const auto [lowest, highest] = std::ranges::minmax(block);
    return 1.001 * std::max(-lowest, highest) / 254;
  };
  for (const DType element : {DType::i4, DType::i8, DType::e2m1}) {
    const Tensor seen = multiply_on_cpu(input, identity_of(element, kColumns), {}, Math::fast);
    EXPECT_TRUE(all_near(seen, input, half_step)) << name_of(element);
  }
}

}  // namespace
}  // namespace narrowgauge::test
