#include "core/check.h"
#include "ops/matmul_table.h"
#include "support/data.h"
#include "support/quantizations.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using enum Spacing;
using Table = MatmulTable;
using Variation = Table::Variation;
using Residual = MatmulCase::Residual;

constexpr Epilogue kSwiglu = {.activation = Activation::silu, .gated = true};

/// The two products of a layer.
constexpr Variation kUp = {.input = padded, .gathered = true, .bias = true, .epilogue = kSwiglu};
constexpr Variation kDown = {.input = padded, .output = padded, .bias = true};

/// Every slot goes to an expert at random.
ExpertLoad uniform_load(std::int64_t tokens, std::int64_t slots, std::int64_t experts) {
  ExpertLoad load = {.tokens = tokens, .slots = slots, .rows = std::vector<std::int32_t>(experts)};
  for (const std::int32_t expert : Random(8).indices(tokens * slots, experts)) {
    ++load.rows[expert];
  }
  return load;
}

/// These two have empty experts and unused rows.
ExpertLoad few_tokens() {
  return {.tokens = 4, .slots = 2, .rows = {0, 2, 0, 1, 4}};
}
ExpertLoad many_tokens() {
  return {.tokens = 70, .slots = 2, .rows = {5, 0, 1, 97, 3, 26, 0}};
}

/// With few tokens and with many, and a short last group.
void add_variant(Table& table, const std::string& label, const Scheme& scheme,
                 const Variation& variation) {
  const std::int64_t odd = variation.epilogue.gated ? 0 : 1;
  table.add_over_experts(label, scheme, {few_tokens(), 74 + odd, 331}, variation);
  table.add_over_experts(label, scheme, {many_tokens(), 138 + odd, 331}, variation);
}

template <class Member, class Value>
Variation with(Variation variation, Member Variation::*member, const Value& value) {
  variation.*member = value;
  return variation;
}

void add_loads(Table& table, const Scheme& scheme) {
  const auto add = [&](const std::string& label, const Table::ExpertSizes& sizes) {
    table.add_over_experts(label, scheme, sizes, kUp);
    table.add_over_experts(label, scheme, sizes, kDown);
  };
  add("no_tokens", {{0, 2, {0, 0, 0}}, 64, 64});
  add("one_token", {{1, 4, {1, 0, 0, 1, 1, 0, 0, 0, 1}}, 192, 256});
  add("one_token", {uniform_load(1, 8, kMaxExperts), 6, 40});
  add("eight_tokens", {uniform_load(8, 6, 20), 70, 200});
  add("forty_tokens", {uniform_load(40, 4, 33), 70, 136});
  add("more_than_processors", {uniform_load(4, 60, 400), 70, 331});
  add("alone", {{1, 1, {1}}, 2, 1});
  add("alone", {{100, 1, {100}}, 70, 136});
  add("all_on_the_first", {{3, 8, {24, 0, 0}}, 70, 136});
  add("all_on_the_last", {{75, 2, {0, 0, 0, 150}}, 70, 136});
  add("none_in_use", {{2, 2, {0, 0, 0}}, 70, 136});
  add("none_in_use", {{50, 2, {0, 0, 0}}, 70, 136});
  // Enough for a GPU to loop over tiles and to split K, and for a CPU to block every axis.
  add("large", {uniform_load(700, 2, kMaxExperts), 6, 40});
  add("large", {{600, 2, {600, 0, 257, 8, 320}}, 258, 72});
  add("large", {uniform_load(2, 4, 6), 3000, 136});
  add("large", {{3, 2, {1, 3, 2}}, 70, 4100});
  add("large", {{20, 2, {30, 1, 9}}, 70, 4100});
}

/// Enough rows and channels for Hopper to gather in a pass before the product.
void add_gathered_first(Table& table) {
  const Table::ExpertSizes sizes = {{260, 2, {300, 215}}, 8192, 136};
  table.add_over_experts("large", {}, sizes, kUp);
  table.add_over_experts("large", Scheme::named("w8a8-fp8-block"), sizes, kUp);
  table.add_over_experts("large rms_norm", Scheme::named("w8a8-fp8"), sizes,
                         with(kUp, &Variation::norm, Norm::Kind::rms));
  table.add_over_experts("large static", Scheme::named("w8a8-fp8-tensor"), sizes,
                         with(kUp, &Variation::static_scale, true));
}

/// An adapter's two products, for the rows of one request.
void add_narrowed(Table& table) {
  const Variation shrink = {.input = padded, .output = padded, .gathered = true, .narrowed = true};
  const Variation expand = {.input = padded, .residual = Residual::in_place, .narrowed = true};
  for (const DType type : {f32, f16, bf16}) {
    for (const ExpertLoad& load : {few_tokens(), many_tokens()}) {
      table.add_over_experts("narrowed", {}, {load, 12, 203}, with(shrink, &Variation::type, type));
      table.add_over_experts("narrowed", {}, {load, 203, 12}, with(expand, &Variation::type, type));
    }
  }
  add_variant(table, "narrowed", Scheme::named("w8a8-fp8"), expand);
}

void add_weights(Table& table) {
  using enum ZeroPoints;
  const auto add = [&](const std::string& label, const Quantization& weights, DType type) {
    add_variant(table, label, {.weights = weights}, with(kUp, &Variation::type, type));
  };
  add("zeros", with_zeros(in_blocks(i4, 32, f16), integer), f16);
  add("zeros", with_zeros(in_blocks(i4, 128, f32), offset), f32);
  add("zeros", with_zeros(in_blocks(i8, 64, bf16), integer), bf16);
  add("channels", in_blocks(i4, Block::kWhole, f32), f16);
  for (const std::string_view name : {"w8a8-fp8", "w8a8-fp8-block", "mxfp8", "mxfp4", "nvfp4"}) {
    add_variant(table, "weight_only", without_activations(name), kUp);
  }
  add_variant(table, "bfloat16_weights", {},
              {.type = f32, .weight_type = bf16, .input = padded, .gathered = true});
  for (const std::string_view name : {"w8a16", "w4a16", "w8a8-fp8", "w8a8-fp8-block", "mxfp4"}) {
    add_variant(table, "fast", Scheme::named(name), with(kUp, &Variation::math, Math::fast));
  }
  add_variant(table, "fast", {.weights = with_zeros(in_blocks(i4, 128, bf16))},
              with(kDown, &Variation::math, Math::fast));
}

void add_token_terms(Table& table) {
  const Quantization offsets = with_zeros(in_blocks(i4, Block::kWhole, f32), ZeroPoints::offset);
  const Scheme qserve = {.weights = offsets, .activations = kInt8Tokens};
  for (const Variation& variation : {kUp, kDown}) {
    add_variant(table, "token_zeros", with_activations("w8a8-int8", with_zeros(kInt8Tokens)),
                variation);
    add_variant(table, "channel_offsets", qserve, variation);
  }
  add_variant(table, "token_groups", with_activations("w4a8-fp8", kFp8Groups), kUp);
  add_variant(table, "expanded", with_activations("w4a16", kFp8Tokens), kUp);

  const Variation given = with(kUp, &Variation::prequantized, true);
  for (const std::string_view name : {"w8a8-int8", "w8a8-fp8-block", "nvfp4"}) {
    add_variant(table, "prequantized", Scheme::named(name), given);
  }
  add_variant(table, "shared_scale", Scheme::named("w8a8-fp8-tensor"),
              with(given, &Variation::shares_scales, true));
}

void add_prologues(Table& table) {
  const ColumnMap mapped = {.reordered_from = 320, .multiplied = true};
  for (const bool by_expert : {false, true}) {
    const std::string whose = by_expert ? "own " : "common ";
    const Variation up = with(kUp, &Variation::prologue_by_expert, by_expert);
    const Variation down = with(kDown, &Variation::prologue_by_expert, by_expert);
    for (const Variation& variation : {up, down}) {
      add_variant(table, whose + "map", Scheme::named("w4a16"),
                  with(variation, &Variation::column_map, mapped));
      add_variant(table, whose + "scale", Scheme::named("w8a8-fp8-tensor"),
                  with(variation, &Variation::static_scale, true));
    }
    add_variant(table, whose + "scale", Scheme::named("nvfp4"),
                with(up, &Variation::static_scale, true));
    add_variant(table, whose + "multipliers_rms_norm", Scheme::named("w8a8-int8"),
                with(with(up, &Variation::norm, Norm::Kind::rms), &Variation::column_map,
                     ColumnMap{.multiplied = true}));
  }
  for (const std::string_view name : {"none", "w4a16", "w8a8-fp8-block"}) {
    add_variant(table, "rms_norm", Scheme::named(name),
                with(kUp, &Variation::norm, Norm::Kind::rms));
  }
  add_variant(table, "transposed", {}, {.gathered = true, .column_map = {.strided = true}});
}

void add_epilogues(Table& table) {
  Epilogue clamped = kSwiglu;
  clamped.clamped_gate = {.limit = 1.25F, .alpha = 0.9F};
  for (const std::string_view name : {"none", "w8a8-fp8-block", "mxfp4"}) {
    add_variant(table, "clamped", Scheme::named(name), with(kUp, &Variation::epilogue, clamped));
  }
  clamped.clamped_gate = ClampedGate{};
  table.add_both("experts_clamped_dense", {}, {.type = f32, .bias = true, .epilogue = clamped});
  table.add_both("experts_clamped_dense", Scheme::named("w4a16"), {.epilogue = clamped});

  const Scheme scheme = Scheme::named("w8a16");
  add_variant(table, "gelu", scheme,
              {.type = f16, .input = padded, .gathered = true, .epilogue = {Activation::gelu}});
  add_variant(table, "to_float32", scheme, with(kDown, &Variation::output_type, f32));
  add_variant(
      table, "unaligned", scheme,
      {.input = unaligned, .output = unaligned, .gathered = true, .residual = Residual::apart});
  add_variant(table, "unaligned", scheme, {.input = unaligned, .output = unaligned});
  add_variant(table, "reversed", scheme, with(kUp, &Variation::input, reversed));
  add_variant(table, "nan_row", Scheme::named("w8a8-fp8"),
              with(kUp, &Variation::values, MatmulCase::Values::nan_row));
}

}  // namespace

void add_experts(MatmulTable& table) {
  // Floats, weights that are decoded, and quantized tokens.
  for (const std::string_view name : {"none", "w4a16", "w8a8-fp8-block"}) {
    add_loads(table, Scheme::named(name));
  }
  for (const std::string_view name : Scheme::names()) {
    // Experts never compute a scale for the whole tensor.
    const bool static_scale = name == "w8a8-fp8-tensor";
    for (const Variation& variation : {kUp, kDown}) {
      add_variant(table, "", Scheme::named(name),
                  with(variation, &Variation::static_scale, static_scale));
    }
  }
  add_gathered_first(table);
  add_narrowed(table);
  add_weights(table);
  add_token_terms(table);
  add_prologues(table);
  add_epilogues(table);
}

}  // namespace narrowgauge::test
