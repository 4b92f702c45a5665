#include <array>

#include "ops/cache_formats.h"
#include "ops/paged_batch.h"
#include "support/data.h"

namespace narrowgauge::test {
namespace {

using Layout = CacheAppendCase::Layout;
using Parts = CacheAppend::Parts;
using Sequences = std::vector<Sequence>;
using Span = HeadNorm::Span;
using Table = std::vector<CacheAppendCase>;

/// Large enough to show if it is left out.
constexpr float kEpsilon = 0.1F;
constexpr HeadNorm kNorm = {.epsilon = kEpsilon};

/// Those of latent attention: the last channels, in neighbouring pairs.
constexpr Rotation kLatentRotation = {.width = 64, .first_channel = 512, .pair_distance = 1};

Sequences mixed_sequences() {
  return {{0, 5}, {15, 2}, {9, 0}, {64, 1}, {0, 0}, {57, 9}};
}

struct Variation {
  DType dtype = DType::bf16;
  Heads heads = {.query = 6, .key_value = 2, .size = 64};
  CacheFormat cache = {.page_tokens = 16};
  /// By default, of the whole head.
  std::optional<Rotation> rotation = {};
  std::optional<HeadNorm> norm = {};
  bool norm_weight = true;
  bool norm_bias = false;
  std::optional<float> clip = {};
  Parts parts = Parts::all;
  Sequences sequences = mixed_sequences();
  Spacing spacing = Spacing::dense;
  Layout layout = Layout::fused;
  std::int32_t position_offset = 0;
  Paging paging = {};
};

void add(Table& table, const std::string& label, const Variation& variation) {
  const Rotation rotation = variation.rotation.value_or(Rotation{.width = variation.heads.size});
  table.push_back(
      {.name = case_name({label, format_label(variation.cache), concat(variation.dtype)}),
       .problem = {.tokens = shape_of(variation.sequences).tokens,
                   .heads = variation.heads,
                   .dtype = variation.dtype,
                   .cache = variation.cache,
                   .rotation = rotation,
                   .norm = variation.norm,
                   .clip = variation.clip,
                   .parts = variation.parts},
       .sequences = variation.sequences,
       .spacing = variation.spacing,
       .position_offset = variation.position_offset,
       .layout = variation.layout,
       .norm_weight = variation.norm_weight,
       .norm_bias = variation.norm_bias,
       .paging = variation.paging});
}

void add_shapes(Table& table) {
  const Sequences ragged = {{0, 37}, {15, 2}, {9, 0}, {64, 1}, {0, 0}, {31, 34}};
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add(table, "ragged", {.dtype = dtype, .sequences = ragged});
    add(table, "unaligned", {.dtype = dtype, .spacing = Spacing::unaligned});
    add(table, "separate", {.dtype = dtype, .layout = Layout::separate});
  }
  add(table, "no_tokens", {.sequences = {{5, 0}}});
  add(table, "one_token", {.heads = {32, 8, 128}, .cache = {64}, .sequences = {{127, 1}}});
  add(table, "long_prompt", {.cache = {256}, .sequences = {{0, 700}}, .spacing = Spacing::padded});
  add(table, "odd_size", {.heads = {3, 1, 21}, .rotation = {{14}}});
  for (const std::int64_t size : {8, 20, 96, 128, 160, 256}) {
    add(table, concat("size ", size), {.heads = {3, 1, size}});
  }
  add(table, "narrow_values", {.heads = {4, 4, 192, 128}, .layout = Layout::separate});
  add(table, "odd_narrow_values", {.heads = {4, 2, 22, 13}});
  add(table, "far_pages", {.paging = {.far = true}});
  for (const Layout layout : {Layout::fused, Layout::separate}) {
    const std::string label = layout == Layout::fused ? "fused" : "separate";
    add(table, "queries_only " + label, {.norm = kNorm, .parts = Parts::queries, .layout = layout});
    add(table, "keys_and_values_only " + label,
        {.norm = kNorm, .parts = Parts::keys_and_values, .layout = layout});
  }
}

void add_rotations(Table& table) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add(table, "no_rotation", {.dtype = dtype, .rotation = Rotation{}});
    add(table, "far_positions", {.dtype = dtype, .position_offset = 131000});
    // The second sequence is of exactly this length, and others are shorter and longer.
    add(table, "second_table",
        {.dtype = dtype, .rotation = {{.width = 48, .amplitude = 1.25F, .extension = {{17}}}}});
    add(table, "growing_base",
        {.dtype = dtype, .rotation = {{.width = 64, .extension = {{17, 4}}}}});
    add(table, "neighbouring_pairs",
        {.dtype = dtype, .rotation = {{.width = 64, .pair_distance = 1}}});
  }
  add(table, "large_angles", {.dtype = DType::f32, .position_offset = 10'000'000});
  add(table, "no_rotation separate", {.rotation = Rotation{}, .layout = Layout::separate});
  add(table, "partial_rotation", {.heads = {4, 4, 80}, .rotation = {{20}}});
  add(table, "one_growing_pair",
      {.rotation = {{.width = 2, .extension = {{20, 2}}}}, .norm = kNorm});
  add(table, "last_channels",
      {.heads = {3, 3, 192, 128},
       .rotation = {{.width = 64, .first_channel = 128, .pair_distance = 1}}});
  add(table, "odd_first_channel", {.rotation = {{.width = 30, .first_channel = 7}}});
  add(table, "odd_first_neighbour",
      {.rotation = {{.width = 30, .first_channel = 7, .pair_distance = 1}},
       .layout = Layout::separate});
  add(table, "pairs_three_apart", {.rotation = {{.width = 54, .pair_distance = 3}}});
  add(table, "two_axes", {.rotation = {{.width = 64, .pair_distance = 16, .axes = 2}}});
  add(table, "three_axes", {.heads = {4, 2, 128}, .rotation = {{.width = 128, .axes = 3}}});
}

void add_norms(Table& table) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add(table, "norm", {.dtype = dtype, .norm = kNorm});
    add(table, "clip", {.dtype = dtype, .clip = 1.3F});
  }
  add(table, "clip_alone", {.rotation = Rotation{}, .clip = 0.7F});
  add(table, "clip_then_norm", {.norm = kNorm, .clip = 0.7F});
  add(table, "norm_alone", {.rotation = Rotation{}, .norm = kNorm, .spacing = Spacing::unaligned});
  add(table, "odd_size_norm", {.heads = {3, 1, 21}, .rotation = {{14}}, .norm = kNorm});
  for (const std::int64_t size : {8, 20, 96, 128, 160, 256}) {
    add(table, concat("norm size ", size), {.heads = {15, 3, size}, .norm = kNorm});
  }
  for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
    const std::string name = kind == NormKind::rms ? "rms_norm " : "layer_norm ";
    const auto norm = [&](Span span) { return HeadNorm{kind, kEpsilon, span}; };
    add(table, name + "bias", {.norm = norm(Span::head), .norm_bias = true});
    add(table, name + "bare", {.norm = norm(Span::head), .norm_weight = false});
    add(table, name + "distinct_heads", {.norm = norm(Span::distinct_heads), .norm_bias = true});
    add(table, name + "all_heads", {.heads = {18, 6, 128}, .norm = norm(Span::all_heads)});
    add(table, name + "all_heads odd_size",
        {.dtype = DType::f32,
         .heads = {6, 3, 21},
         .rotation = {{14}},
         .norm = norm(Span::all_heads),
         .norm_bias = true,
         .clip = 2});
  }
}

void add_formats(Table& table) {
  const auto latent = [](DType dtype, const CacheFormat& format) -> Variation {
    return {.dtype = dtype,
            .heads = latent_heads(3),
            .cache = as_latent(format),
            .rotation = kLatentRotation,
            .layout = Layout::separate};
  };
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add(table, "deepseek", latent(dtype, {}));
  }
  add(table, "small",
      {.heads = {4, 2, 40, 24}, .cache = as_latent({16}), .norm = kNorm, .paging = {.far = true}});

  for (const CacheFormat& format : kCodedFormats) {
    add(table, "rotated", {.heads = {4, 2, 128}, .cache = format});
    add(table, "exact", {.dtype = DType::f16, .cache = format, .rotation = Rotation{}});
    add(table, "norm far_pages",
        {.heads = {2, 2, 256}, .cache = format, .norm = kNorm, .paging = {.far = true}});
    add(table, "odd_sizes",
        {.dtype = DType::f32, .heads = {3, 3, 21, 10}, .cache = format, .rotation = {{14}}});
    add(table, "deepseek", latent(DType::bf16, format));
  }
}

Rotation random_rotation(Random& random, std::int64_t size) {
  Rotation rotation = {.axes = 1 + random.below(3)};
  const std::int64_t distance = 1 + random.below(random.below(2) == 0 ? 2 : size / 2);
  rotation.pair_distance = distance;
  rotation.width = 2 * distance * (1 + random.below(size / (2 * distance)));
  rotation.first_channel = random.below(size - rotation.width + 1);
  if (random.below(2) == 0) {
    rotation.amplitude = 1.25F;
    rotation.extension = {.original_length = 17, .growth = random.below(2) == 0 ? 0.0F : 3.0F};
  }
  return rotation;
}

Variation random_variation(Random& random) {
  const auto heads_or_tails = [&] { return random.below(2) == 0; };
  const auto one_of = [&](const auto& choices) { return choices[random.below(choices.size())]; };
  Variation variation = {
      .dtype = one_of(std::array{DType::f32, DType::f16, DType::bf16}),
      .heads = one_of(std::array<Heads, 4>{{{6, 2, 64}, {4, 1, 128, 96}, {3, 3, 50}, {2, 2, 256}}}),
      .norm_weight = heads_or_tails(),
      .norm_bias = heads_or_tails(),
      .parts = heads_or_tails() ? Parts::all : static_cast<Parts>(random.below(3)),
      .spacing = static_cast<Spacing>(random.below(4)),
      .layout = static_cast<Layout>(random.below(2)),
      .paging = {.far = heads_or_tails()}};
  variation.rotation = random_rotation(random, variation.heads.size);
  if (heads_or_tails()) {
    variation.cache = one_of(kCodedFormats);
  }
  variation.cache.latent = random.below(4) == 0;
  if (heads_or_tails()) {
    variation.norm = {.kind = one_of(std::array{NormKind::rms, NormKind::layer}),
                      .epsilon = kEpsilon,
                      .span = static_cast<Span>(random.below(3))};
  }
  if (heads_or_tails()) {
    variation.clip = 1.7F;
  }
  return variation;
}

Table make_cases() {
  Table table;
  add_shapes(table);
  add_rotations(table);
  add_norms(table);
  add_formats(table);
  Random random(6);
  for (int draw = 0; draw < 24; ++draw) {
    add(table, concat("random ", draw), random_variation(random));
  }
  return table;
}

}  // namespace

const std::vector<CacheAppendCase>& cache_append_cases() {
  static const Table cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
