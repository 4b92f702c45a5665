#include "core/check.h"
#include "ops/route_data.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

std::vector<NarrowRoutesCase> make_cases() {
  std::vector<NarrowRoutesCase> cases;
  for (const Route::Problem& batch :
       {Route::Problem{3, 1, 1}, {9, 5, 7}, {70, 1024, 3}, {300, 33, 4}, {20000, 3, 2}}) {
    const auto tokens = static_cast<std::int32_t>(batch.tokens);
    const auto add = [&](const std::string& label, std::int32_t first, std::int32_t end) {
      cases.push_back(
          {.name = case_name({label, concat(tokens, "x", batch.slots, " of ", batch.experts)}),
           .problem = {.experts = batch.experts},
           .tokens = tokens,
           .slots = static_cast<std::int32_t>(batch.slots),
           .first_token = first,
           .end_token = end});
    };
    add("all", 0, tokens);
    add("first", 0, 1);
    add("middle", tokens / 3, tokens - tokens / 3);
    add("last", tokens - 1, tokens);
    add("none", tokens / 2, tokens / 2);
  }
  return cases;
}

class NarrowRoutesTrial : public Trial {
 public:
  explicit NarrowRoutesTrial(const NarrowRoutesCase& entry) : case_(entry) {
    const Route::Problem batch = {
        .tokens = entry.tokens, .experts = entry.problem.experts, .slots = entry.slots};
    // One id is out of range, so that some rows are unused.
    const RouteData data = {.problem = batch,
                            .ids = Random(1).indices(batch.rows(), batch.experts + 1)};
    routes_ = data.expected();
    Rig rig(Device::reference());
    expected_ = run(rig);
  }

  [[nodiscard]] Outputs run(Rig& rig) const final {
    const Placed starts = rig.output(DType::i32, {case_.problem.experts, 1});
    const Placed ends = rig.output(DType::i32, {case_.problem.experts, 1});
    rig.run<NarrowRoutes>(case_.problem,
                          {.offsets = rig.input(integers_of(routes_[RouteData::kOffsets])),
                           .row_tokens = rig.input(integers_of(routes_[RouteData::kRowTokens])),
                           .first_token = case_.first_token,
                           .end_token = case_.end_token,
                           .starts = starts.matrix.row<std::int32_t>(0),
                           .ends = ends.matrix.row<std::int32_t>(0)});
    return {Rig::read(starts), Rig::read(ends)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    EXPECT_TRUE(all_equal(outputs[0], expected_[0])) << "starts";
    EXPECT_TRUE(all_equal(outputs[1], expected_[1])) << "ends";
  }

 private:
  const NarrowRoutesCase& case_;
  Outputs routes_;
  Outputs expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<NarrowRoutesTrial>("NarrowRoutesCases", narrow_routes_cases());

}  // namespace

const std::vector<NarrowRoutesCase>& narrow_routes_cases() {
  static const std::vector<NarrowRoutesCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
