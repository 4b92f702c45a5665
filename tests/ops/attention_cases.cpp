#include <array>
#include <cmath>

#include "core/check.h"
#include "ops/cache_formats.h"
#include "ops/paged_batch.h"
#include "support/data.h"

namespace narrowgauge::test {
namespace {

using Bias = Score::Bias;
using Custom = Mask::Custom;
using Extent = Mask::Extent;
using LogSums = Attend::LogSums;
using Sequences = std::vector<Sequence>;

struct Variation {
  DType dtype = DType::bf16;
  Heads heads = {.query = 6, .key_value = 2, .size = 64};
  CacheFormat cache = {};
  Spacing spacing = Spacing::padded;
  /// How far the batch's `max_keys` is above the true largest.
  std::int64_t spare_keys = 0;
  /// Times the usual 1 / sqrt(size).
  float sharpness = 1;
  /// But for its scale.
  Score score = {};
  Mask mask = {};
  LogSums log_sums = LogSums::unused;
  Paging paging = {};
  float value_gain = 1;
  Math math = Math::exact;
};

AttentionCase make_case(const std::string& label, const Sequences& sequences,
                        const Variation& variation) {
  const Heads& heads = variation.heads;
  BatchShape batch = shape_of(sequences);
  batch.max_keys += variation.spare_keys;
  Score score = variation.score;
  score.scale = variation.sharpness / std::sqrt(static_cast<float>(heads.size));
  return {.name = case_name({label, format_label(variation.cache),
                             concat(heads.query, "x", heads.key_value, "x", heads.size),
                             heads.narrow_values ? concat("v", *heads.narrow_values) : "",
                             concat(variation.dtype)}),
          .problem = {.batch = batch,
                      .heads = heads,
                      .dtype = variation.dtype,
                      .cache = variation.cache,
                      .score = score,
                      .mask = variation.mask,
                      .log_sums = variation.log_sums,
                      .math = variation.math},
          .sequences = sequences,
          .spacing = variation.spacing,
          .paging = variation.paging,
          .value_gain = variation.value_gain};
}

/// Each option is on about half the time, unless cross attention excludes it.
Variation random_variation(Random& random) {
  const auto heads_or_tails = [&] { return random.below(2) == 0; };
  constexpr std::array kHeads = {Heads{6, 2, 64}, Heads{4, 1, 128}, Heads{3, 3, 96},
                                 Heads{2, 1, 256}};
  Variation variation = {.dtype = heads_or_tails() ? DType::bf16 : DType::f16,
                         .heads = kHeads[random.below(std::ssize(kHeads))],
                         .cache = {heads_or_tails() ? 16 : 64}};
  Score& score = variation.score;
  Mask& mask = variation.mask;
  score.softcap = heads_or_tails() ? std::optional(8.0F) : std::nullopt;
  score.learned_sinks = heads_or_tails();
  mask.extent = static_cast<Extent>(random.below(4));
  mask.padded = heads_or_tails();
  mask.custom = static_cast<Custom>(random.below(mask.extent == Extent::cross ? 2 : 3));
  if (mask.extent == Extent::cross) {
    return variation;
  }
  score.bias = static_cast<Bias>(random.below(4));
  if (heads_or_tails()) {
    score.logn_length = 100;
  }
  if (heads_or_tails()) {
    mask.window = 20 + random.below(200);
    mask.sink_tokens = random.below(*mask.window);
  }
  if (heads_or_tails()) {
    mask.sparsity = {.block_tokens = 48, .local_blocks = 2, .stride = 5, .head_step = 1};
  }
  return variation;
}

/// A variant costs a program for each GPU kernel, which all of its batches share.
void add_variants(std::vector<AttentionCase>& cases) {
  const Sequences decode = {{0, 1}, {16, 1}, {63, 1}, {40, 0}, {128, 1}, {31, 1}, {700, 1}};
  const Sequences drafts = {{0, 5}, {61, 5}, {126, 4}, {9, 0}, {540, 3}};
  const Sequences ragged = {{0, 150}, {0, 0}, {130, 1}, {61, 5}, {420, 70}};
  const Sequences split = {{2100, 1}, {5, 1}, {1500, 1}};
  const auto add = [&](const std::string& label, const Variation& variation) {
    cases.push_back(make_case("decode " + label, decode, variation));
    cases.push_back(make_case("drafts " + label, drafts, variation));
    cases.push_back(make_case("ragged " + label, ragged, variation));
    if (variation.score.bias != Bias::by_pair) {
      cases.push_back(make_case("split " + label, split, variation));
    }
  };

  add("learned_sinks", {.score = {.learned_sinks = true}, .mask = {.window = 1200}});
  add("alibi_logn", {.score = {.logn_length = 100, .bias = Bias::alibi}});
  add("t5_encoder",
      {.score = {.bias = Bias::by_distance}, .mask = {.extent = Extent::all, .padded = true}});
  add("explicit_prefix", {.score = {.bias = Bias::by_pair}, .mask = {.extent = Extent::prefix}});
  add("cross", {.mask = {.extent = Extent::cross}});
  for (const auto& [window, sinks] : {std::pair(37, 4), {200, 130}, {1400, 16}}) {
    add(concat("sink_tokens ", sinks),
        {.cache = {16}, .mask = {.window = window, .sink_tokens = sinks}});
  }
  for (const std::int32_t head_step : {0, 1}) {
    const BlockSparsity sparsity = {.local_blocks = 1, .head_step = head_step};
    add(concat("sparse ", head_step), {.heads = {4, 2, 128}, .mask = {.sparsity = sparsity}});
  }
  add("custom", {.mask = {.extent = Extent::all, .custom = Custom::all_keys}});
  add("tree", {.mask = {.custom = Custom::tree}});
  add("everything",
      {.dtype = DType::f32,
       .heads = {4, 2, 20},
       .score = {.logn_length = 100, .softcap = 8, .bias = Bias::alibi, .learned_sinks = true},
       .mask = {.window = 300,
                .sink_tokens = 21,
                .extent = Extent::prefix,
                .sparsity = {{.block_tokens = 16, .local_blocks = 3, .stride = 3}},
                .padded = true,
                .custom = Custom::tree}});

  // Blocks of Hopper's kernel that go from tiles with keys to tiles without, and back.
  const Sequences encoded = {{300, 200}, {0, 300}, {1, 33}, {0, 1}, {130, 170}};
  cases.push_back(make_case("many_tiles cross", encoded,
                            {.heads = {30, 10, 64}, .mask = {.extent = Extent::cross}}));

  Random random(5);
  for (int draw = 0; draw < 10; ++draw) {
    add(concat("random ", draw), random_variation(random));
  }
}

/// A variation on small batches of every kind.
void add_small(std::vector<AttentionCase>& cases, const std::string& label,
               const Variation& variation) {
  const Sequences decode = {{0, 1}, {16, 1}, {63, 1}, {40, 0}, {128, 1}, {200, 1}};
  const Sequences drafts = {{0, 4}, {62, 4}, {9, 0}, {157, 3}};
  const Sequences ragged = {{0, 70}, {0, 0}, {130, 1}, {61, 5}, {100, 33}};
  const Sequences split = {{1100, 1}, {5, 1}};
  cases.push_back(make_case("decode " + label, decode, variation));
  cases.push_back(make_case("drafts " + label, drafts, variation));
  cases.push_back(make_case("ragged " + label, ragged, variation));
  if (variation.score.bias != Bias::by_pair) {
    cases.push_back(make_case("split " + label, split, variation));
  }
}

void add_codes(std::vector<AttentionCase>& cases) {
  for (const CacheFormat& format : kCodedFormats) {
    add_small(cases, "codes", {.heads = {4, 2, 128}, .cache = format});
    // The slots behind the window and their scales are NaN, within pages that are read.
    add_small(cases, "codes unused_slots",
              {.dtype = DType::f16,
               .cache = format,
               .score = {.softcap = 8},
               .mask = {.window = 43, .sink_tokens = 5}});
    add_small(cases, "codes odd_sizes",
              {.dtype = DType::f32, .heads = {4, 2, 21, 10}, .cache = format});
  }
  add_small(cases, "codes", {.heads = {2, 1, 256}, .cache = kCodedFormats[3]});
  add_small(cases, "codes", {.heads = {3, 3, 80}, .cache = kCodedFormats[0]});
  // A weight times such a scale is outside the range of fp16.
  add_small(cases, "codes tiny_values",
            {.dtype = DType::f16, .cache = kCodedFormats[3], .value_gain = 0x1p-10F});
  add_small(cases, "codes huge_values", {.cache = kCodedFormats[1], .value_gain = 0x1p40F});
}

void add_narrow_and_latent(std::vector<AttentionCase>& cases) {
  add_small(cases, "narrow", {.heads = {2, 2, 192, 128}});
  add_small(cases, "narrow", {.dtype = DType::f16, .heads = {4, 2, 96, 64}, .cache = {16}});
  add_small(cases, "narrow", {.dtype = DType::f32, .heads = {4, 2, 64, 32}});
  add_small(cases, "narrow", {.heads = {2, 2, 192, 128}, .cache = kCodedFormats[2]});

  constexpr CacheFormat kLatent = as_latent({});
  add_small(cases, "deepseek", {.heads = latent_heads(2), .cache = kLatent});
  add_small(cases, "small", {.dtype = DType::f32, .heads = {4, 2, 48, 32}, .cache = kLatent});
  add_small(cases, "small", {.heads = {4, 1, 80, 64}, .cache = as_latent({16})});
  add_small(cases, "small", {.heads = {3, 1, 21, 10}, .cache = as_latent(kCodedFormats[1])});

  const auto add = [&](const std::string& label, const Sequences& sequences,
                       const Variation& variation) {
    cases.push_back(make_case(label + " deepseek", sequences, variation));
  };
  const Sequences decode = {{0, 1}, {9, 0}, {64, 1}, {150, 1}};
  const Sequences drafts = {{0, 3}, {126, 4}};
  add("decode", decode, {.dtype = DType::f16, .heads = latent_heads(16), .cache = as_latent({16})});
  add("decode", decode, {.dtype = DType::f32, .heads = latent_heads(5), .cache = kLatent});
  add("decode", {{70, 1}}, {.heads = latent_heads(128), .cache = kLatent});
  add("split merged", {{1100, 1}, {5, 1}},
      {.heads = latent_heads(16), .cache = kLatent, .log_sums = LogSums::merged});
  add("drafts tree", drafts,
      {.heads = latent_heads(20),
       .cache = kLatent,
       .score = {.softcap = 8},
       .mask = {.window = 50, .custom = Custom::tree},
       .paging = {.far = true}});
  for (const CacheFormat& format : kCodedFormats) {
    add("decode", decode, {.heads = latent_heads(16), .cache = as_latent(format)});
    add("drafts", drafts, {.heads = latent_heads(16), .cache = as_latent(format)});
  }
}

/// Each of these has few channels, and so can have the heads, keys or sequences that decide how a
/// GPU shares out the work.
void add_latent_batches(std::vector<AttentionCase>& cases) {
  const auto add = [&](const std::string& label, const Sequences& sequences, Variation variation) {
    variation.cache.latent = true;
    cases.push_back(make_case(label, sequences, variation));
  };
  const Heads many_heads = {128, 1, 80, 64};
  add("ragged_split", {{1500, 1}, {3, 1}, {0, 0}, {700, 2}, {63, 1}}, {.heads = many_heads});
  add("even_drafts", {{900, 3}, {62, 3}}, {.heads = many_heads});
  add("prompt_among_decodes", {{70, 1}, {0, 0}, {100, 300}, {900, 1}}, {.heads = {5, 1, 80, 64}});
  add("even_batch", Sequences(260, {.cached = 70, .added = 1}), {.heads = {2, 1, 80, 64}});
  Random random(11);
  Sequences uneven(200);
  for (Sequence& sequence : uneven) {
    const std::int64_t longest = random.below(20) == 0 ? 3000 : 150;
    sequence = {static_cast<std::int32_t>(random.below(longest)), random.below(8) == 0 ? 0 : 1};
  }
  add("uneven_batch", uneven, {.heads = {4, 2, 80, 64}});

  const Sequences split = {{1100, 2}, {0, 1}, {130, 3}};
  for (const Heads heads :
       {Heads{3, 1, 64}, {3, 1, 192, 144}, {3, 1, 288, 256}, {3, 1, 384, 320}, {3, 1, 448}}) {
    add("split size", split, {.heads = heads, .cache = {32}});
  }
  const Heads heads = {24, 1, 144, 128};
  add("split unaligned", split, {.heads = heads, .cache = {256}, .spacing = Spacing::unaligned});
  for (const CacheFormat& format : {CacheFormat{16}, kCodedFormats[0], kCodedFormats[3]}) {
    add("split sinks", split,
        {.dtype = DType::f16,
         .heads = heads,
         .cache = format,
         .score = {.logn_length = 100, .learned_sinks = true},
         .mask = {.window = 900, .sink_tokens = 5},
         .log_sums = LogSums::written});
    add("split empty_rows", split,
        {.heads = heads,
         .cache = format,
         .mask = {.extent = Extent::cross, .padded = true},
         .log_sums = LogSums::merged,
         .paging = {.far = true}});
  }
  add("split sparse", split, {.heads = heads, .mask = {.sparsity = {{.local_blocks = 1}}}});
}

void add_log_sums(std::vector<AttentionCase>& cases) {
  for (const LogSums log_sums : {LogSums::written, LogSums::merged}) {
    const std::string label = log_sums == LogSums::written ? "log_sums" : "merged";
    add_small(cases, label, {.heads = {4, 2, 128}, .log_sums = log_sums});
    add_small(cases, label + " sinks_once",
              {.dtype = DType::f16, .score = {.learned_sinks = true}, .log_sums = log_sums});
    // Some rows see no key, and some of those are merged with a result of none.
    add_small(cases, label + " empty_rows",
              {.mask = {.extent = Extent::cross, .padded = true}, .log_sums = log_sums});
    add_small(cases, label + " unaligned",
              {.dtype = DType::f32,
               .heads = {3, 1, 21},
               .spacing = Spacing::unaligned,
               .log_sums = log_sums});
  }
  add_small(
      cases, "merged prefix_chunk",
      {.heads = {2, 2, 192, 128}, .mask = {.extent = Extent::cross}, .log_sums = LogSums::merged});
}

/// Each of these shows an option at a token's depth, rather than at its index.
void add_trees(std::vector<AttentionCase>& cases) {
  constexpr BlockSparsity kSparsity = {.block_tokens = 16, .local_blocks = 1, .stride = 3};
  add_small(cases, "depths window", {.cache = {16}, .mask = {.window = 7, .custom = Custom::tree}});
  add_small(cases, "depths sink_tokens",
            {.mask = {.window = 11, .sink_tokens = 5, .custom = Custom::tree}});
  add_small(cases, "depths sparse", {.mask = {.sparsity = kSparsity, .custom = Custom::tree}});
  add_small(cases, "depths alibi_logn",
            {.score = {.logn_length = 4, .bias = Bias::alibi}, .mask = {.custom = Custom::tree}});
  for (const Bias bias : {Bias::by_distance, Bias::by_pair}) {
    add_small(cases, bias == Bias::by_pair ? "depths by_pair" : "depths by_distance",
              {.score = {.bias = bias}, .mask = {.extent = Extent::all, .custom = Custom::tree}});
  }
}

/// A few long sequences among many short ones, which a GPU cuts into equal shares. Shares begin and
/// end within tiles, and hold whole ones, empty ones and ones without keys.
void add_uneven_batches(std::vector<AttentionCase>& cases) {
  const auto add = [&](const std::string& label, std::int32_t added, const Variation& variation) {
    Sequences sequences;
    for (std::int32_t index = 0; index < 70; ++index) {
      const std::int32_t cached = index % 30 == 7 ? 2500 + index : index % 9 * 23;
      sequences.push_back({.cached = cached, .added = index % 5 == 4 ? 0 : 1 + index % added});
    }
    cases.push_back(make_case("uneven " + label, sequences, variation));
  };
  add("decode", 1, {.spare_keys = 8000});
  add("drafts", 9, {});
  add("codes", 1, {.heads = {4, 2, 128}, .cache = kCodedFormats[3]});
  add("sink_tokens", 9, {.cache = {16}, .mask = {.window = 1400, .sink_tokens = 16}});
  add("empty_rows", 1,
      {.mask = {.extent = Extent::cross, .padded = true}, .log_sums = LogSums::merged});
}

void add_large_offsets(std::vector<AttentionCase>& cases) {
  add_small(cases, "far_pages", {.paging = {.far = true}});
  add_small(cases, "far_pages",
            {.heads = {4, 2, 128}, .cache = kCodedFormats[3], .paging = {.far = true}});

  // A slope times an index, rather than a distance, would leave a score few bits.
  constexpr std::int32_t kFar = 1 << 20;
  for (const DType dtype : {DType::f32, DType::f16}) {
    const Variation variation = {.dtype = dtype,
                                 .heads = {2, 1, 64},
                                 .score = {.bias = Bias::alibi},
                                 .mask = {.window = 70},
                                 .log_sums = LogSums::written};
    cases.push_back(make_case("decode long_alibi", {{kFar, 1}}, variation));
    cases.push_back(make_case("drafts long_alibi", {{kFar - 2, 4}}, variation));
  }
}

/// Any score and mask, over any cache.
void add_random_caches(std::vector<AttentionCase>& cases) {
  constexpr std::array kHeads = {Heads{4, 2, 64}, Heads{3, 1, 128}, Heads{2, 2, 96, 64},
                                 Heads{2, 1, 192, 128}};
  Random random(7);
  for (int draw = 0; draw < 12; ++draw) {
    Variation variation = random_variation(random);
    variation.heads = kHeads[random.below(std::ssize(kHeads))];
    if (random.below(4) != 0) {
      variation.cache = kCodedFormats[random.below(std::ssize(kCodedFormats))];
    }
    variation.cache.latent = variation.heads.narrow_values && random.below(2) == 0;
    variation.log_sums = static_cast<LogSums>(random.below(3));
    variation.paging.far = random.below(2) == 0;
    add_small(cases, concat("random_cache ", draw), variation);
  }
}

void add_fast_math(std::vector<AttentionCase>& cases) {
  const auto fast = [](Variation variation) {
    variation.math = Math::fast;
    return variation;
  };
  constexpr Heads kHeads = {4, 2, 128};
  for (const CacheFormat& format : {kCodedFormats[2], kCodedFormats[3]}) {
    add_small(cases, "fast", fast({.heads = kHeads, .cache = format}));
    add_small(cases, "fast unused_slots",
              fast({.dtype = DType::f16,
                    .heads = {3, 1, 80},
                    .cache = format,
                    .spacing = Spacing::unaligned,
                    .score = {.softcap = 8},
                    .mask = {.window = 43, .sink_tokens = 5},
                    .value_gain = 0x1p-10F}));
  }
  const Sequences prompts = {{0, 300}, {9, 0}, {600, 97}, {0, 33}, {64, 1}, {0, 170}};
  cases.push_back(make_case("many_tiles fast", prompts,
                            fast({.heads = {30, 10, 64}, .cache = kCodedFormats[3]})));
  add_small(cases, "fast", fast({.heads = {4, 1, 96, 64}, .cache = as_latent(kCodedFormats[2])}));
  // No kernel rounds these.
  add_small(cases, "fast", fast({.heads = {2, 1, 256}, .cache = kCodedFormats[3]}));
  add_small(cases, "fast", fast({.heads = kHeads, .cache = kCodedFormats[1]}));

  Random random(8);
  for (int draw = 0; draw < 6; ++draw) {
    Variation variation = fast(random_variation(random));
    variation.heads = kHeads;
    variation.cache = kCodedFormats[2 + draw % 2];
    variation.log_sums = static_cast<LogSums>(draw % 3);
    variation.paging.far = draw >= 3;
    add_small(cases, concat("fast random ", draw), variation);
  }
}

std::vector<AttentionCase> make_cases() {
  std::vector<AttentionCase> cases;
  const auto add = [&](const std::string& label, const Sequences& sequences,
                       const Variation& variation) {
    cases.push_back(make_case(label, sequences, variation));
  };
  // Both hold an empty sequence, and lengths on each side of the edges of pages and tiles.
  const Sequences decode = {{0, 1},  {15, 1}, {16, 1},  {63, 1},
                            {40, 0}, {64, 1}, {127, 1}, {700, 1}};
  const Sequences ragged = {{0, 67}, {0, 0}, {130, 1}, {61, 5}, {20, 0}, {0, 1}, {100, 33}};
  const auto add_both = [&](const std::string& label, const Variation& variation) {
    add("decode " + label, decode, variation);
    add("ragged " + label, ragged, variation);
  };

  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add_both("", {.dtype = dtype});
    add_both("small_pages", {.dtype = dtype, .heads = {8, 2, 128}, .cache = {16}});
    add("prompt", {{0, 300}}, {.dtype = dtype, .spacing = Spacing::dense});
    add("long_decode", {{9000, 1}}, {.dtype = dtype, .heads = {8, 2, 128}});
  }
  for (const std::int64_t size : {8, 20, 21, 32, 80, 96, 256}) {
    add_both("size", {.heads = {4, 2, size}});
  }
  add_both("size", {.dtype = DType::f32, .heads = {2, 1, 20}});
  add_both("size", {.dtype = DType::f32, .heads = {2, 1, 256}});
  for (const Heads heads : {Heads{1, 1, 64}, {5, 5, 64}, {9, 3, 64}, {8, 1, 64}, {32, 1, 64}}) {
    add_both("group", {.heads = heads});
  }
  add_both("unaligned", {.spacing = Spacing::unaligned});
  add_both("large_pages", {.cache = {256}});
  add_both("loose_bound", {.spare_keys = 8000});
  add_both("sharp", {.sharpness = 40});
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add_both("capped", {.dtype = dtype, .score = {.softcap = 4}});
    add_both("window", {.dtype = dtype, .cache = {16}, .mask = {.window = 37}});
    add_both(
        "capped_window",
        {.dtype = dtype, .heads = {4, 2, 256}, .score = {.softcap = 50}, .mask = {.window = 50}});
  }
  for (const std::int64_t window : {1, 2, 16, 64, 65, 256, 1 << 30}) {
    add_both(concat("window ", window), {.mask = {.window = window}});
  }
  for (const Heads heads : {Heads{3, 3, 96}, {4, 2, 128}, {2, 1, 21}}) {
    add_both("capped_window", {.heads = heads, .score = {.softcap = 6}, .mask = {.window = 20}});
  }
  add_both("saturated_cap", {.sharpness = 40, .score = {.softcap = 50}});
  add_both("far_cap", {.dtype = DType::f32, .score = {.softcap = 1e6F}});
  add("window_prompt", {{0, 700}}, {.heads = {2, 1, 64}, .mask = {.window = 200}});
  add("window_splits", {{9000, 1}, {2047, 1}}, {.heads = {8, 2, 128}, .mask = {.window = 2000}});
  add("window_chunk", {{3000, 70}},
      {.heads = {2, 1, 96}, .cache = {256}, .mask = {.window = 1500}});
  add("no_tokens", {{7, 0}}, {});
  add("first_token", {{0, 1}}, {});
  add("few_new_tokens", {{2000, 3}, {511, 2}, {0, 4}}, {});
  add("chunk", {{1000, 129}}, {.heads = {4, 1, 128}});
  add("long_prompt", {{0, 1030}}, {.heads = {2, 1, 64}});
  // More tiles than a GPU has multiprocessors, some of them empty.
  const Sequences prompts = {{0, 300}, {9, 0}, {200, 97}, {0, 33}, {64, 1}, {0, 170}};
  add("many_tiles", prompts, {.heads = {30, 10, 64}, .cache = {32}});
  add("many_tiles", prompts, {.dtype = DType::f16, .heads = {16, 16, 192}, .mask = {.window = 70}});
  add("many_tiles", prompts, {.heads = {14, 14, 256}, .mask = {.window = 20}});
  add("long_and_short", {{5000, 1}, {3, 1}, {1023, 1}, {1024, 1}}, {});
  add("many_sequences", Sequences(600, {.cached = 18, .added = 1}),
      {.heads = {8, 8, 64}, .cache = {16}});
  add_variants(cases);
  add_codes(cases);
  add_narrow_and_latent(cases);
  add_latent_batches(cases);
  add_log_sums(cases);
  add_trees(cases);
  add_uneven_batches(cases);
  add_large_offsets(cases);
  add_random_caches(cases);
  add_fast_math(cases);
  return cases;
}

}  // namespace

const std::vector<AttentionCase>& attention_cases() {
  static const std::vector<AttentionCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
