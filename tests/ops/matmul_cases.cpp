#include <array>

#include "core/check.h"
#include "ops/matmul_table.h"
#include "support/data.h"
#include "support/quantizations.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using enum Spacing;
using Table = MatmulTable;
using Sizes = Table::Sizes;
using Variation = Table::Variation;
using Residual = MatmulCase::Residual;
using Values = MatmulCase::Values;

Scheme weight_only(DType element, std::int64_t group, DType scale_type) {
  return {.weights = in_blocks(element, group, scale_type)};
}

void add_shapes(Table& table, const Scheme& scheme) {
  for (const std::int64_t m : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33, 64, 100, 129, 300}) {
    table.add("rows", scheme, {m, 150 + m % 7, 576}, {.bias = m % 2 == 1});
  }
  table.add("no_channels", scheme, {3, 0, 64}, {});
  for (const Sizes sizes : {Sizes{1, 1, 1},
                            {5, 1, 300},
                            {100, 1, 64},
                            {3, 70, 1},
                            {100, 70, 1},
                            {1, 33, 131},
                            {100, 257, 1001},
                            {8, 256, 1024},
                            {128, 256, 1024}}) {
    table.add("edges", scheme, sizes, {.bias = sizes.k > 1});
  }
  // Enough for a GPU to split K and to loop over tiles, and for a CPU to block every axis.
  for (const Sizes sizes : {Sizes{24, 1100, 4100},
                            {700, 4500, 320},
                            {3, 5000, 2200},
                            {130, 200, 8200},
                            {1, 40000, 136}}) {
    table.add("large", scheme, sizes,
              {.input = padded, .bias = true, .residual = Residual::in_place});
  }
}

void add_views(Table& table, const Scheme& scheme) {
  for (const std::int64_t m : {3, 100}) {
    table.add("padded", scheme, {m, 77, 203}, {.input = padded, .output = padded});
    table.add("unaligned", scheme, {m, 128, 256},
              {.input = unaligned, .output = unaligned, .residual = Residual::apart});
    table.add("reversed", scheme, {m, 77, 256}, {.input = reversed});
  }
  table.add_both("nan_row", scheme, {.values = Values::nan_row});
  table.add_both("huge_inputs", scheme, {.values = Values::huge_inputs});
}

void add_types(Table& table, const Scheme& scheme) {
  table.add_both("types", scheme, {.type = f32, .bias = true});
  table.add_both("types", scheme, {.type = f16, .bias = true});
  table.add_both("to_float32", scheme, {.output_type = f32});
  table.add("odd", scheme, {1, 67, 4099}, {.type = f32, .input = unaligned});
  table.add("odd", scheme, {33, 67, 1031}, {.type = f32, .input = padded});
}

/// The four products of a decoder block, and its head.
void add_fusions(Table& table, const Scheme& scheme) {
  using enum NormKind;
  table.add_both("rms_norm", scheme, {.norm = rms});
  table.add_both("gated_silu", scheme,
                 {.norm = rms, .epilogue = {.activation = Activation::silu, .gated = true}});
  table.add_both("layer_norm_gelu_tanh", scheme,
                 {.type = f32,
                  .norm = layer,
                  .bias = true,
                  .epilogue = {.activation = Activation::gelu_tanh}});
  table.add_both("residual", scheme, {.residual = Residual::apart});
  table.add_both("head", scheme, {.output_type = f32, .gathered = true, .norm = rms});
  table.add("gather", scheme, {5, 70, 203}, {.input = padded, .gathered = true});
  table.add("odd_norm", scheme, {1, 70, 4099}, {.input = padded, .norm = layer});
  table.add(
      "long_gated", scheme, {2, 600, 4100},
      {.input = padded, .norm = rms, .epilogue = {.activation = Activation::silu, .gated = true}});
}

void add_activations(Table& table) {
  const Scheme scheme = Scheme::named("w8a16");
  table.add_both("relu", scheme, {.bias = true, .epilogue = {.activation = Activation::relu}});
  table.add_both("silu", scheme, {.type = f32, .epilogue = {.activation = Activation::silu}});
  table.add_both("gelu", scheme, {.type = f32, .epilogue = {.activation = Activation::gelu}});
  table.add_both("gated_identity", scheme, {.output = unaligned, .epilogue = {.gated = true}});
  table.add_both("gated_gelu_residual", scheme,
                 {.type = f16,
                  .output = padded,
                  .bias = true,
                  .epilogue = {.activation = Activation::gelu, .gated = true},
                  .residual = Residual::in_place});
  table.add_both("capped_head", Scheme{}, {.output_type = f32, .epilogue = {.softcap = 1.5F}});
  table.add_both("gated_capped", scheme, {.type = f32, .epilogue = {.gated = true, .softcap = 30}});
  // Sums far into both tails, where a careless exponential overflows.
  for (const Activation activation : {Activation::silu, Activation::gelu, Activation::gelu_tanh}) {
    table.add(concat("saturated", static_cast<int>(activation)), scheme, {3, 202, 576},
              {.type = f32, .epilogue = {.activation = activation}, .values = Values::huge_inputs});
  }
}

void add_groups_and_scales(Table& table) {
  for (const std::int64_t group : std::array<std::int64_t, 5>{32, 64, 96, 256, Block::kWhole}) {
    table.add_both("groups", weight_only(i4, group, bf16), {});
  }
  for (const std::int64_t group : {32, 96, 128}) {
    table.add_both("groups", weight_only(i8, group, bf16), {});
  }
  table.add("group_beyond_k", weight_only(i4, 256, bf16), {3, 70, 100}, {});
  table.add("groups_across_splits", weight_only(i4, 96, bf16), {3, 300, 4104}, {});
  table.add("groups_across_splits", weight_only(i4, 256, bf16), {100, 300, 4104}, {});
  for (const DType scale_type : {f32, f16, bf16}) {
    for (const DType type : {f32, f16, bf16}) {
      table.add_both("scales", weight_only(i4, 128, scale_type), {.type = type});
    }
  }
  table.add_both("scales", weight_only(i8, Block::kWhole, f16), {});
  table.add_both("scales", weight_only(i8, 64, f32), {.type = f16});
  const Variation tiny = {.type = f16, .output_type = f32, .values = Values::tiny_weights};
  table.add_both("tiny_scales", weight_only(i4, 128, bf16), tiny);
  table.add_both("tiny_scales", weight_only(i8, 128, bf16), tiny);
  table.add_both("tiny_scales", weight_only(i8, Block::kWhole, f32), tiny);
}

void add_float_weights(Table& table) {
  for (const DType weight_type : {f32, f16, bf16}) {
    for (const DType type : {f32, f16, bf16}) {
      if (weight_type != type) {
        table.add_both(concat(weight_type, " weights"), {},
                       {.type = type, .weight_type = weight_type});
      }
    }
  }
  table.add_both("to_float16", {}, {.type = f32, .output_type = f16});
}

void add_quantized_inputs(Table& table) {
  for (const std::string_view name : {"w8a8-int8", "w8a8-fp8"}) {
    Scheme scheme = Scheme::named(name);
    table.add_both("prequantized", scheme, {.prequantized = true});
    table.add("prequantized", scheme, {17, 70, 203},
              {.type = f32, .prequantized = true, .input = padded});
    scheme.weights->scale_type = bf16;
    table.add_both("scales", scheme, {});
  }
  for (const std::int64_t m : {1, 20}) {
    table.add("largest_sum", Scheme::named("w8a8-int8"), {m, 5, 131071},
              {.type = f32, .prequantized = true, .input = padded, .values = Values::lowest_codes});
  }
}

/// Sizes cost little, since they seldom need a kernel of their own.
void add_sizes(Table& table, const Scheme& scheme) {
  for (const std::int64_t m : {0, 1, 17, 129}) {
    for (const std::int64_t n : {1, 105, 576}) {
      table.add("sizes", scheme, {m, n, n == 105 ? 203 : 400}, {.input = padded, .bias = n > 1});
    }
  }
  const Variation in_place = {.input = padded, .residual = Residual::in_place};
  table.add("sizes", scheme, {3, 70, 1}, in_place);
  table.add("sizes", scheme, {24, 300, 4100}, in_place);
  table.add("large", scheme, {300, 2300, 264}, in_place);
  table.add("large", scheme, {2, 2200, 2200}, in_place);
  Random random(std::ssize(scheme.name()));
  for (const std::int64_t most_rows : {8, 32, 140}) {
    const Sizes sizes = {1 + random.below(most_rows), 1 + random.below(300), 1 + random.below(700)};
    table.add("random", scheme, sizes, {.input = padded, .output = unaligned});
  }
  table.add_both("zero_rows", scheme, {.values = Values::zero_rows});
  table.add_both("least_scales", scheme, {.values = Values::tiny_scales});
  table.add_both("huge_scales", scheme, {.values = Values::huge_scales});
}

/// With few rows and with many, and a short last group.
void add_variant(Table& table, const std::string& label, const Scheme& scheme,
                 Variation variation) {
  variation.input = padded;
  table.add(label, scheme, {3, 105, 715}, variation);
  table.add(label, scheme, {100, 202, 715}, variation);
}

void add_weight_zeros(Table& table) {
  using enum ZeroPoints;
  const auto add = [&](const Quantization& weights, ZeroPoints kind, DType type) {
    add_variant(table, "zeros", {.weights = with_zeros(weights, kind)}, {.type = type});
  };
  add(in_blocks(i4, 32, f16), integer, f16);
  add(in_blocks(i4, 128, bf16), integer, bf16);
  add(in_blocks(i4, 64, f16), offset, f16);
  add(in_blocks(i4, 128, f32), offset, f32);
  add(in_blocks(i4, Block::kWhole, f32), integer, bf16);
  add(in_blocks(i8, 64, bf16), integer, bf16);
  add(in_blocks(i8, Block::kWhole, f16), integer, f16);
  add(in_blocks(i8, Block::kWhole, bf16), offset, bf16);
}

void add_weight_only(Table& table) {
  for (const std::string_view name : {"w8a8-fp8-block", "w4a8-int8", "mxfp8", "mxfp4", "nvfp4"}) {
    add_variant(table, "weight_only", without_activations(name), {});
  }
  add_variant(table, "weight_only", without_activations("w8a8-fp8"), {.type = f16});
  add_variant(table, "weight_only", without_activations("w4a8-fp8"), {.type = f16});
  add_variant(table, "weight_only", without_activations("mxfp4"), {.type = f16});
  add_variant(table, "weight_only", without_activations("nvfp4"), {.type = f32});
}

void add_four_bit_groups(Table& table) {
  for (const std::int64_t group : std::array<std::int64_t, 2>{32, Block::kWhole}) {
    add_variant(table, "groups", Scheme::named("w4a8-int8").with_group_size(group), {});
  }
  for (const std::int64_t group : std::array<std::int64_t, 3>{32, 64, Block::kWhole}) {
    add_variant(table, "groups", Scheme::named("w4a8-fp8").with_group_size(group), {});
  }
  add_variant(table, "groups",
              {.weights = in_blocks(i4, Block::kWhole, f32), .activations = kInt8Tokens}, {});
  Scheme asymmetric = Scheme::named("w4a8-fp8");
  asymmetric.weights = with_zeros(asymmetric.weights.value());
  add_variant(table, "zeros", asymmetric, {.type = f16});
  add_variant(table, "token_groups", with_activations("w4a8-fp8", kFp8Groups), {});
}

void add_token_terms(Table& table) {
  const Variation given = {.prequantized = true};
  const Variation shared = {.prequantized = true, .shares_scales = true};
  const Variation raw = {.output_type = i32, .prequantized = true};
  const Scheme asymmetric = with_activations("w8a8-int8", with_zeros(kInt8Tokens));
  add_variant(table, "token_zeros", asymmetric, {.bias = true});
  add_variant(table, "static", asymmetric, {.static_scale = true});
  add_variant(table, "shared_scale", asymmetric, shared);
  add_variant(table, "token_zeros", with_activations("w4a8-int8", with_zeros(kInt8Tokens)), given);
  add_variant(table, "int32", asymmetric, raw);
  add_variant(table, "int32", Scheme::named("w8a8-int8"), {.output_type = i32});
  add_variant(table, "int32", Scheme::named("w4a8-int8"), raw);
  table.add("int32_across_splits", asymmetric, {20, 70, 8200},
            {.output_type = i32, .prequantized = true, .input = padded, .output = unaligned});

  add_variant(table, "static", Scheme::named("w8a8-fp8-tensor"), {.static_scale = true});
  add_variant(table, "static", Scheme::named("nvfp4"), {.static_scale = true});
  add_variant(table, "e5m2", with_activations("mxfp8", mx(e5m2)), {});
  add_variant(table, "measured", with_activations("nvfp4", nvfp4(kPerTensor)), {});
  for (const std::string_view name : {"w8a8-fp8-tensor", "nvfp4"}) {
    add_variant(table, "shared_scale", Scheme::named(name), shared);
  }
  for (const std::string_view name : {"w8a8-fp8-block", "w4a8-fp8", "mxfp8", "mxfp4", "nvfp4"}) {
    add_variant(table, "prequantized", Scheme::named(name), given);
  }
}

/// A GPU has tiles of their own for these, and reaches them only with enough work.
void add_block_scales(Table& table) {
  const Scheme scheme = Scheme::named("w8a8-fp8-block");
  const Epilogue gated = {.activation = Activation::silu, .gated = true};
  table.add("wide", scheme, {250, 5901, 300},
            {.input = padded, .output = unaligned, .bias = true, .residual = Residual::apart});
  table.add("wide", scheme, {250, 5900, 300}, {.input = padded, .residual = Residual::in_place});
  table.add("wide", scheme, {1010, 8250, 130}, {.input = padded, .bias = true, .epilogue = gated});
  table.add("wide", scheme, {60, 25401, 130}, {.input = padded, .residual = Residual::in_place});
  table.add("wide", scheme, {195, 1100, 4100}, {.output_type = f32, .input = padded});

  Scheme for_each_channel = scheme;
  for_each_channel.weights = in_blocks(e4m3, 64, bf16);
  add_variant(table, "narrow", for_each_channel, {});

  Scheme with_outer_scales = scheme;
  with_outer_scales.weights = under(kPerRow, scheme.weights.value());
  table.add("outer_scales", with_outer_scales, {250, 5900, 300}, {.input = padded});
}

/// QServe per channel, whose offsets multiply the tokens' sums.
void add_channel_offsets(Table& table) {
  const Quantization weights = with_zeros(in_blocks(i4, Block::kWhole, f32), ZeroPoints::offset);
  const Scheme scheme = {.weights = weights, .activations = kInt8Tokens};
  add_sizes(table, scheme);
  add_variant(table, "prequantized", scheme, {.prequantized = true, .bias = true});
  add_variant(table, "shared_scale", scheme, {.prequantized = true, .shares_scales = true});
  add_variant(table, "static", scheme, {.type = f32, .static_scale = true});
  add_variant(table, "int32", scheme, {.output_type = i32, .prequantized = true});
  table.add_both("gated_silu", scheme,
                 {.type = f16,
                  .norm = Norm::Kind::rms,
                  .epilogue = {.activation = Activation::silu, .gated = true}});
  add_variant(table, "token_zeros", {.weights = weights, .activations = with_zeros(kInt8Tokens)},
              {});
}

/// 8-bit activations against weights that 8-bit arithmetic cannot take.
void add_expanded_tokens(Table& table) {
  const Quantization offsets = with_zeros(in_blocks(i4, 64, f16), ZeroPoints::offset);
  const Scheme awq = {.weights = under(kPerTensor, offsets), .activations = kFp8Tokens};
  add_variant(table, "expanded", awq, {.type = f16, .bias = true});
  add_variant(table, "expanded_static", awq,
              {.column_map = {.multiplied = true}, .static_scale = true});
  add_variant(table, "expanded_prequantized", awq, {.prequantized = true});
  add_variant(table, "expanded", {.weights = in_blocks(i8, 128, f16), .activations = kFp8Tokens},
              {});
  add_variant(table, "expanded", with_activations("w8a16", kFp8Tensor), {.type = f32});
  add_variant(table, "expanded", with_activations("nvfp4", kFp8Tokens), {});
  add_variant(table, "expanded", with_activations("w4a16", kInt8Tokens), {.norm = Norm::Kind::rms});
}

/// A CPU cuts these along K, and the last part is short.
void add_narrow_weights(Table& table) {
  const Scheme with_zero_points = {.weights = with_zeros(in_blocks(i4, 96, bf16))};
  const Scheme with_offsets = {.weights = with_zeros(in_blocks(i8, 64, f16), ZeroPoints::offset)};
  for (const Scheme& scheme :
       {Scheme{}, Scheme::named("w4a16"), Scheme::named("w4a8-int8"), Scheme::named("w8a8-int8"),
        Scheme::named("w8a8-fp8-block"), Scheme::named("nvfp4"), with_zero_points, with_offsets}) {
    table.add("narrow", scheme, {1, 33, 9000}, {.input = padded, .bias = true});
    table.add("narrow", scheme, {4, 130, 9000}, {.input = padded, .residual = Residual::in_place});
  }
  table.add("narrow", with_zero_points, {3, 70, 9000}, {.input = padded, .math = Math::fast});
}

void add_column_maps(Table& table) {
  const Scheme scheme = Scheme::named("w4a16");
  add_variant(table, "transposed", scheme, {.column_map = {.strided = true}});
  add_variant(table, "reordered", scheme,
              {.column_map = {.reordered_from = 700, .multiplied = true}});
  add_variant(table, "multiplied", Scheme::named("w4a8-fp8"),
              {.norm = Norm::Kind::rms, .column_map = {.multiplied = true}});
}

void add_fast_math(Table& table) {
  const Variation fast = {.math = Math::fast};
  for (const std::string_view name :
       {"w8a16", "w4a16", "w8a8-fp8", "w8a8-fp8-block", "w4a8-fp8", "mxfp8", "mxfp4"}) {
    add_variant(table, "fast", Scheme::named(name), fast);
  }
  add_variant(table, "fast", without_activations("nvfp4"), fast);
  add_variant(table, "fast", {.weights = with_zeros(in_blocks(i4, 128, bf16))}, fast);
  table.add("fast", Scheme::named("mxfp4"), {100, 300, 4096}, fast);
}

std::vector<MatmulCase> make_cases() {
  Table table;
  // These five cover each kind of operand, and so all the code that formats share.
  for (const std::string_view name : {"none", "w8a16", "w4a16", "w8a8-int8", "w8a8-fp8"}) {
    const Scheme scheme = Scheme::named(name);
    add_shapes(table, scheme);
    add_views(table, scheme);
    add_types(table, scheme);
    add_fusions(table, scheme);
  }
  for (const std::string_view name : Scheme::names()) {
    add_sizes(table, Scheme::named(name));
  }
  for (const std::string_view name : {"w8a8-fp8-block", "w4a8-int8", "nvfp4"}) {
    const Scheme scheme = Scheme::named(name);
    table.add_both("gated_silu", scheme,
                   {.type = f16,
                    .norm = Norm::Kind::rms,
                    .epilogue = {.activation = Activation::silu, .gated = true}});
    table.add_both("nan_row", scheme, {.values = Values::nan_row});
  }
  add_weight_zeros(table);
  add_weight_only(table);
  add_four_bit_groups(table);
  add_token_terms(table);
  add_block_scales(table);
  add_channel_offsets(table);
  add_expanded_tokens(table);
  add_narrow_weights(table);
  add_column_maps(table);
  add_fast_math(table);
  add_activations(table);
  add_groups_and_scales(table);
  add_float_weights(table);
  add_quantized_inputs(table);
  add_experts(table);
  return table.cases();
}

}  // namespace

const std::vector<MatmulCase>& matmul_cases() {
  static const std::vector<MatmulCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
