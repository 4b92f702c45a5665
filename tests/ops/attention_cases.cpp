#include <cmath>

#include "core/check.h"
#include "ops/paged_batch.h"

namespace narrowgauge::test {
namespace {

using Sequences = std::vector<Sequence>;

struct Variation {
  DType dtype = DType::bf16;
  Heads heads = {.query = 6, .key_value = 2, .size = 64};
  std::int64_t page_tokens = 64;
  Spacing spacing = Spacing::padded;
  /// How far the batch's `max_keys` is above the true largest.
  std::int64_t spare_keys = 0;
  /// Times the usual 1 / sqrt(size).
  float sharpness = 1;
  std::optional<float> softcap = {};
  std::optional<std::int64_t> window = {};
};

AttentionCase make_case(const std::string& label, const Sequences& sequences,
                        const Variation& variation) {
  const Heads& heads = variation.heads;
  BatchShape batch = shape_of(sequences);
  batch.max_keys += variation.spare_keys;
  return {.name = case_name({label, concat(heads.query, "x", heads.key_value, "x", heads.size),
                             concat(variation.dtype)}),
          .problem = {.batch = batch,
                      .heads = heads,
                      .dtype = variation.dtype,
                      .page_tokens = variation.page_tokens,
                      .score = {.scale =
                                    variation.sharpness / std::sqrt(static_cast<float>(heads.size)),
                                .softcap = variation.softcap},
                      .mask = {.window = variation.window}},
          .sequences = sequences,
          .spacing = variation.spacing};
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
    add_both("small_pages", {.dtype = dtype, .heads = {8, 2, 128}, .page_tokens = 16});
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
  add_both("large_pages", {.page_tokens = 256});
  add_both("loose_bound", {.spare_keys = 8000});
  add_both("sharp", {.sharpness = 40});
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add_both("capped", {.dtype = dtype, .softcap = 4});
    add_both("window", {.dtype = dtype, .page_tokens = 16, .window = 37});
    add_both("capped_window", {.dtype = dtype, .heads = {4, 2, 256}, .softcap = 50, .window = 50});
  }
  for (const std::int64_t window : {1, 2, 16, 64, 65, 256, 1 << 30}) {
    add_both(concat("window ", window), {.window = window});
  }
  for (const Heads heads : {Heads{3, 3, 96}, {4, 2, 128}, {2, 1, 21}}) {
    add_both("capped_window", {.heads = heads, .softcap = 6, .window = 20});
  }
  add_both("saturated_cap", {.sharpness = 40, .softcap = 50});
  add_both("far_cap", {.dtype = DType::f32, .softcap = 1e6F});
  add("window_prompt", {{0, 700}}, {.heads = {2, 1, 64}, .window = 200});
  add("window_splits", {{9000, 1}, {2047, 1}}, {.heads = {8, 2, 128}, .window = 2000});
  add("window_chunk", {{3000, 70}}, {.heads = {2, 1, 96}, .page_tokens = 256, .window = 1500});
  add("no_tokens", {{7, 0}}, {});
  add("first_token", {{0, 1}}, {});
  add("few_new_tokens", {{2000, 3}, {511, 2}, {0, 4}}, {});
  add("chunk", {{1000, 129}}, {.heads = {4, 1, 128}});
  add("long_prompt", {{0, 1030}}, {.heads = {2, 1, 64}});
  // More tiles than a GPU has multiprocessors, some of them empty.
  const Sequences prompts = {{0, 300}, {9, 0}, {200, 97}, {0, 33}, {64, 1}, {0, 170}};
  add("many_tiles", prompts, {.heads = {30, 10, 64}, .page_tokens = 32});
  add("many_tiles", prompts, {.dtype = DType::f16, .heads = {16, 16, 192}, .window = 70});
  add("many_tiles", prompts, {.heads = {14, 14, 256}, .window = 20});
  add("long_and_short", {{5000, 1}, {3, 1}, {1023, 1}, {1024, 1}}, {});
  add("many_sequences", Sequences(600, {.cached = 18, .added = 1}),
      {.heads = {8, 8, 64}, .page_tokens = 16});
  return cases;
}

}  // namespace

const std::vector<AttentionCase>& attention_cases() {
  static const std::vector<AttentionCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
