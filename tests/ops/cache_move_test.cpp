#include <numeric>

#include "core/check.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

constexpr std::int32_t kPages = 3;
constexpr std::int32_t kPageTokens = 32;

std::vector<CacheMoveCase> make_cases() {
  std::vector<CacheMoveCase> cases;
  for (const std::int64_t slot_bytes : {1, 4, 24, 256}) {
    for (const std::int64_t moves : {0, 1, 150}) {
      cases.push_back({.name = case_name({concat(moves, " moves of ", slot_bytes, " bytes")}),
                       .problem = {.strips = 3, .moves = moves},
                       .slot_bytes = slot_bytes});
    }
  }
  return cases;
}

/// The strips are the heads of one plane. With so few pages, most moves depend on earlier ones.
class CacheMoveTrial : public Trial {
 public:
  explicit CacheMoveTrial(const CacheMoveCase& entry)
      : case_(entry),
        before_(Random(2).codes(DType::i8,
                                {entry.problem.strips * kPages * kPageTokens, entry.slot_bytes})) {
    Random random(1);
    const std::int64_t heads = entry.problem.strips;
    // For each slot of a head, the one whose contents it has.
    std::vector<std::int32_t> origins(std::size_t{kPages} * kPageTokens);
    std::iota(origins.begin(), origins.end(), 0);

    for (std::int64_t index = 0; index < entry.problem.moves; ++index) {
      const std::vector<std::int32_t> pages = random.permutation(kPages);
      const std::int32_t slots = index % 8 == 0 ? 1 + random.below(kPageTokens) : 1;
      const CacheMove::Move move = {
          .source = {pages[0], random.below(kPageTokens - slots + 1)},
          .destination = {pages[1], random.below(kPageTokens - slots + 1)},
          .slots = slots};
      std::copy_n(&origins[move.source.page * kPageTokens + move.source.index], slots,
                  &origins[move.destination.page * kPageTokens + move.destination.index]);
      moves_.push_back(move);
    }

    for (std::int64_t row = 0; row < rows_of(before_); ++row) {
      const std::int64_t head = row / kPageTokens % heads;
      const std::int32_t slot =
          origins[row / kPageTokens / heads * kPageTokens + row % kPageTokens];
      const std::int64_t origin =
          (slot / kPageTokens * heads + head) * kPageTokens + slot % kPageTokens;
      const std::vector<float> values = values_of(before_.slice(0, origin, origin + 1));
      expected_.insert(expected_.end(), values.begin(), values.end());
    }
  }

  [[nodiscard]] Outputs run(Rig& rig) const final {
    const Placed plane = rig.output(before_);
    const std::int64_t heads = case_.problem.strips;
    std::vector<CacheMove::Strip> strips;
    for (std::int64_t head = 0; head < heads; ++head) {
      strips.push_back({.data = plane.matrix.row(head * kPageTokens),
                        .page_bytes = heads * kPageTokens * case_.slot_bytes,
                        .slot_bytes = case_.slot_bytes});
    }
    const Matrix table =
        rig.input(Tensor::view(strips.data(), DType::u8, {heads, sizeof(CacheMove::Strip)}));
    rig.run<CacheMove>(case_.problem,
                       {.strips = table.row<CacheMove::Strip>(0), .moves = moves_.data()});
    return {Rig::read(plane)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    EXPECT_TRUE(all_equal(outputs[0], tensor_of(DType::i8, before_.shape(), expected_)));
  }

 private:
  const CacheMoveCase& case_;
  Tensor before_;
  std::vector<CacheMove::Move> moves_;
  std::vector<float> expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<CacheMoveTrial>("CacheMoveCases", cache_move_cases());

}  // namespace

const std::vector<CacheMoveCase>& cache_move_cases() {
  static const std::vector<CacheMoveCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
