#include <gmock/gmock.h>

#include <future>
#include <vector>

#include "backends/cuda/gpu.h"
#include "backends/cuda/graph.h"
#include "layers/context_impl.h"
#include "model/step_replays.h"
#include "model/tiny_checkpoint.h"
#include "narrowgauge/attention.h"
#include "narrowgauge/linear.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::cuda {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Device kDevice = Device::cuda();
constexpr DType kType = DType::bf16;
constexpr std::int64_t kInputs = 2048;
constexpr std::int64_t kOutputs = 384;

class GpuRuntime : public testing::Test {
 protected:
  void SetUp() override { test::require_device(kDevice); }
};

Linear make_layer(std::string_view scheme) {
  const Tensor weight = test::Random(1).tensor(kType, {kOutputs, kInputs});
  return {quantize(weight, Scheme::named(scheme)), kDevice};
}

/// A context with an input and an output of its own.
struct Caller {
  explicit Caller(std::int64_t rows)
      : x(context.allocate(kType, {rows, kInputs})), y(context.allocate(kType, {rows, kOutputs})) {}

  void set_input(std::uint64_t seed) {
    context.copy(test::Random(seed).tensor(kType, x.shape()), x);
  }

  [[nodiscard]] Tensor output() {
    Tensor host = Tensor::allocate(kType, y.shape());
    context.copy(y, host);
    return host;
  }

  [[nodiscard]] Tensor call(const Linear& layer, std::uint64_t seed) {
    set_input(seed);
    layer.forward(context, x, y);
    return output();
  }

  Context context{kDevice};
  Tensor x;
  Tensor y;
};

TEST_F(GpuRuntime, cuda_ReplaysAPreparedLayerFromAGraph) {
  const ContextScope scope(Gpu::at(kDevice.index).context());
  for (const std::string_view scheme : {"w4a16", "w8a8-fp8"}) {
    const Linear layer = make_layer(scheme);
    for (const std::int64_t rows : {1, 40}) {
      Caller caller(rows);
      layer.prepare(caller.context, rows, kType);
      // Capturing fails if the call allocates or synchronizes.
      const Stream stream = caller.context.impl().stream();
      const Graph graph([&] { layer.forward(caller.context, caller.x, caller.y); }, stream);
      for (const std::uint64_t seed : {2, 3}) {
        caller.set_input(seed);
        graph.replay(stream);
        EXPECT_TRUE(test::all_equal(caller.output(), Caller(rows).call(layer, seed)))
            << scheme << ", " << rows << " rows";
      }
    }
  }
}

TEST_F(GpuRuntime, cuda_ReplaysAStepFromItsThirdTimeOn) {
  const Linear layer = make_layer("w8a8-fp8");
  // With the second, a pass that quantizes comes before a product that is split across a cluster.
  for (const std::int64_t rows : {1, 40}) {
    Caller caller(rows);
    StepReplays replays;
    int calls = 0;
    for (std::uint64_t seed = 0; seed < 5; ++seed) {
      caller.set_input(seed);
      replays.run(caller.context, {}, [&] {
        layer.forward(caller.context, caller.x, caller.y);
        ++calls;
      });
      EXPECT_TRUE(test::all_equal(caller.output(), Caller(rows).call(layer, seed))) << seed;
    }
    EXPECT_EQ(calls, 2) << rows << " rows";
  }
}

TEST_F(GpuRuntime, cuda_DoesNotReplayAStepThatCopies) {
  const Linear layer = make_layer("w4a16");
  Caller caller(1);
  StepReplays replays;
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    replays.run(caller.context, {}, [&] {
      caller.set_input(seed);
      layer.forward(caller.context, caller.x, caller.y);
    });
    EXPECT_TRUE(test::all_equal(caller.output(), Caller(1).call(layer, seed))) << seed;
  }
}

TEST_F(GpuRuntime, cuda_AttendsToALongPromptInLinearMemory) {
  constexpr std::int64_t kSize = 64;
  const Attention layer({.heads = {.query = 1, .key_value = 1, .size = kSize}}, kDevice);
  const auto bytes_for = [&](std::int64_t tokens) {
    test::CountingContext counting(kDevice);
    Context& context = counting.context;

    // All scores are equal, so the last token gets the mean of these values.
    std::vector<float> values(tokens * kSize);
    const Tensor zeros = upload(test::tensor_of(kType, {tokens, kSize}, values), kDevice);
    std::fill_n(values.begin(), values.size() / 4, 4.0F);
    const AttentionInputs inputs = {
        .queries = zeros,
        .keys = zeros,
        .values = upload(test::tensor_of(kType, {tokens, kSize}, values), kDevice)};
    const Tensor output = context.allocate(kType, {tokens, kSize});
    layer.forward(context, {AttentionBatch::uncached(context, {{.tokens = tokens}})}, inputs,
                  output);
    context.synchronize();

    const Tensor last = transfer(output.slice(0, tokens - 1, tokens), Device::cpu());
    EXPECT_THAT(test::values_of(last), testing::Each(1.0F)) << tokens << " tokens";
    return counting.bytes;
  };
  EXPECT_LE(bytes_for(80'000), 10 * bytes_for(8'000));
}

TEST_F(GpuRuntime, cuda_RefusesToCaptureACopyFromTheHost) {
  const ContextScope scope(Gpu::at(kDevice.index).context());
  Caller caller(1);
  const Stream stream = caller.context.impl().stream();
  EXPECT_THAT([&] { return Graph([&] { caller.set_input(2); }, stream); },
              ThrowsMessage<InvalidArgument>(HasSubstr("cannot be captured")));
  EXPECT_NO_THROW(caller.set_input(2));
}

TEST_F(GpuRuntime, cuda_SharesALayerBetweenThreads) {
  const Linear layer = make_layer("w8a8-int8");
  const auto call_often = [&layer](std::int64_t rows) {
    Caller caller(rows);
    std::vector<Tensor> outputs;
    for (std::uint64_t seed = 0; seed < 50; ++seed) {
      outputs.push_back(caller.call(layer, seed));
    }
    return outputs;
  };
  auto first = std::async(std::launch::async, call_often, 24);
  auto second = std::async(std::launch::async, call_often, 30);
  for (const std::vector<Tensor>& together : {first.get(), second.get()}) {
    const std::vector<Tensor> alone = call_often(together.front().shape()[0]);
    for (std::size_t call = 0; call < alone.size(); ++call) {
      EXPECT_TRUE(test::all_equal(together[call], alone[call])) << "call " << call;
    }
  }
}

TEST_F(GpuRuntime, cuda_LeavesTheCallersContextAsItWas) {
  const auto context_after_work = [] {
    static_cast<void>(Caller(1).call(make_layer("w4a16"), 0));
    ContextHandle current = nullptr;
    driver().current_context(&current);
    return current;
  };
  EXPECT_EQ(std::async(std::launch::async, context_after_work).get(), nullptr);
}

TEST_F(GpuRuntime, cuda_TimesAReadAndRecoversFromAFailedCapture) {
  Context context(kDevice);
  Context::Impl& impl = context.impl();
  const Tensor buffer = context.allocate(DType::u8, {1'000'008});
  const std::span memory(static_cast<const std::byte*>(buffer.data()), buffer.elements());
  const Execution execution = impl.execution(0);
  const auto time = [&](const std::function<void()>& work) {
    return impl.runtime().time(work, impl.stream(), 3);
  };
  EXPECT_THROW(time([] { throw InvalidArgument("from the work"); }), InvalidArgument);
  EXPECT_GT(time([&] { impl.runtime().read(memory, execution); }), 0);
}

TEST_F(GpuRuntime, cuda_NamesWhatIsLacking) {
  EXPECT_THAT([] { return runtime_of(kDevice).allocate(std::int64_t{1} << 42); },
              ThrowsMessage<DeviceError>(HasSubstr("out of memory: 4194304 MiB")));
  EXPECT_THAT([] { return Hardware::of(Device::cuda(device_count())); },
              ThrowsMessage<DeviceError>(HasSubstr("there is no device cuda:")));
}

}  // namespace
}  // namespace narrowgauge::cuda
