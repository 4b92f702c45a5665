#include <array>

#include "core/check.h"
#include "ops/cases.h"

namespace narrowgauge::test {
namespace {

using enum RouterScore;
using Values = RouteCase::Values;

struct Router {
  std::string name;
  std::int64_t experts = 1;
  Routing routing;
  bool selection_bias = false;
};

/// Those of the models, each at its own size.
std::vector<Router> model_routers() {
  const Routing limited = {.top_k = 3, .groups = 8, .kept_groups = 3, .factor = 16};
  const Routing limited_renormalized = {
      .top_k = 3, .groups = 8, .kept_groups = 3, .renormalize = true};
  const Routing deepseek_v3 = {.top_k = 8,
                               .score = sigmoid,
                               .groups = 8,
                               .kept_groups = 4,
                               .group_rank = GroupRank::best_two,
                               .renormalize = true,
                               .factor = 2.5F};
  return {{"plain", 60, {.top_k = 4}},
          {"renormalized", 128, {.top_k = 8, .renormalize = true}},
          {"device_limited", 80, limited},
          {"device_limited_renormalized", 80, limited_renormalized},
          {"deepseek_v3", 256, deepseek_v3, true},
          {"sparse_mixer", 16, {.top_k = 2, .score = sparse_mixer}}};
}

/// The limits of each size, and options that no model combines.
std::vector<Router> other_routers() {
  const auto grouped = [](std::int64_t top_k, std::int64_t groups, std::int64_t kept) {
    return Routing{.top_k = top_k, .groups = groups, .kept_groups = kept};
  };
  const auto by_two = [](Routing routing) {
    routing.score = sigmoid;
    routing.group_rank = GroupRank::best_two;
    return routing;
  };
  return {{"plain", 1, {}},
          {"plain", 4, {}},
          {"plain", 42, {.top_k = 3}},
          {"plain", 1024, {.top_k = 3}},
          {"all", 33, {.top_k = 33, .renormalize = true}},
          {"all", 1024, {.top_k = 1024}},
          {"biased", 70, {.top_k = 5, .factor = 0.5F}, true},
          {"sigmoid", 1, {.score = sigmoid, .renormalize = true}},
          {"sigmoid", 385, {.top_k = 8, .score = sigmoid}, true},
          {"sigmoid_all", 7, {.top_k = 7, .score = sigmoid, .factor = 3}},
          {"one_group_whole", 35, grouped(7, 5, 1)},
          {"every_group", 12, grouped(5, 3, 3), true},
          {"groups_of_one", 1024, grouped(4, 1024, 40)},
          {"groups_of_two", 200, by_two(grouped(6, 100, 3)), true},
          {"two_groups", 1022, by_two(grouped(9, 2, 1))},
          {"sparse_mixer", 2, {.top_k = 2, .score = sparse_mixer}},
          {"sparse_mixer", 1000, {.top_k = 2, .score = sparse_mixer, .mixer_epsilon = 0.1F}}};
}

class Table {
 public:
  RouteCase& add(const Router& router, std::int64_t tokens, Values values = Values::ordinary) {
    RouteCase& entry = add(router.name,
                           {.tokens = tokens,
                            .experts = router.experts,
                            .slots = router.routing.top_k,
                            .routing = router.routing},
                           values);
    entry.selection_bias = router.selection_bias;
    return entry;
  }

  RouteCase& add(const std::string& label, const Route::Problem& problem, Values values) {
    constexpr std::array kNames = {"",          "one_expert", "ties",   "close",
                                   "far_apart", "non_finite", "unused", "all_unused"};
    const std::string sizes = concat(problem.tokens, "x", problem.slots, " of ", problem.experts);
    return cases_.emplace_back(
        RouteCase{.name = case_name({label, kNames.at(static_cast<std::size_t>(values)), sizes}),
                  .problem = problem,
                  .values = values});
  }

  [[nodiscard]] std::vector<RouteCase> cases() const { return cases_; }

 private:
  std::vector<RouteCase> cases_;
};

void add_given_ids(Table& table) {
  for (const Route::Problem& problem : {Route::Problem{0, 4, 2},
                                        {1, 1, 1},
                                        {1, 128, 8},
                                        {7, 3, 9},
                                        {33, 1024, 40},
                                        {1025, 60, 1},
                                        {3001, 1, 2},
                                        {40001, 129, 3}}) {
    table.add("given", problem, Values::ordinary);
    table.add("given", problem, Values::unused);
  }
  for (const std::int64_t tokens : {5, 9000}) {
    table.add("given", {tokens, 1024, 4}, Values::one_expert);
    table.add("given", {tokens, 8, 2}, Values::all_unused);
  }
}

std::vector<RouteCase> make_cases() {
  Table table;
  for (const Router& router : model_routers()) {
    for (const std::int64_t tokens : {0, 1, 8, 1100}) {
      table.add(router, tokens);
    }
    table.add(router, 33).spacing = Spacing::unaligned;
    table.add(router, 70, Values::one_expert).spacing = Spacing::reversed;
    table.add(router, 70, Values::ties);
    table.add(router, 70, Values::non_finite).spacing = Spacing::padded;
  }
  for (const Router& router : other_routers()) {
    table.add(router, 3);
    table.add(router, 37, Values::ties).spacing = Spacing::padded;
    table.add(router, 37, Values::non_finite);
  }
  const Router mixtral = {"renormalized", 8, {.top_k = 2, .renormalize = true}};
  table.add(mixtral, 30011);
  table.add(mixtral, 5000, Values::one_expert);
  table.add({"plain", 100, {.top_k = 50}}, 20, Values::far_apart);
  table.add({"sparse_mixer", 16, {.top_k = 2, .score = sparse_mixer}}, 200, Values::close);
  add_given_ids(table);
  return table.cases();
}

}  // namespace

const std::vector<RouteCase>& route_cases() {
  static const std::vector<RouteCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
