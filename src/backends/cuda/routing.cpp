#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/routing_params.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/single_launch.h"

namespace narrowgauge::cuda {
namespace {

using device::RouteParams;

/// How many of so many numbers a lane holds. Powers of two keep the programs few.
std::int64_t lane_share(std::int64_t count) {
  const auto least = static_cast<std::uint64_t>(ceil_div(count, kWarpLanes));
  return static_cast<std::int64_t>(std::bit_ceil(least));
}

/// How the tokens are shared out.
struct RoutePlan {
  std::int64_t lane_experts = 1;
  std::int64_t warps = 1;
  std::int64_t blocks = 1;
};

RoutePlan plan_route(const Route::Problem& problem) {
  // A block's shared memory has a few words for each of its warps' experts.
  constexpr std::int64_t kMaxBlockExperts = 4096;
  constexpr std::int64_t kMaxWarps = 16;
  // So many turns of each warp take as long as the two launches that one block spares.
  constexpr std::int64_t kMaxLoneTurns = 2;

  const std::int64_t lane_experts = lane_share(problem.experts);
  const std::int64_t warps = std::min(kMaxWarps, kMaxBlockExperts / (lane_experts * kWarpLanes));
  // A turn is a token to route, or a slot for each lane to sort.
  const std::int64_t turns =
      problem.routing ? problem.tokens : ceil_div(problem.rows(), kWarpLanes);
  const std::int64_t blocks =
      std::min<std::int64_t>(ceil_div(turns, warps), RouteParams::kMaxBlocks);
  return {
      .lane_experts = lane_experts, .warps = warps, .blocks = blocks <= kMaxLoneTurns ? 1 : blocks};
}

std::string_view score_tag(const std::optional<Routing>& routing) {
  // In the order of `RouterScore`.
  constexpr std::array kTags = {"SoftmaxScore", "SigmoidScore", "SparseMixerScore"};
  return routing ? kTags.at(static_cast<std::size_t>(routing->score)) : "Absent";
}

/// 0 unless groups are dropped.
std::int64_t lane_groups(const std::optional<Routing>& routing) {
  const bool drops_groups = routing && routing->score != RouterScore::sparse_mixer &&
                            routing->kept_groups < routing->groups;
  return drops_groups ? lane_share(routing->groups) : 0;
}

Program route_program(const Route::Problem& problem, const RoutePlan& plan) {
  return {.header = "route.cuh",
          .kernel = "RouteTokens",
          .constants = {{"kLaneExperts", plan.lane_experts},
                        {"kWarps", plan.warps},
                        {"Score", score_tag(problem.routing)},
                        {"kLaneGroups", lane_groups(problem.routing)}}};
}

Program sum_program() {
  return {.header = "route.cuh", .kernel = "SumCounts", .constants = {}};
}

Program place_program(const RoutePlan& plan) {
  return {.header = "route.cuh",
          .kernel = "PlaceSlots",
          .constants = {{"kLaneExperts", plan.lane_experts}, {"kWarps", plan.warps}}};
}

device::RouterParams router_params(const Route::Problem& problem, const Route::Operands& operands) {
  const Routing routing = problem.routing.value_or(Routing{});
  const std::int64_t group_size = problem.experts / routing.groups;
  return {
      .logits = strided_rows(operands.logits),
      .selection_bias = operands.selection_bias,
      .weights = operands.weights,
      .groups = static_cast<int>(routing.groups),
      .group_size = static_cast<int>(group_size),
      .kept_groups = static_cast<int>(routing.kept_groups),
      .adds_second = routing.group_rank == GroupRank::best_two && group_size > 1,
      .ranks_scores = !ranks_logits(routing, operands.selection_bias != nullptr),
      .renormalize = routing.renormalize,
      .factor = routing.factor,
      .mixer_epsilon = routing.mixer_epsilon,
  };
}

class CountingSortKernel final : public Kernel<Route> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.counting_sort"; }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& /*hardware*/) const override {
    const std::int64_t blocks = plan_route(problem).blocks;
    return blocks == 1 ? 0 : bytes_of(DType::i32, problem.experts * (blocks + 1));
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    const RoutePlan plan = plan_route(problem);
    if (plan.blocks == 1) {
      return {route_program(problem, plan)};
    }
    return {route_program(problem, plan), sum_program(), place_program(plan)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const RoutePlan plan = plan_route(problem);
    RouteParams params = {
        .router = router_params(problem, operands),
        .ids = operands.ids,
        .slot_rows = operands.slot_rows,
        .offsets = operands.offsets,
        .row_tokens = operands.row_tokens,
        .row_experts = operands.row_experts,
        .tokens = static_cast<int>(problem.tokens),
        .experts = static_cast<int>(problem.experts),
        .slots = static_cast<int>(problem.slots),
        .blocks = static_cast<int>(plan.blocks),
        .warp_tokens = static_cast<int>(ceil_div(problem.tokens, plan.blocks * plan.warps)),
        .block_counts = nullptr,
        .totals = nullptr,
    };
    if (plan.blocks == 1) {
      launch(route_program(problem, plan), {.grid = {}}, &params, execution);
      return;
    }
    params.totals = reinterpret_cast<std::int32_t*>(execution.scratch);
    params.block_counts = params.totals + problem.experts;
    launch(route_program(problem, plan), {.grid = {plan.blocks}}, &params, execution);
    launch(sum_program(), {.grid = {problem.experts}}, &params, execution);
    launch(place_program(plan), {.grid = {plan.blocks}}, &params, execution);
  }
};

class BisectKernel final : public SingleLaunch<NarrowRoutes> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.bisect"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::NarrowRoutesParams params = {
        .offsets = operands.offsets,
        .row_tokens = operands.row_tokens,
        .starts = operands.starts,
        .ends = operands.ends,
        .experts = static_cast<int>(problem.experts),
        .first_token = operands.first_token,
        .end_token = operands.end_token,
    };
    const Grid grid = {.x = ceil_div(problem.experts, device::NarrowRoutesParams::kThreads)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  [[nodiscard]] Program program(const Problem& /*problem*/) const override {
    return {.header = "narrow_routes.cuh", .kernel = "NarrowRoutes", .constants = {}};
  }
};

}  // namespace

KernelList<Route> route_kernels() {
  static const CountingSortKernel kCountingSort;
  static const std::array<const Kernel<Route>*, 1> kKernels = {&kCountingSort};
  return kKernels;
}

KernelList<NarrowRoutes> narrow_routes_kernels() {
  static const BisectKernel kBisect;
  static const std::array<const Kernel<NarrowRoutes>*, 1> kKernels = {&kBisect};
  return kKernels;
}

}  // namespace narrowgauge::cuda
