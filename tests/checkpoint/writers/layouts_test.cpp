// What the writer stores, against what the readers make of it.

#include <gmock/gmock.h>

#include <tuple>

#include "checkpoint/checkpoint.h"
#include "checkpoint/writers/sample_run.h"
#include "core/check.h"
#include "formats/blocks.h"
#include "formats/numbers.h"
#include "formats/selection.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

constexpr std::int64_t kInputs = SampleRun::kInputs;

Scheme storable(std::string_view name) {
  return storable_scheme(Scheme::named(name), {kInputs}, DType::bf16).scheme;
}

Scheme weight_only(std::string_view name) {
  return {.weights = storable(name).weights};
}

Scheme with_zeros(Scheme scheme, std::optional<Quantization> Scheme::*side) {
  (scheme.*side)->zero_points = ZeroPoints::integer;
  return scheme;
}

/// NVFP4's outer scale is stored as its reciprocal, which may cost the last bit.
void expect_same(const QuantizedWeight& actual, const QuantizedWeight& expected) {
  const WeightTensors& read = actual.tensors();
  const WeightTensors& written = expected.tensors();
  EXPECT_TRUE(all_equal(read.codes, written.codes));
  for (const auto member : {&WeightTensors::scales, &WeightTensors::zeros}) {
    ASSERT_EQ((read.*member).has_value(), (written.*member).has_value());
    EXPECT_TRUE(!(read.*member) || all_equal(*(read.*member), *(written.*member)));
  }
  ASSERT_EQ(read.outer_scales.has_value(), written.outer_scales.has_value());
  if (read.outer_scales) {
    const double error = read.codes.dtype() == DType::e2m1 ? 0x1p-23 : 0;
    EXPECT_TRUE(all_near(*read.outer_scales, *written.outer_scales,
                         [error](const Element& each) { return error * each.value; }));
  }
  EXPECT_EQ(read.input_scale, written.input_scale);
  EXPECT_EQ(read.input_zero_point, written.input_zero_point);
}

void expect_round_trip(const std::vector<ModuleFormat>& formats, std::string_view layout) {
  const SampleRun run(formats);
  const TemporaryFolder output;
  EXPECT_EQ(CheckpointWriter(run.source.path(), run.plan, {output.path()}).layout(), layout);
  run.write({output.path()});

  const Checkpoint source(run.source.path());
  const Checkpoint written(output.path());
  std::set<std::string> unread;
  std::ranges::copy(written.names(), std::inserter(unread, unread.end()));
  const auto expect_tensor = [&](const std::string& name, const Tensor& expected) {
    const Tensor actual = written.files().at(name).load();
    EXPECT_TRUE(actual.dtype() == expected.dtype() && all_equal(actual, expected)) << name;
    unread.erase(name);
  };
  for (std::int64_t block = 0; block < run.plan.parts; ++block) {
    const Scheme& scheme = formats[block].scheme;
    SCOPED_TRACE(scheme.name());
    const std::string module = SampleRun::module(block);
    const StoredWeight stored = written.weight({module, run.plan.modules[block].shape});
    expect_same(stored.read(), run.parts[block].modules.at({module}));
    EXPECT_EQ(written.is_declared_quantized(module), scheme.weights && layout != "qserve");
    EXPECT_THAT(stored.warnings, testing::IsEmpty());
    if (!formats[block].has_input_scale) {
      EXPECT_EQ(stored.spec.scheme, scheme) << stored.spec.scheme.name();
    }
    EXPECT_EQ(stored.spec.scheme.activations.has_value(), scheme.activations.has_value());

    std::ranges::for_each(stored.tensors, [&](const std::string& name) { unread.erase(name); });
    std::apply(expect_tensor, *run.parts[block].tensors.begin());
    expect_tensor(module + ".bias", source.files().at(module + ".bias").load());
  }
  EXPECT_THAT(unread, testing::ElementsAre("model.embed_tokens.weight"));
}

TEST(WrittenLayouts, ReadBackEveryNamedScheme) {
  for (const std::string_view name : Scheme::names()) {
    const ModuleFormat format = {.scheme = storable(name), .has_input_scale = name == "nvfp4"};
    expect_round_trip({format}, name == "w4a8-int8" ? "qserve" : "compressed-tensors");
  }
}

TEST(WrittenLayouts, CompressedTensorsMixesFormats) {
  expect_round_trip(
      {{weight_only("nvfp4")},
       {weight_only("mxfp4")},
       {weight_only("w8a8-fp8-block")},
       {},
       {with_zeros(storable("w4a16"), &Scheme::weights)},
       {with_zeros(storable("w8a16"), &Scheme::weights)},
       {with_zeros(storable("w8a8-int8"), &Scheme::activations)},
       {Scheme::named("w4a8-int8").with_group_size(0)},
       {.scheme = with_zeros(storable("w8a8-int8"), &Scheme::activations), .has_input_scale = true},
       {.scheme = storable("w8a8-fp8-tensor"), .has_input_scale = true}},
      "compressed-tensors");
}

TEST(WrittenLayouts, QServeHasBothOfItsWidths) {
  expect_round_trip({{storable("w4a8-int8").with_group_size(64)}, {storable("w8a8-int8")}, {}},
                    "qserve");
}

TEST(WrittenLayouts, WhatNoneHoldsIsRefusedBeforeAnyWork) {
  const TemporaryFolder parent;
  const auto write = [&](const std::vector<ModuleFormat>& formats) {
    SampleRun(formats).write({parent.path() / "new" / "output"});
  };
  EXPECT_REFUSED(write({{storable("w4a8-int8")}, {storable("w4a16")}}),
                 "qserve cannot hold model.layers.1.mlp.down_proj [160, 256] in w4a16");
  EXPECT_REFUSED(write({{storable("nvfp4")}}), "NVFP4 activations need a calibrated scale");
  Scheme floored = storable("mxfp8");
  floored.activations.value().scale_rule = ScaleRule::floor;
  EXPECT_REFUSED(write({{floored}}), "MX activations have the scale rule");
  EXPECT_REFUSED(write({{storable("w4a16").with_group_size(96)}}), "96 do not divide 256 inputs");
  EXPECT_THAT(contents_of(parent.path()), testing::IsEmpty());
}

TEST(WrittenLayouts, CacheScalesAreReadBack) {
  const std::string attention = "model.layers.0.self_attn";
  for (const auto& [codes, scales] : {std::pair(DType::e4m3, CacheScales{{0.5F}, {0.3F}}),
                                      std::pair(DType::i8, CacheScales{{0.5F, 2}, {0.3F, 3}})}) {
    SampleRun run({{storable("w4a16")}});
    run.plan.cache = {.codes = codes, .has_scales_by_head = scales.keys.size() > 1};
    run.parts[0].cache_scales[attention] = scales;
    const TemporaryFolder output;
    run.write({output.path()});
    const StoredCacheScales stored = Checkpoint(output.path()).cache_scales(attention, 2);
    EXPECT_EQ(stored.codes, codes);
    EXPECT_EQ(stored.scales.keys, scales.keys);
    EXPECT_EQ(stored.scales.values, scales.values);
  }
}

TEST(WrittenLayouts, AQuantizedSourceIsDecodedWhereItIsNotReplaced) {
  SampleRun run({{storable("w8a8-fp8-block")}, {storable("w8a8-fp8-block")}});
  const TemporaryFolder first;
  const TemporaryFolder second;
  run.write({first.path()});
  const Tensor values = dequantize(run.parts[0].modules.begin()->second);
  const PlannedModule planned = {{SampleRun::module(1)}, values.shape(), {storable("w4a16")}};
  CheckpointWriter writer(first.path(), {.modules = {planned}, .parts = 1}, {second.path()});
  writer.write({.modules = {{planned.source, in_format(values, planned.format)}}});
  writer.finish();

  const Checkpoint written(second.path());
  EXPECT_THAT(written.quantized_modules(), testing::ElementsAre(SampleRun::module(1)));
  EXPECT_FALSE(written.contains(SampleRun::module(0) + ".weight_scale"));
  EXPECT_TRUE(all_equal(written.read({SampleRun::module(0) + ".weight", values.shape()}),
                        convert(values, DType::bf16)));
}

TEST(WrittenLayouts, PartsMustKeepToThePlan) {
  SampleRun run({{storable("w4a16")}, {storable("w8a16")}});
  const TemporaryFolder output;
  run.plan.modules[1].format = run.plan.modules[0].format;
  CheckpointWriter writer(run.source.path(), run.plan, {output.path()});
  EXPECT_REFUSED(writer.write(run.parts[1]), "but was planned as w4a16");
  writer.write(run.parts[0]);
  EXPECT_REFUSED(writer.finish(), "only 1 of 2 parts");
  writer.write({});
  EXPECT_REFUSED(writer.finish(), "model.layers.1.mlp.down_proj is in the plan, but was in no");
}

struct StackCase {
  std::string_view model_type;
  std::string_view mixture;
  std::array<std::string_view, 3> names;
};

TEST(WrittenLayouts, StacksAreTakenApart) {
  constexpr std::int64_t kExperts = 2;
  constexpr std::int64_t kSize = 96;
  constexpr std::int64_t kHidden = 128;
  const std::string stack = "model.layers.0.mlp.experts.gate_up_proj";
  for (const auto& [model_type, mixture, names] :
       {StackCase{"qwen3_moe", "mlp", {"gate_proj", "up_proj", "down_proj"}},
        StackCase{"gpt_oss", "mlp", {"gate_proj", "up_proj", "down_proj"}},
        StackCase{"mixtral", "block_sparse_moe", {"w1", "w3", "w2"}}}) {
    SCOPED_TRACE(model_type);
    const bool is_oss = model_type == "gpt_oss";
    Random random(1);
    const Tensor up = random.tensor(DType::bf16, {kExperts, 2 * kSize, kHidden});
    const Tensor down = random.tensor(DType::bf16, {kExperts, kHidden, kSize});
    const Tensor biases = random.tensor(DType::bf16, {kExperts, 2 * kSize});
    const auto stored = [&](const Tensor& tensor) {
      return convert(is_oss ? tensor.transposed() : tensor, DType::bf16);
    };
    const auto matrix = [](const Tensor& tensor, std::int64_t expert) {
      return reshaped(tensor.slice(0, expert, expert + 1), {tensor.shape()[1], tensor.shape()[2]});
    };
    const TemporaryFolder source;
    source.write("config.json", concat(R"({"model_type": ")", model_type, "\"}"));
    source.write("model.safetensors",
                 safetensors({{stack, stored(up)},
                              {stack + "_bias", biases},
                              {"model.layers.0.mlp.experts.down_proj", stored(down)},
                              {"model.layers.0.mlp.gate.weight", biases}}));

    // Only the second expert's gate and up are quantized, in blocks that straddle the two.
    const PlannedModule planned = {{stack, 1}, {2 * kSize, kHidden}, {storable("w8a8-fp8-block")}};
    const QuantizedWeight quantized = in_format(matrix(up, 1), planned.format);
    const TemporaryFolder output;
    CheckpointWriter writer(source.path(), {.modules = {planned}, .parts = 1}, {output.path()});
    writer.write({.modules = {{planned.source, quantized}}});
    writer.finish();

    const Checkpoint written(output.path());
    const std::string parent = concat("model.layers.0.", mixture, '.');
    EXPECT_TRUE(written.contains(parent + "gate.weight"));
    EXPECT_FALSE(written.contains(stack));
    for (std::int64_t expert = 0; expert < kExperts; ++expert) {
      const std::string path = concat(parent, "experts.", expert, '.');
      const auto values = [&](std::string_view name, const Shape& shape) {
        const std::string module = concat(path, name);
        EXPECT_EQ(written.is_declared_quantized(module), written.is_quantized(module)) << module;
        return dequantize(written.weight({module, shape}).read());
      };
      const Tensor expected = expert == 1 ? dequantize(quantized) : matrix(up, expert);
      for (const int half : {0, 1}) {
        Indices rows;
        for (std::int64_t row = 0; row < kSize; ++row) {
          rows.push_back(is_oss ? 2 * row + half : half * kSize + row);
        }
        EXPECT_TRUE(all_equal(values(names[half], {kSize, kHidden}), take_rows(expected, rows)));
        EXPECT_EQ(values_of(written.read({concat(path, names[half], ".bias"), {kSize}})),
                  values_of(take_columns(biases.slice(0, expert, expert + 1), rows)));
      }
      EXPECT_TRUE(all_equal(values(names[2], {kHidden, kSize}), matrix(down, expert)));
    }
  }
}

TEST(StorableScheme, GroupsDivideTheInputs) {
  const auto block = [](std::string_view name, std::int64_t inputs) {
    return storable_scheme(Scheme::named(name), {inputs}, DType::f16).scheme.weights->block;
  };
  EXPECT_EQ(block("w4a16", 1536), Block{.columns = 128});
  EXPECT_EQ(block("w4a16", 576), Block{.columns = 64});
  EXPECT_EQ(block("w4a8-int8", 160), Block{.columns = 32});
  EXPECT_EQ(block("w4a8-int8", 72), kPerRow);
  EXPECT_EQ(block("w8a8-fp8-block", 576), kPerRow);
  EXPECT_EQ(block("mxfp4", 72), Block{.columns = 32});
}

}  // namespace
}  // namespace narrowgauge::test
