// The reference judges every other kernel, so it is itself held to values worked out apart from it.

#include <array>
#include <cmath>
#include <limits>

#include "ops/paged_batch.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Values = std::vector<float>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

testing::AssertionResult is_about(const Tensor& actual, const Values& expected) {
  return all_near(actual, tensor_of(f32, actual.shape(), expected),
                  [](const Element& element) { return 1e-6 * std::abs(element.value); });
}

class Reference : public testing::Test {
 protected:
  Matrix matrix(const Shape& shape, const Values& values) {
    return rig.input(tensor_of(f32, shape, values));
  }

  /// How often each token is drawn.
  Values frequencies(const Values& logits, Sampling::Problem problem) {
    problem.rows = 20000;
    problem.vocabulary = std::ssize(logits);
    const Placed tokens = rig.output(i32, {problem.rows, 1});
    const Matrix same_row = {.data = matrix({1, problem.vocabulary}, logits).data, .row_bytes = 0};
    rig.run<Sampling>(
        problem, {.logits = same_row, .seed = 7, .tokens = tokens.matrix.row<std::int32_t>(0)});
    Values shares(logits.size());
    for (const float token : values_of(Rig::read(tokens))) {
      shares.at(static_cast<std::size_t>(token)) += 1 / static_cast<float>(problem.rows);
    }
    return shares;
  }

  Rig rig{Device::reference()};
};

TEST_F(Reference, GathersAndNormalises) {
  const Input input = {.values = matrix({2, 2}, {9, 9, 1, 7}),
                       .gather = rig.input(std::vector{1}),
                       .norm_weight = rig.input(Values{10, 20}),
                       .norm_bias = rig.input(Values{1, 2})};
  const auto normalise = [&](const Norm& norm) {
    const Placed output = rig.output(f32, {1, 2});
    rig.run<Prologue>({.rows = {.count = 1, .gathered = true}, .columns = 2, .norm = norm},
                      {.input = input, .output = output.matrix});
    return Rig::read(output);
  };
  // The mean square is 25; the mean is 4 and the variance 9.
  EXPECT_TRUE(is_about(normalise({.kind = Norm::Kind::rms, .epsilon = 75}), {2, 16}));
  EXPECT_TRUE(is_about(normalise({.kind = Norm::Kind::layer, .epsilon = 16}), {-5, 14}));
}

TEST_F(Reference, QuantizesEachRow) {
  const auto quantize_rows = [&](DType element, const Values& values) {
    const Placed codes = rig.output(element, {3, 3});
    const Placed scales = rig.output(f32, {3, 1});
    rig.run<Prologue>(
        {.rows = {.count = 3}, .columns = 3, .quantization = Quantization{.element = element}},
        {.input = {.values = matrix({3, 3}, values)},
         .output = codes.matrix,
         .scales = scales.matrix.row<float>(0)});
    return std::array{Rig::read(codes), Rig::read(scales)};
  };
  const auto int8 = quantize_rows(i8, {-254, 5, 7, 0, 0, 0, 1, kNan, 2});
  EXPECT_TRUE(is_about(int8[0], {-127, 2, 4, 0, 0, 0, 0, 0, 0}));
  EXPECT_TRUE(is_about(int8[1], {2, 1e-6F / 127, kNan}));
  const auto fp8 = quantize_rows(e4m3, {896, 38, 0.6F, 0x1p-12F, 0, 0, 1, kNan, 2});
  EXPECT_TRUE(is_about(fp8[0], {448, 20, 0.3125F, 56, 0, 0, kNan, kNan, kNan}));
  EXPECT_TRUE(is_about(fp8[1], {2, 1.0F / 229376, kNan}));
}

TEST_F(Reference, ScalesEachGroupAndThenAppliesTheEpilogue) {
  Values codes(33, 1);
  codes.back() = -8;
  codes.resize(66, 2);
  const QuantizedWeight weight(Scheme::named("w4a16").with_group_size(32),
                               {.codes = tensor_of(i4, {2, 33}, codes),
                                .scales = tensor_of(bf16, {2, 2}, {0.5F, 3, -1, 4})});
  const auto multiply = [&](const Epilogue& epilogue) {
    const Matmul::Problem problem = {
        .rows = {.count = 1}, .weight = spec_of(weight), .epilogue = epilogue};
    const Placed output = rig.output(f32, {1, problem.output_columns()});
    rig.run<Matmul>(problem, {.input = {.values = matrix({1, 33}, Values(33, 1))},
                              .weight = rig.input(weight),
                              .bias = rig.input(Values{7, 58}),
                              .residual = matrix({1, 2}, {1, 0}),
                              .output = output.matrix});
    return Rig::read(output);
  };
  // The sums are 16 - 24 + 7 = -1 and -64 + 8 + 58 = 2.
  EXPECT_TRUE(is_about(multiply({}), {0, 2}));
  EXPECT_TRUE(is_about(multiply({Activation::relu}), {1, 2}));
  EXPECT_TRUE(is_about(multiply({Activation::silu}), {0.73105858F, 1.76159416F}));
  EXPECT_TRUE(is_about(multiply({Activation::gelu}), {0.84134475F, 1.95449974F}));
  EXPECT_TRUE(is_about(multiply({Activation::gelu_tanh}), {0.84119199F, 1.95459769F}));
  EXPECT_TRUE(is_about(multiply({.activation = Activation::silu, .gated = true}), {0.46211716F}));
}

TEST_F(Reference, MultipliesCodesAndThenBothScales) {
  const QuantizedWeight weight(
      Scheme::named("w8a8-int8"),
      {.codes = tensor_of(i8, {1, 2}, {1, -128}), .scales = tensor_of(f32, {1, 1}, {0.25F})});
  const Placed output = rig.output(f32, {1, 1});
  rig.run<Matmul>({.rows = {.count = 1}, .weight = spec_of(weight)},
                  {.input = {.values = matrix({1, 2}, {254, 4.6F})},
                   .weight = rig.input(weight),
                   .output = output.matrix});
  EXPECT_TRUE(is_about(Rig::read(output), {(127 - 2 * 128) * 2 * 0.25F}));
}

TEST_F(Reference, RotatesHalvesAndStoresInThePage) {
  const Heads heads = {.query = 1, .key_value = 1, .size = 5};
  const PagedBatch batch({{.cached = 17, .added = 1}}, heads, 16);
  const Placed qkv =
      rig.output(tensor_of(f32, {1, 15}, {1, 0, 0, 2, 9, 0, 3, 1, 0, 8, 1, 2, 3, 4, 5}));
  const Placed keys = rig.output(f32, batch.pool_shape());
  const Placed values = rig.output(f32, batch.pool_shape());
  rig.run<CacheAppend>(
      {.tokens = 1, .heads = heads, .cache = {.page_tokens = 16}, .rotation = {.width = 4}},
      {.queries = qkv.matrix,
       .keys = {qkv.matrix.data + bytes_of(f32, 5)},
       .values = {qkv.matrix.data + bytes_of(f32, 10)},
       .prepared_queries = qkv.matrix,
       .rotation = {rig.input(Values{1, 0.25F})},
       .batch = batch.place(rig, 3),
       .cache = {.keys = keys.matrix.data, .values = values.matrix.data}});
  const std::int64_t slot = batch.slot(0, 0, 17);
  const float fast = 20;
  const float slow = 5;
  EXPECT_TRUE(is_about(Rig::read(qkv).slice(1, 0, 5), {std::cos(fast), -2 * std::sin(slow),
                                                       std::sin(fast), 2 * std::cos(slow), 9}));
  EXPECT_TRUE(
      is_about(Rig::read(keys).slice(0, slot, slot + 1),
               {-std::sin(fast), 3 * std::cos(slow), std::cos(fast), 3 * std::sin(slow), 8}));
  EXPECT_TRUE(is_about(Rig::read(values).slice(0, slot, slot + 1), {1, 2, 3, 4, 5}));
}

TEST_F(Reference, AttendsCausallyWithGroupedHeads) {
  const Heads heads = {.query = 4, .key_value = 2, .size = 1};
  const std::vector<Sequence> sequences = {{.cached = 0, .added = 2}};
  const PagedBatch batch(sequences, heads, 16);
  const auto pool = [&](const Values& by_head_and_token) {
    Values slots(batch.pool_shape()[0], kNan);
    for (int i = 0; i < 4; ++i) {
      slots[batch.slot(0, i / 2, i % 2)] = by_head_and_token[i];
    }
    return matrix(batch.pool_shape(), slots).data;
  };
  const Placed output = rig.output(f32, {2, 4});
  // With this scale, a key's weight is 3 to the power of its dot product.
  rig.run<Attend>({.batch = shape_of(sequences),
                   .heads = heads,
                   .cache = {.page_tokens = 16},
                   .score = {std::log(3.0F)}},
                  {.queries = matrix({2, 4}, {5, 5, 5, 5, 1, 0, 1, 2}),
                   .batch = batch.place(rig),
                   .cache = {.keys = pool({0, 1, 1, 0}), .values = pool({4, 8, 20, 40})},
                   .output = output.matrix});
  EXPECT_TRUE(is_about(Rig::read(output), {4, 4, 20, 20, 7, 6, 25, 22}));
}

TEST_F(Reference, AddsTokenAndPositionRows) {
  const Placed output = rig.output(f32, {2, 1});
  rig.run<Embedding>({.tokens = 2, .columns = 1}, {.tokens = rig.input(std::vector{2, 0}),
                                                   .token_table = matrix({3, 1}, {1, 2, 3}),
                                                   .positions = rig.input(std::vector{0, 1}),
                                                   .position_table = matrix({2, 1}, {10, 20}),
                                                   .output = output.matrix});
  EXPECT_TRUE(is_about(Rig::read(output), {13, 21}));
}

TEST_F(Reference, SamplesFromTheSoftmaxOfTheKeptTokens) {
  const Values logits = {std::log(1.0F), std::log(4.0F), kNan,
                         std::log(2.0F), std::log(2.0F), std::log(7.0F)};
  const auto draws_in_ratio = [&](const Sampling::Problem& problem, const Values& weights,
                                  float total) {
    Values expected = weights;
    for (float& weight : expected) {
      weight /= total;
    }
    // Four deviations of a binomial share; a token that is not kept is never drawn.
    return all_near(tensor_of(f32, {6}, frequencies(logits, problem)),
                    tensor_of(f32, {6}, expected),
                    [](const Element& share) { return 4 * std::sqrt(share.value / 20000); });
  };
  EXPECT_TRUE(draws_in_ratio({}, {0, 0, 0, 0, 0, 1}, 1));
  EXPECT_TRUE(draws_in_ratio({.temperature = 1}, {1, 4, 0, 2, 2, 7}, 16));
  EXPECT_TRUE(draws_in_ratio({.temperature = 0.5F}, {1, 16, 0, 4, 4, 49}, 74));
  EXPECT_TRUE(draws_in_ratio({.temperature = 1, .top_k = 3}, {0, 4, 0, 2, 2, 7}, 15));
  EXPECT_TRUE(draws_in_ratio({.temperature = 1, .top_p = 0.6F}, {0, 4, 0, 0, 0, 7}, 11));
  EXPECT_TRUE(draws_in_ratio({.temperature = 1, .top_p = 0.7F}, {0, 4, 0, 2, 2, 7}, 15));
  EXPECT_TRUE(draws_in_ratio({.temperature = 1, .top_k = 2, .top_p = 0.6F}, {0, 0, 0, 0, 0, 1}, 1));
}

}  // namespace
}  // namespace narrowgauge::test
