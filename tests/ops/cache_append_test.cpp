#include <cmath>

#include "core/check.h"
#include "formats/numbers.h"
#include "ops/paged_batch.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

struct Variation {
  Heads heads = {.query = 6, .key_value = 2, .size = 64};
  /// By default, the whole head.
  std::optional<std::int64_t> width = {};
  std::int64_t page_tokens = 16;
  std::vector<Sequence> sequences = {{0, 37}, {15, 2}, {9, 0}, {64, 1}, {0, 0}, {31, 34}};
  Spacing spacing = Spacing::dense;
  std::int32_t position_offset = 0;
};

std::vector<CacheAppendCase> make_cases() {
  std::vector<CacheAppendCase> cases;
  const auto add = [&](const std::string& label, DType dtype, const Variation& variation) {
    cases.push_back({.name = case_name({label, concat(dtype)}),
                     .problem = {.tokens = shape_of(variation.sequences).tokens,
                                 .heads = variation.heads,
                                 .dtype = dtype,
                                 .page_tokens = variation.page_tokens,
                                 .rotation = {variation.width.value_or(variation.heads.size)}},
                     .sequences = variation.sequences,
                     .spacing = variation.spacing,
                     .position_offset = variation.position_offset});
  };
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    add("ragged", dtype, {});
    add("no_rotation", dtype, {.width = 0});
    add("far_positions", dtype, {.position_offset = 131000});
    add("unaligned", dtype, {.spacing = Spacing::unaligned});
  }
  const DType bf16 = DType::bf16;
  add("no_tokens", bf16, {.sequences = {{5, 0}}});
  add("one_token", bf16, {.heads = {32, 8, 128}, .page_tokens = 64, .sequences = {{127, 1}}});
  add("long_prompt", bf16,
      {.page_tokens = 256, .sequences = {{0, 700}}, .spacing = Spacing::padded});
  add("partial_rotation", bf16, {.heads = {4, 4, 80}, .width = 20});
  add("odd_size", bf16, {.heads = {3, 1, 21}, .width = 14});
  for (const std::int64_t size : {8, 20, 96, 256}) {
    add(concat("size ", size), bf16, {.heads = {3, 1, size}});
  }
  return cases;
}

class CacheAppendTrial : public Trial {
 public:
  explicit CacheAppendTrial(const CacheAppendCase& entry)
      : case_(entry),
        heads_(entry.problem.heads),
        batch_(entry.sequences, heads_, entry.problem.page_tokens),
        qkv_(Random(1).tensor(
            entry.problem.dtype,
            {entry.problem.tokens, (heads_.query + 2 * heads_.key_value) * heads_.size})) {
    const auto pairs = static_cast<int>(entry.problem.rotation.width / 2);
    for (int pair = 0; pair < pairs; ++pair) {
      frequencies_.push_back(
          std::pow(10000.0F, -static_cast<float>(pair) / static_cast<float>(pairs)));
    }
    Rig rig(Device::reference());
    expected_ = run(rig);
  }

  /// The queries, and both pools whole: slots that are not appended to must stay NaN.
  [[nodiscard]] Outputs run(Rig& rig) const final {
    const Placed qkv = rig.output(qkv_, case_.spacing);
    const Placed keys = rig.output(case_.problem.dtype, batch_.pool_shape());
    const Placed values = rig.output(case_.problem.dtype, batch_.pool_shape());
    rig.run<CacheAppend>(case_.problem,
                         {.qkv = qkv.matrix,
                          .frequencies = rig.input(frequencies_),
                          .batch = batch_.place(rig, case_.position_offset),
                          .cache = {.keys = keys.matrix.data, .values = values.matrix.data}});
    const Tensor queries = Rig::read(qkv).slice(1, 0, heads_.query * heads_.size);
    return {convert(queries, queries.dtype()), Rig::read(keys), Rig::read(values)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    // Sine and cosine to a few fp32 roundings, whatever the angle; then both sides round.
    const auto tolerance = [&](const Element& element) {
      const bool rotated = element.column % heads_.size < case_.problem.rotation.width;
      return rotated ? 0x1p-21 * Random::kBellLimit +
                           2 * rounding_error(case_.problem.dtype, element.value)
                     : 0;
    };
    EXPECT_TRUE(all_near(outputs[0], expected_[0], tolerance)) << "queries";
    EXPECT_TRUE(all_near(outputs[1], expected_[1], tolerance)) << "keys";
    EXPECT_TRUE(all_equal(outputs[2], expected_[2])) << "values";
  }

 private:
  const CacheAppendCase& case_;
  Heads heads_;
  PagedBatch batch_;
  Tensor qkv_;
  std::vector<float> frequencies_;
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
