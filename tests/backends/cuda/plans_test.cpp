#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/matmul/few_rows.h"
#include "backends/cuda/matmul/row_spread.h"
#include "backends/cuda/matmul/tiled.h"
#include "layers/projection.h"
#include "ops/matmul_data.h"
#include "support/devices.h"
#include "support/expect.h"

// The case table reaches only the tiles that the planner picks for its sizes. This runs them all.
namespace narrowgauge::cuda {
namespace {

using test::MatmulCase;

constexpr std::int64_t kChannels = 460;
constexpr std::int64_t kColumns = 1104;
constexpr std::int64_t kRowsToShare = 530;
constexpr int kFewProcessors = 4;

MatmulCase case_of(std::string_view scheme_name, std::int64_t rows) {
  const Scheme scheme = Scheme::named(scheme_name);
  const WeightSpec weight = {
      .scheme = scheme, .element = scheme.weights.value().element, .n = kChannels, .k = kColumns};
  const Matmul::Problem problem = {.rows = {.count = rows},
                                   .weight = packed_spec(weight, Math::exact),
                                   .input = DType::bf16,
                                   .output = DType::f32};
  return {.name = "", .problem = problem.after_prologue()};
}

/// Each token goes to two experts, and every row is in use.
MatmulCase gathering_case_of(std::string_view scheme_name, std::vector<std::int32_t> expert_rows) {
  MatmulCase entry = case_of(scheme_name, std::reduce(expert_rows.begin(), expert_rows.end()));
  Rows& rows = entry.problem.rows;
  rows.gathered = true;
  rows.experts = std::ssize(expert_rows);
  rows.sources = rows.count / 2;
  entry.expert_rows = std::move(expert_rows);
  return entry;
}

/// Channel 0 is all zeros, which must not change how the scales that it shares are packed.
std::vector<QuantizedWeight> weights_with_zero_channel(const MatmulCase& entry) {
  std::vector<QuantizedWeight> weights = test::weights_for(entry);
  std::ranges::fill(bytes_in(weights.front().codes().slice(0, 0, 1)), std::byte{0});
  return weights;
}

/// `multiply` is given the operands, which are in the rig's memory.
template <class Multiply>
Tensor product_on(test::Rig& rig, const MatmulCase& entry, const Multiply& multiply) {
  const test::Placed output = rig.output(DType::f32, {entry.problem.rows.count, kChannels});
  Matmul::Operands operands = {.input = {},
                               .weight = rig.input(weights_with_zero_channel(entry)),
                               .output = output.matrix,
                               .expert_bytes = rig.expert_bytes(entry.problem.weight)};
  test::MatmulInput(entry).place(rig, operands);
  multiply(operands);
  return test::Rig::read(output);
}

/// Runs one case on the card, in any number of ways, and compares each with the reference.
class PlanCheck {
 public:
  PlanCheck(MatmulCase entry, std::optional<int> processors)
      : entry_(std::move(entry)),
        expected_(reference_product(entry_)),
        hardware_(context_.impl().hardware()) {
    hardware_.processors = processors.value_or(hardware_.processors);
  }

  [[nodiscard]] const Hardware& hardware() const { return hardware_; }

  template <class Plan>
  void compile(const std::vector<Plan>& plans) {
    std::vector<Program> programs(plans.size());
    std::ranges::transform(plans, programs.begin(),
                           [&](const Plan& plan) { return program_of(entry_.problem, plan); });
    context_.impl().runtime().load(programs);
  }

  template <class Plan>
  [[nodiscard]] testing::AssertionResult is_right(const Plan& plan) {
    const Execution execution = {
        .device = context_.device(), .hardware = hardware_, .stream = context_.impl().stream()};
    test::Rig rig(Device::cuda());
    const Tensor actual = product_on(rig, entry_, [&](const Matmul::Operands& operands) {
      run_plan(entry_.problem, plan, operands, execution);
      context_.synchronize();
    });
    // Rounding a weight to bf16, or a sum to FP8's 13 bits, leaves errors well within this.
    const std::vector<test::RowSize> sizes = test::row_sizes(expected_);
    return test::all_near(actual, expected_, [&](const test::Element& element) {
      return 0x1p-5 * sizes[element.row].euclidean / std::sqrt(kChannels);
    });
  }

 private:
  static Tensor reference_product(const MatmulCase& entry) {
    test::Rig rig(Device::reference());
    return product_on(rig, entry, [&](const Matmul::Operands& operands) {
      rig.run<Matmul>(entry.problem, operands);
    });
  }

  MatmulCase entry_;
  Tensor expected_;
  Context context_{Device::cuda()};
  Hardware hardware_;
};

void expect_every_plan_right(const MatmulCase& entry, std::optional<int> processors = {}) {
  PlanCheck check(entry, processors);
  const Hardware& hardware = check.hardware();
  std::vector<TiledPlan> plans = tiled_plans(entry.problem, hardware, Instructions::portable);
  if (!wgmma_kernel().refusal(entry.problem, hardware)) {
    std::ranges::copy(tiled_plans(entry.problem, hardware, Instructions::hopper),
                      std::back_inserter(plans));
  }
  check.compile(plans);

  for (const TiledPlan& plan : plans) {
    const TileShape& tile = plan.tile;
    EXPECT_TRUE(check.is_right(plan))
        << tile.tokens << " tokens, " << tile.groups << " groups, " << tile.panels << " panels, "
        << tile.slices << " slices, a cluster of " << plan.cluster * plan.sharers;
  }
}

class EveryPlan : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override { test::require_device(Device::cuda()); }
};

TEST_P(EveryPlan, MatchesTheReference) {
  for (const std::int64_t rows : {13, 30, 45, 60, 70, 250}) {
    expect_every_plan_right(case_of(GetParam(), rows));
  }
}

TEST_P(EveryPlan, MatchesTheReferenceOverExperts) {
  expect_every_plan_right(gathering_case_of(GetParam(), {1, 0, 19, 2}));
  expect_every_plan_right(gathering_case_of(GetParam(), {61, 0, 90, 29}));
  expect_every_plan_right(gathering_case_of(GetParam(), {3, 270, 0, 129}));
}

/// Each block then takes several tiles, and pairs of blocks share their tokens.
TEST_P(EveryPlan, MatchesTheReferenceOnFewProcessors) {
  // The last rows end within the first block's share of the tokens, or within the second's.
  for (const std::int64_t rows : {kRowsToShare, kRowsToShare + 160}) {
    expect_every_plan_right(case_of(GetParam(), rows), kFewProcessors);
  }
  MatmulCase experts = gathering_case_of(GetParam(), {3, 270, 0, 129});
  experts.problem.rows.gathered = false;
  experts.problem.rows.sources = 0;
  expect_every_plan_right(experts, kFewProcessors);
}

TEST_P(EveryPlan, MatchesTheReferenceOnALongStream) {
  const MatmulCase entry = case_of(GetParam(), 3);
  PlanCheck check(entry, 1);
  EXPECT_TRUE(check.is_right(plan_few_rows(entry.problem, check.hardware())));
}

INSTANTIATE_TEST_SUITE_P(cuda, EveryPlan,
                         testing::Values("w4a16", "w8a8-int8", "w8a8-fp8", "w8a8-fp8-block",
                                         "w4a8-fp8", "nvfp4"));

TEST(Planner, DeepensTheQueueForALongStreamIfThereIsRoom) {
  const auto depth_on = [](std::string_view card, int processors) {
    Hardware hardware = Hardware::named(card);
    hardware.processors = processors;
    return plan_few_rows(case_of("w8a8-fp8", 3).problem, hardware).depth;
  };
  EXPECT_EQ(depth_on("h100", kFewProcessors), 2);
  EXPECT_EQ(depth_on("h100", 1), 4);
  EXPECT_EQ(depth_on("l40s", 1), 2);
}

TEST(Planner, SharesTokensOnlyIfEachBlockHasSeveralTiles) {
  Hardware hardware = Hardware::named("h100");
  const auto most_sharers = [&] {
    const std::vector<TiledPlan> plans =
        tiled_plans(case_of("w4a16", kRowsToShare).problem, hardware, Instructions::hopper);
    return std::ranges::max(plans, {}, &TiledPlan::sharers).sharers;
  };
  EXPECT_EQ(most_sharers(), 1);
  hardware.processors = kFewProcessors;
  EXPECT_EQ(most_sharers(), 2);
}

TEST(RowSpread, LeavesOtherExpertsTheirShare) {
  const RowSpread whole({.count = 8192, .experts = 8});
  const RowSpread eighth({.count = 8192, .experts = 1, .other_experts = 7});
  EXPECT_EQ(eighth.typical_rows(), 1024);
  EXPECT_DOUBLE_EQ(eighth.expected_tiles(128), whole.expected_tiles(128) / 8);
  EXPECT_EQ(eighth.most_tiles(128), 64);
}

TEST(RowSpread, KnowsADenseProductExactly) {
  const RowSpread spread({.count = 257});
  EXPECT_EQ(spread.active_experts(), 1);
  EXPECT_EQ(spread.typical_rows(), 257);
  EXPECT_EQ(spread.busiest_rows(), 257);
  EXPECT_EQ(spread.expected_tiles(128), 3);
  EXPECT_EQ(spread.most_tiles(128), 3);
  EXPECT_EQ(spread.expected_waves(128, 44, 132), 1);
  EXPECT_EQ(spread.expected_waves(128, 45, 132), 2);
}

TEST(RowSpread, ExpectsTheWavesOfSimulatedRoutes) {
  constexpr int kExperts = 8;
  constexpr int kRows = 2048;
  // Tiles of 128 rows then need a third wave in some draws, and not in others.
  constexpr int kBlocks = 13;
  constexpr int kProcessors = 132;
  constexpr int kDraws = 400;
  const RowSpread spread({.count = kRows, .experts = kExperts});
  std::mt19937 engine(1);
  for (const int tile_rows : {64, 96, 128, 144, 176, 256}) {
    std::int64_t waves = 0;
    for (int draw = 0; draw < kDraws; ++draw) {
      std::array<std::int64_t, kExperts> rows = {};
      for (int row = 0; row < kRows; ++row) {
        ++rows.at(engine() % kExperts);
      }
      std::int64_t tiles = 0;
      for (const std::int64_t own : rows) {
        tiles += ceil_div(own, tile_rows);
      }
      waves += ceil_div(tiles * kBlocks, kProcessors);
    }
    EXPECT_NEAR(spread.expected_waves(tile_rows, kBlocks, kProcessors), 1.0 * waves / kDraws, 0.2)
        << "tiles of " << tile_rows;
  }
}

/// A split plan launches so many clusters, and would leave any further tile undone.
TEST(RowSpread, BoundsTheTilesOfThreeExpertsTightly) {
  constexpr int kTileRows = 4;
  for (int rows = 1; rows <= 20; ++rows) {
    std::int64_t most = 0;
    for (int first = 0; first <= rows; ++first) {
      for (int second = 0; first + second <= rows; ++second) {
        const std::int64_t tiles = ceil_div(first, kTileRows) + ceil_div(second, kTileRows) +
                                   ceil_div(rows - first - second, kTileRows);
        most = std::max(most, tiles);
      }
    }
    EXPECT_EQ(RowSpread({.count = rows, .experts = 3}).most_tiles(kTileRows), most) << rows;
  }
}

TEST(WideScales, ArePackedAlikeWhateverTheCodes) {
  const QuantizedWeight weight = weights_with_zero_channel(case_of("w8a8-fp8-block", 1)).front();
  const PackedGeometry geometry(spec_of(weight));
  std::vector<std::byte> packed(weight_layout().packed_bytes(spec_of(weight)));
  weight_layout().pack(weight, packed);
  for (std::int64_t block = 0; block < geometry.blocks; ++block) {
    const auto scale_of = [&](int channel) {
      const std::byte* tile = &packed[geometry.tile_offset(0, block)];
      return *reinterpret_cast<const float*>(tile + geometry.tile.scale_offset(channel, 0));
    };
    EXPECT_EQ(scale_of(0), scale_of(2)) << "block " << block;
  }
}

}  // namespace
}  // namespace narrowgauge::cuda
