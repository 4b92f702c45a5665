#include "narrowgauge/adapter.h"

#include <vector>

#include "device_tensors.h"
#include "model/tiny_checkpoint.h"
#include "narrowgauge/linear.h"
#include "support/expect.h"

// The values are compared with peft and NumPy in tests/python/test_adapter.py.
namespace narrowgauge::test {
namespace {

using enum DType;

constexpr std::int64_t kN = 70;
constexpr std::int64_t kK = 160;
constexpr std::int64_t kRows = 21;

Linear layer_in(std::string_view scheme, Device device) {
  Random random(1);
  return {quantize(random.tensor(f32, {kN, kK}), Scheme::named(scheme)),
          device,
          {.bias = random.tensor(f32, {kN})}};
}

Adapter dora_for(const Linear& layer) {
  Random random(2);
  return {layer,
          {{.a = random.tensor(bf16, {5, kK}),
            .b = random.tensor(bf16, {kN, 5}),
            .magnitudes = random.tensor(bf16, {kN})}}};
}

using AdapterOnDevice = ContextTest;

TEST_P(AdapterOnDevice, AllocatesNothingOncePrepared) {
  const Tensor x = on_device(Random(3).tensor(bf16, {kRows, kK + 8}));
  const Tensor y = context().allocate(f32, {kRows, kN});
  const Linear layer = layer_in("w8a8-int8", GetParam());
  const Adapter adapter = dora_for(layer);
  const QuantizedTensor codes = quantized(x.slice(1, 0, kK), layer.input_form().value().format);
  context().synchronize();

  CountingContext counting(GetParam());
  Context& counted = counting.context;
  layer.prepare(counted, kRows, bf16, f32);
  adapter.prepare(counted, kRows, bf16, f32);
  const int prepared = counting.allocations;
  for (std::int64_t rows = 0; rows <= kRows; ++rows) {
    const std::vector<AdapterRun> runs = {{.rows = kRows - rows}, {rows, adapter}};
    layer.forward(counted, x.slice(1, 0, kK), y, runs);
    layer.forward(counted, x.slice(1, 1, kK + 1), y, runs);
    layer.forward(counted, codes, y, runs);
  }
  counted.synchronize();
  EXPECT_EQ(counting.allocations, prepared);
}

TEST_P(AdapterOnDevice, TakesATransposedInputAndLeavesTheOutputsNeighboursAlone) {
  const Linear layer = layer_in("w4a16", GetParam());
  const std::vector<AdapterRun> runs = {{.rows = 4}, {kRows - 4, dora_for(layer)}};
  const Tensor columns = Random(3).tensor(f32, {kK, kRows});
  const Tensor expected = context().allocate(f32, {kRows, kN});
  layer.forward(context(), on_device(columns.transposed()), expected, runs);

  const Tensor before = Random(4).tensor(f32, {kRows, kN + 2});
  const Tensor wide = on_device(before);
  layer.forward(context(), on_device(columns).transposed(), wide.slice(1, 1, kN + 1), runs);
  const Tensor after = on_host(wide);
  EXPECT_TRUE(all_equal(after.slice(1, 1, kN + 1), on_host(expected)));
  for (const std::int64_t edge : {std::int64_t{0}, kN + 1}) {
    EXPECT_TRUE(all_equal(after.slice(1, edge, edge + 1), before.slice(1, edge, edge + 1)));
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(AdapterOnDevice);

TEST(Adapter, IsCheckedBeforeTheOutputIsTouched) {
  Context context(Device::reference());
  const Linear layer = layer_in("w8a16", Device::reference());
  const Adapter foreign = dora_for(layer_in("w8a16", Device::reference()));
  const Tensor x = Random(3).tensor(f32, {kRows, kK});
  const Tensor y = Random(4).tensor(f32, {kRows, kN});
  const std::vector<AdapterRun> runs = {{.rows = 1}, {kRows - 1, foreign}};
  EXPECT_REFUSED(layer.forward(context, x, y, runs), "run 1 was built for another layer");
  EXPECT_TRUE(all_equal(y, Random(4).tensor(f32, {kRows, kN})));

  Context other(Device::cpu());
  EXPECT_REFUSED(foreign.prepare(other, 1, f32), "built for reference, but the context is on cpu");
  EXPECT_REFUSED(foreign.prepare(context, -1, f32), "got -1");
}

}  // namespace
}  // namespace narrowgauge::test
