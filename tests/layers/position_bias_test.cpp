#include "layers/position_bias.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace narrowgauge {
namespace {

using testing::ElementsAre;

TEST(AlibiSlopes, InterleaveBeyondAPowerOfTwo) {
  EXPECT_THAT(alibi_slopes(6), ElementsAre(0x1p-2F, 0x1p-4F, 0x1p-6F, 0x1p-8F, 0x1p-1F, 0x1p-3F));
  EXPECT_THAT(alibi_slopes(2, 16), ElementsAre(0x1p-8F, 0x1p-16F));
}

std::vector<std::int32_t> buckets_at(const RelativeBuckets& buckets,
                                     std::vector<std::int32_t> distances) {
  const std::vector<std::int32_t> table = buckets_by_distance(buckets);
  for (std::int32_t& distance : distances) {
    distance = table[std::clamp(distance, -128, 128) + 128];
  }
  return distances;
}

TEST(RelativeBuckets, AreThoseOfT5) {
  const std::vector<std::int32_t> distances = {-200, -20, -8, 0, 1, 20};
  EXPECT_THAT(buckets_at({}, distances), ElementsAre(15, 10, 8, 0, 17, 26));
  EXPECT_THAT(buckets_at({.two_sided = false}, distances), ElementsAre(31, 17, 8, 0, 0, 0));
}

TEST(RelativeBuckets, StartOnTheirEdges) {
  EXPECT_THAT(buckets_at({}, {-15, -16, -31, -32, -63, -64}), ElementsAre(9, 10, 11, 12, 13, 14));
}

TEST(RelativeBuckets, SpreadWeightsHeadByHead) {
  const std::vector<float> weights = {0, 10, 1, 11, 2, 12, 3, 13};
  EXPECT_THAT(bias_by_distance({.count = 4, .max_distance = 2}, weights),
              ElementsAre(1, 1, 0, 3, 3, 11, 11, 10, 13, 13));
}

TEST(RelativeBuckets, MustReachPastTheExactOnes) {
  EXPECT_THAT([] { (void)buckets_by_distance({.max_distance = 8}); },
              testing::ThrowsMessage<std::exception>(testing::HasSubstr("above the 8")));
}

}  // namespace
}  // namespace narrowgauge
