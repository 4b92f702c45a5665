#include <array>
#include <functional>

#include "core/matrix.h"
#include "formats/blocks.h"
#include "formats/join.h"
#include "formats/samples.h"
#include "formats/selection.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Values = std::vector<float>;

/// What each input is multiplied by, in all.
Tensor effective_values(const QuantizedWeight& weight) {
  Values values = values_of(dequantize(weight));
  if (const std::optional<Tensor>& tensor = weight.tensors().input_multipliers) {
    const Values multipliers = values_of(*tensor);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] *= multipliers[i % multipliers.size()];
    }
  }
  return tensor_of(f32, weight.codes().shape(), values);
}

/// Whether `part` is `whole` from `origin` on, and zero past its edges.
testing::AssertionResult is_window(const QuantizedWeight& part, const QuantizedWeight& whole,
                                   const Element& origin) {
  const Values all = values_of(effective_values(whole));
  Values window;
  for (std::int64_t row = origin.row; row < origin.row + part.out_features(); ++row) {
    for (std::int64_t k = origin.column; k < origin.column + part.in_features(); ++k) {
      const bool inside = row < whole.out_features() && k < whole.in_features();
      window.push_back(inside ? all[row * whole.in_features() + k] : 0);
    }
  }
  return all_equal(effective_values(part), tensor_of(f32, part.codes().shape(), window));
}

TEST(Shards, AreWindowsOnThePaddedWhole) {
  Random random(1);
  for (const auto& [weight, description] : sample_weights(random)) {
    SCOPED_TRACE(description);
    const std::int64_t ranks = 1 + random.below(4);
    const std::int64_t multiple = std::array{1, 8, 128}.at(random.below(3));
    const Shard shard = {.rank = random.below(ranks), .ranks = ranks, .multiple = multiple};

    const QuantizedWeight outputs = column_parallel_shard(weight, shard);
    EXPECT_EQ(outputs.out_features(), round_up(ceil_div(weight.out_features(), ranks), multiple));
    EXPECT_TRUE(is_window(outputs, weight, {.row = shard.rank * outputs.out_features()}));

    const QuantizedWeight inputs = row_parallel_shard(weight, shard);
    EXPECT_GE(inputs.in_features() * ranks, weight.in_features());
    EXPECT_EQ(inputs.in_features() % multiple, 0);
    EXPECT_TRUE(is_window(inputs, weight, {.column = shard.rank * inputs.in_features()}));
  }
}

TEST(Shards, KeepBlocksThatStayWhole) {
  Random random(1);
  const Scheme blocks = Scheme::named("w8a8-fp8-block");
  const QuantizedWeight weight = sample_weight(random, blocks, {576, 300});
  const auto shard = [&](std::int64_t multiple) {
    return column_parallel_shard(weight, {.rank = 1, .ranks = 2, .multiple = multiple});
  };
  EXPECT_EQ(shard(128).scheme(), blocks);
  EXPECT_EQ(shard(1).scheme().name(), "w8a8-fp8-block (group 128)");
  EXPECT_EQ(row_parallel_shard(weight, {.ranks = 2}).in_features(), 256);
  EXPECT_EQ(join(std::array{shard(128), weight}).scheme(), blocks);
  EXPECT_EQ(join(std::array{weight, weight}).scheme().name(), "w8a8-fp8-block (group 128)");
}

TEST(Shards, RefuseImpossibleRanks) {
  const QuantizedWeight weight = quantize(Random(1).tensor(f32, {2, 4}), {});
  EXPECT_REFUSED(column_parallel_shard(weight, {.rank = 2, .ranks = 2}), "got rank 2 of 2");
  EXPECT_REFUSED(row_parallel_shard(weight, {.multiple = 0}), "must be 1 to 2^30, got 0");
}

TEST(Pad, AddsZerosWhateverTheZeroPoints) {
  Random random(2);
  for (const auto& [weight, description] : sample_weights(random)) {
    const Shape shape = {weight.out_features() + random.below(9),
                         weight.in_features() + random.below(150)};
    const QuantizedWeight padded = pad(weight, shape);
    EXPECT_EQ(padded.codes().shape(), shape);
    EXPECT_TRUE(is_window(padded, weight, {})) << description;
  }
}

TEST(Pad, ExtendsEveryAxisOfATensorAndNeverTruncates) {
  EXPECT_EQ(values_of(pad(tensor_of(bf16, {2}, {1, 2}), {3})), Values({1, 2, 0}));
  const Tensor odd = tensor_of(i4, {2, 1, 2}, {1, 7, 2, 7}).slice(2, 0, 1);
  EXPECT_EQ(values_of(pad(odd, {2, 2, 2})), Values({1, 0, 0, 0, 2, 0, 0, 0}));
  EXPECT_REFUSED(pad(odd, {1, 4, 4}), "at least [2, 1, 1] along each axis, got [1, 4, 4]");
  const QuantizedWeight weight = quantize(Random(1).tensor(f32, {2, 4}), {});
  EXPECT_REFUSED(pad(weight, {2}), "at least [2, 4]");
  EXPECT_REFUSED(pad(weight, {2, 1L << 40}), "K 1 to 2^30");
}

TEST(HeadMajorQkv, BecomesAllQThenAllKThenAllV) {
  const Values outputs = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const Values expected = {0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11};
  for (const Shape& shape : {Shape{12}, Shape{12, 1}, Shape{6, 2}, Shape{6, 2, 1}}) {
    EXPECT_EQ(values_of(reorder_head_major_qkv(tensor_of(f16, shape, outputs), 2)), expected);
  }
  EXPECT_REFUSED(reorder_head_major_qkv(tensor_of(f16, {12}, outputs), 3), "got 12 and 3 heads");

  Random random(1);
  for (const Scheme& scheme : quantized_schemes()) {
    const QuantizedWeight weight = sample_weight(random, scheme, {3L * 5 * 12, 70});
    EXPECT_TRUE(all_equal(dequantize(reorder_head_major_qkv(weight, 5)),
                          reorder_head_major_qkv(dequantize(weight), 5)))
        << scheme.name();
  }
}

/// Other values under other scales, for the same input.
QuantizedWeight sibling_of(Random& random, const QuantizedWeight& weight, std::int64_t n) {
  WeightTensors tensors =
      sample_weight(random, weight.scheme(), {n, weight.in_features()}).tensors();
  tensors.groups = weight.tensors().groups;
  tensors.input_multipliers = weight.tensors().input_multipliers;
  return {weight.scheme(), tensors};
}

TEST(Join, KeepsEachPartsValuesExactly) {
  Random random(3);
  for (const auto& [weight, description] : sample_weights(random)) {
    SCOPED_TRACE(description);
    const std::array parts = {sibling_of(random, weight, 1 + random.below(12)), weight,
                              sibling_of(random, weight, weight.out_features())};
    const Tensor joined = effective_values(join(parts));
    std::int64_t first = 0;
    for (const QuantizedWeight& part : parts) {
      EXPECT_TRUE(
          all_equal(joined.slice(0, first, first + part.out_features()), effective_values(part)));
      first += part.out_features();
    }
    const std::int64_t k = weight.in_features();
    const Tensor pairs =
        reshaped(effective_values(interleave(weight, parts[2])), {weight.out_features(), 2 * k});
    EXPECT_TRUE(all_equal(pairs.slice(1, 0, k), effective_values(weight)));
    EXPECT_TRUE(all_equal(pairs.slice(1, k, 2 * k), effective_values(parts[2])));
  }
}

TEST(Join, KeepsACalibrationOnlyIfAllPartsShareIt) {
  const auto calibrated = [](float input_scale) {
    WeightTensors tensors =
        quantize(Random(1).tensor(f32, {2, 4}), Scheme::named("w8a16")).tensors();
    tensors.input_scale = input_scale;
    return QuantizedWeight(Scheme::named("w8a16"), tensors);
  };
  EXPECT_EQ(interleave(calibrated(2), calibrated(2)).tensors().input_scale, 2);
  EXPECT_FALSE(interleave(calibrated(2), calibrated(3)).tensors().input_scale);
}

TEST(Join, RefusesPartsThatDisagree) {
  const auto plain = [](DType type, const Shape& shape) {
    return quantize(Random(1).tensor(type, shape), {});
  };
  EXPECT_REFUSED(join({}), "at least one");
  EXPECT_REFUSED(interleave(plain(f32, {2, 4}), plain(f32, {3, 4})), "the same N, got 2 and 3");
  EXPECT_REFUSED(interleave(plain(f32, {2, 4}), plain(f32, {2, 5})),
                 "must agree in scheme, type and K");
  EXPECT_REFUSED(interleave(plain(f32, {2, 4}), plain(f16, {2, 4})), "and none float16 [2, 4]");

  Random random(1);
  const QuantizedWeight awq = sample_weight(random, Scheme::named("w4a8-fp8"), {2, 256});
  const auto joined_with = [&](const std::function<void(WeightTensors&)>& change) {
    WeightTensors tensors = awq.tensors();
    change(tensors);
    return join(std::array{awq, awq, QuantizedWeight(awq.scheme(), tensors)});
  };
  EXPECT_EQ(why_kept_apart(std::array{awq, awq}), "");
  EXPECT_REFUSED(joined_with([](auto& part) { part.groups = index_tensor(Indices(256)); }),
                 "join: parts 0 and 2 must agree in their groups");
  EXPECT_REFUSED(
      joined_with([&](auto& part) { part.input_multipliers = random.tensor(f16, {256}); }),
      "their input multipliers");
  EXPECT_REFUSED(joined_with([](auto& part) { part.input_scale = 0.5F; }), "got none and 0.5");
}

}  // namespace
}  // namespace narrowgauge::test
