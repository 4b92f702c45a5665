#include <cmath>

#include "core/check.h"
#include "formats/numbers.h"
#include "ops/paged_batch.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

/// Large enough to show if it is left out.
constexpr HeadNorm kNorm = {.epsilon = 0.1F};

struct Variation {
  Heads heads = {.query = 6, .key_value = 2, .size = 64};
  /// By default, the whole head.
  std::optional<std::int64_t> width = {};
  std::int64_t page_tokens = 16;
  std::vector<Sequence> sequences = {{0, 37}, {15, 2}, {9, 0}, {64, 1}, {0, 0}, {31, 34}};
  Spacing spacing = Spacing::dense;
  std::int32_t position_offset = 0;
  float amplitude = 1;
  std::optional<Rotation::Extension> extension = {};
  std::optional<HeadNorm> norm = {};
};

std::vector<CacheAppendCase> make_cases() {
  std::vector<CacheAppendCase> cases;
  const auto add = [&](const std::string& label, DType dtype, const Variation& variation) {
    cases.push_back(
        {.name = case_name({label, concat(dtype)}),
         .problem = {.tokens = shape_of(variation.sequences).tokens,
                     .heads = variation.heads,
                     .dtype = dtype,
                     .cache = {.page_tokens = variation.page_tokens},
                     .rotation = {.width = variation.width.value_or(variation.heads.size),
                                  .amplitude = variation.amplitude,
                                  .extension = variation.extension},
                     .norm = variation.norm},
         .sequences = variation.sequences,
         .spacing = variation.spacing,
         .position_offset = variation.position_offset});
  };
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add("ragged", dtype, {});
    add("no_rotation", dtype, {.width = 0});
    add("far_positions", dtype, {.position_offset = 131000});
    add("unaligned", dtype, {.spacing = Spacing::unaligned});
    add("norm", dtype, {.norm = kNorm});
    // The first sequence is of exactly this length, and others are shorter and longer.
    add("second_table", dtype, {.width = 48, .amplitude = 1.25F, .extension = {{37}}});
    add("growing_base", dtype, {.extension = {{.original_length = 37, .growth = 4}}});
  }
  const DType bf16 = DType::bf16;
  add("no_tokens", bf16, {.sequences = {{5, 0}}});
  add("one_token", bf16, {.heads = {32, 8, 128}, .page_tokens = 64, .sequences = {{127, 1}}});
  add("long_prompt", bf16,
      {.page_tokens = 256, .sequences = {{0, 700}}, .spacing = Spacing::padded});
  add("partial_rotation", bf16, {.heads = {4, 4, 80}, .width = 20});
  add("odd_size", bf16, {.heads = {3, 1, 21}, .width = 14});
  add("odd_size_norm", bf16, {.heads = {3, 1, 21}, .width = 14, .norm = kNorm});
  add("norm_alone", bf16, {.width = 0, .spacing = Spacing::unaligned, .norm = kNorm});
  add("one_growing_pair", bf16, {.width = 2, .extension = {{20, 2}}, .norm = kNorm});
  for (const std::int64_t size : {8, 20, 96, 128, 160, 256}) {
    add(concat("size ", size), bf16, {.heads = {3, 1, size}});
    add(concat("norm size ", size), bf16, {.heads = {15, 3, size}, .norm = kNorm});
  }
  return cases;
}

class CacheAppendTrial : public Trial {
 public:
  explicit CacheAppendTrial(const CacheAppendCase& entry)
      : case_(entry),
        heads_(entry.problem.heads),
        batch_(entry.sequences, heads_, entry.problem.cache.page_tokens),
        qkv_(Random(1).tensor(
            entry.problem.dtype,
            {entry.problem.tokens, (heads_.query + 2 * heads_.key_value) * heads_.size})) {
    add_frequencies(10000);
    if (entry.problem.rotation.extension) {
      add_frequencies(70000);
    }
    if (entry.problem.norm) {
      query_weights_ = Random(2).bells(heads_.size, 0.5F);
      key_weights_ = Random(3).bells(heads_.size, 0.5F);
    }
    Rig rig(Device::reference());
    expected_ = run(rig);
  }

  /// The queries, and both pools whole: slots that are not appended to must stay NaN.
  [[nodiscard]] Outputs run(Rig& rig) const final {
    const Placed qkv = rig.output(qkv_, case_.spacing);
    const Placed keys = rig.output(case_.problem.dtype, batch_.pool_shape());
    const Placed values = rig.output(case_.problem.dtype, batch_.pool_shape());
    const auto from_head = [&](std::int64_t head) {
      return Matrix{qkv.matrix.data + bytes_of(qkv.dtype, head * heads_.size),
                    qkv.matrix.row_bytes};
    };
    rig.run<CacheAppend>(case_.problem,
                         {.queries = qkv.matrix,
                          .keys = from_head(heads_.query),
                          .values = from_head(heads_.query + heads_.key_value),
                          .prepared_queries = qkv.matrix,
                          .rotation = {rig.input(frequencies_)},
                          .query_norm = {rig.input(query_weights_)},
                          .key_norm = {rig.input(key_weights_)},
                          .batch = batch_.place(rig, case_.position_offset),
                          .cache = {.keys = keys.matrix.data, .values = values.matrix.data}});
    const Tensor queries = Rig::read(qkv).slice(1, 0, heads_.query * heads_.size);
    return {convert(queries, queries.dtype()), Rig::read(keys), Rig::read(values)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    // Sine and cosine to a few fp32 roundings, whatever the angle; then both sides round.
    const auto tolerance = [&](const Element& element) {
      const bool rotated = element.column % heads_.size < case_.problem.rotation.width;
      if (!rotated && !case_.problem.norm) {
        return 0.0;
      }
      // A norm's factor adds a few more.
      const double arithmetic = case_.problem.norm ? 0x1p-20 : 0x1p-21;
      return arithmetic * Random::kBellLimit * case_.problem.rotation.amplitude +
             2 * rounding_error(case_.problem.dtype, element.value);
    };
    EXPECT_TRUE(all_near(outputs[0], expected_[0], tolerance)) << "queries";
    EXPECT_TRUE(all_near(outputs[1], expected_[1], tolerance)) << "keys";
    EXPECT_TRUE(all_equal(outputs[2], expected_[2])) << "values";
  }

 private:
  void add_frequencies(float base) {
    const std::int64_t pairs = case_.problem.rotation.pairs();
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      frequencies_.push_back(std::pow(base, -static_cast<float>(pair) / static_cast<float>(pairs)));
    }
  }

  const CacheAppendCase& case_;
  Heads heads_;
  PagedBatch batch_;
  Tensor qkv_;
  std::vector<float> frequencies_;
  std::vector<float> query_weights_;
  std::vector<float> key_weights_;
  Outputs expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<CacheAppendTrial>("CacheAppendCases", cache_append_cases());

}  // namespace

const std::vector<CacheAppendCase>& cache_append_cases() {
  static const std::vector<CacheAppendCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
