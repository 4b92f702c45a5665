#include <cmath>

#include "formats/numbers.h"
#include "ops/cache_append_data.h"
#include "ops/cache_formats.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

class CacheAppendTrial : public Trial {
 public:
  explicit CacheAppendTrial(const CacheAppendCase& entry)
      : problem_(entry.problem), data_(entry), expected_(run_reference(problem_)) {
    if (problem_.cache.codes) {
      CacheAppend::Problem unrounded = problem_;
      unrounded.dtype = DType::f32;
      unrounded.cache = {.page_tokens = problem_.cache.page_tokens,
                         .latent = problem_.cache.latent};
      unrounded_keys_ = values_of(run_reference(unrounded).keys);
      key_scales_ = values_of(expected_.key_scales);
    }
  }

  [[nodiscard]] Outputs run(Rig& rig) const override {
    const CacheAppendData::Results results = data_.run(rig, problem_);
    return {results.queries, results.keys, results.key_scales, results.values,
            results.value_scales};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    const Tolerance numbers = std::bind_front(&CacheAppendTrial::number_tolerance, this);
    const Tolerance codes = std::bind_front(&CacheAppendTrial::code_tolerance, this);
    const Tolerance scales = std::bind_front(&CacheAppendTrial::scale_tolerance, this);
    EXPECT_TRUE(all_near(outputs[0], expected_.queries, numbers)) << "queries";
    EXPECT_TRUE(all_near(outputs[1], expected_.keys, problem_.cache.codes ? codes : numbers))
        << "keys";
    EXPECT_TRUE(all_near(outputs[2], expected_.key_scales, scales)) << "the keys' scales";
    EXPECT_TRUE(all_equal(outputs[3], expected_.values)) << "values";
    EXPECT_TRUE(all_equal(outputs[4], expected_.value_scales)) << "the values' scales";
  }

 private:
  [[nodiscard]] CacheAppendData::Results run_reference(const CacheAppend::Problem& problem) const {
    Rig rig(Device::reference());
    return data_.run(rig, problem);
  }

  /// Of a query's or a key's channel, while it is still in fp32.
  [[nodiscard]] double arithmetic_error(std::int64_t channel) const {
    const Rotation& rotation = problem_.rotation;
    const bool rotated =
        channel >= rotation.first_channel && channel < rotation.first_channel + rotation.width;
    if (!rotated && !problem_.norm) {
      return 0;
    }
    // Sine and cosine to a few roundings, whatever the angle. A norm's factor adds a few more.
    return (problem_.norm ? 0x1p-20 : 0x1p-21) * Random::kBellLimit * rotation.amplitude;
  }

  /// That of the largest magnitude, if a scale is computed from it.
  [[nodiscard]] double range_error() const {
    return problem_.cache.token_scales ? arithmetic_error(problem_.rotation.first_channel) : 0;
  }

  [[nodiscard]] double number_tolerance(const Element& element) const {
    const double error = arithmetic_error(element.column % problem_.heads.size);
    return error == 0 ? 0 : error + 2 * rounding_error(problem_.dtype, element.value);
  }

  [[nodiscard]] double scale_tolerance(const Element& /*element*/) const {
    return range_error() / largest_code(problem_.cache.element(problem_.dtype));
  }

  /// A code may differ only if its fp32 value is that close to a tie.
  [[nodiscard]] double code_tolerance(const Element& element) const {
    const CacheFormat& format = problem_.cache;
    const std::int64_t head = element.row / format.page_tokens % problem_.heads.key_value;
    const double scale = key_scales_[format.token_scales ? element.row : head];
    const double value = unrounded_keys_[element.row * problem_.heads.size + element.column];
    const double error = arithmetic_error(element.column) + range_error();
    const auto code_of = [&](double x) {
      return round_to(format.element(problem_.dtype), static_cast<float>(x / scale));
    };
    return std::isnan(value) ? 0 : code_of(value + error) - code_of(value - error);
  }

  const CacheAppend::Problem& problem_;
  CacheAppendData data_;
  CacheAppendData::Results expected_;
  /// These two only for a cache of codes.
  std::vector<float> unrounded_keys_;
  std::vector<float> key_scales_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<CacheAppendTrial>("CacheAppendCases", cache_append_cases());

}  // namespace
}  // namespace narrowgauge::test
