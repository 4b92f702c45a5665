#include "layers/rope.h"

#include <gmock/gmock.h>

namespace narrowgauge::test {
namespace {

// The expected values are `LlamaRotaryEmbedding.inv_freq` of transformers 5.17.
void expect_frequencies(const Rope::Scaling& scaling, const std::vector<float>& expected) {
  EXPECT_THAT(frequencies_of({.width = 16, .base = 500'000, .scaling = scaling}),
              testing::Pointwise(testing::FloatEq(), expected));
}

TEST(Rope, Unscaled) {
  expect_frequencies(Rope::Unscaled{}, {1.0F, 0.19392276F, 0.03760603F, 0.007292665F, 0.0014142134F,
                                        0.0002742482F, 5.3182957e-05F, 1.0313385e-05F});
}

TEST(Rope, Linear) {
  expect_frequencies(Rope::Linear{.factor = 3},
                     {0.33333334F, 0.06464092F, 0.012535344F, 0.0024308884F, 0.0004714045F,
                      9.141606e-05F, 1.7727652e-05F, 3.4377952e-06F});
}

TEST(Rope, Llama3KeepsBlendsAndSlows) {
  expect_frequencies(Rope::Llama3{}, {1.0F, 0.19392276F, 0.03760603F, 0.007292665F, 0.000524846F,
                                      3.4281024e-05F, 6.6478697e-06F, 1.2891732e-06F});
}

}  // namespace
}  // namespace narrowgauge::test
