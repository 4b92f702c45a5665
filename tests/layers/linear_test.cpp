#include "narrowgauge/linear.h"

#include <array>
#include <cmath>
#include <thread>

#include "core/matrix.h"
#include "formats/numbers.h"
#include "layers/projection.h"
#include "model/tiny_checkpoint.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;

constexpr std::int64_t kN = 70;
constexpr std::int64_t kK = 136;

QuantizedWeight weight_in(std::string_view scheme) {
  return quantize(Random(1).tensor(f32, {kN, kK}), Scheme::named(scheme));
}

Tensor forward(const Linear& layer, Context& context, const Tensor& x) {
  Shape shape = x.shape();
  shape.back() = layer.out_features();
  const Tensor input = context.allocate(x.dtype(), x.shape());
  const Tensor output = context.allocate(x.dtype(), shape);
  Tensor y = Tensor::allocate(x.dtype(), shape);
  context.copy(x, input);
  layer.forward(context, input, output);
  context.copy(output, y);
  return y;
}

TEST(Linear, ExplainsItsForcedKernel) {
  Context context(Device::cpu());
  const QuantizedWeight weight = weight_in("w4a16");
  EXPECT_EQ(Linear(weight, Device::cpu()).explain(context, 1, f32).kernel, "cpu.few_rows");
  const Linear forced(weight, Device::cpu(), {.kernel = "cpu.many_rows"});
  EXPECT_EQ(forced.explain(context, 1, f32).kernel, "cpu.many_rows");
  EXPECT_REFUSED(forced.explain(context, 0, f32), "got 0");
}

using LinearOnDevice = DeviceTest;

TEST_P(LinearOnDevice, MultipliesByTheDequantizedWeightAndAddsTheBias) {
  const QuantizedWeight weight = weight_in("w4a16");
  const Tensor bias = Random(2).tensor(bf16, {kN});
  const Linear layer(weight, GetParam(), {.bias = bias});
  Context context(GetParam());
  const std::vector<float> w = values_of(dequantize(weight));
  const std::vector<float> b = values_of(bias);

  for (const Shape& shape : {Shape{kK}, Shape{2, 3, kK}, Shape{4, 0, kK}}) {
    const Tensor x = Random(3).tensor(f32, shape);
    const std::vector<float> inputs = values_of(x);
    std::vector<float> expected;
    for (std::int64_t i = 0; i < rows_of(x) * kN; ++i) {
      double sum = b[i % kN];
      for (std::int64_t k = 0; k < kK; ++k) {
        sum += static_cast<double>(inputs[i / kN * kK + k]) * w[i % kN * kK + k];
      }
      expected.push_back(static_cast<float>(sum));
    }
    const Tensor y = forward(layer, context, x);
    EXPECT_TRUE(all_near(y, tensor_of(f32, y.shape(), expected), [](const Element& /*element*/) {
      return kK * std::sqrt(kK) * unit_roundoff(f32);
    }));
  }
}

TEST_P(LinearOnDevice, GivesItsWeightBackAndSoDoesAClone) {
  for (const std::string_view scheme : Scheme::names()) {
    const QuantizedWeight weight = weight_in(scheme);
    EXPECT_TRUE(all_equal(dequantize(Linear(weight, GetParam()).weight()), dequantize(weight)));
    EXPECT_TRUE(
        all_equal(dequantize(Projection(weight, GetParam()).clone().unpack()), dequantize(weight)));
  }
}

TEST_P(LinearOnDevice, AllocatesNothingOncePrepared) {
  constexpr std::int64_t kMaxRows = 70;
  const Tensor x = upload(Random(2).tensor(bf16, {kMaxRows, kK + 8}), GetParam());
  const Tensor y = allocate_on(GetParam(), bf16, {kMaxRows, kN});
  for (const std::string_view scheme : {"w4a16", "w8a8-int8"}) {
    CountingContext counting(GetParam());
    Context& context = counting.context;
    const Linear layer(weight_in(scheme), GetParam());
    layer.prepare(context, kMaxRows, bf16);
    const int prepared = counting.allocations;
    for (std::int64_t rows = 0; rows <= kMaxRows; ++rows) {
      for (const std::int64_t shift : {0, 1}) {
        layer.forward(context, x.slice(0, 0, rows).slice(1, shift, shift + kK),
                      y.slice(0, 0, rows));
      }
    }
    context.synchronize();
    EXPECT_GT(prepared, 0);
    EXPECT_EQ(counting.allocations, prepared) << scheme;
  }
}

TEST_P(LinearOnDevice, ServesSeveralThreadsAtOnce) {
  const Linear layer(weight_in("w8a8-int8"), GetParam());
  const Tensor x = Random(2).tensor(bf16, {20, kK});
  Context context(GetParam());
  const Tensor expected = forward(layer, context, x);
  std::array<std::jthread, 3> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      Context own(GetParam());
      for (int repeat = 0; repeat < 10; ++repeat) {
        EXPECT_TRUE(all_equal(forward(layer, own, x), expected));
      }
    });
  }
}

TEST_P(LinearOnDevice, TakesBroadcastRows) {
  const Linear layer(weight_in("w8a16"), GetParam());
  Context context(GetParam());
  const Tensor row = Random(2).tensor(bf16, {kK});
  const Tensor on_device = upload(row, GetParam());
  const Tensor x =
      Tensor::view(on_device.data(), bf16, {100, kK}, {.device = GetParam(), .strides = {0, 1}});
  const Tensor y = context.allocate(bf16, {100, kN});
  layer.forward(context, x, y);
  context.synchronize();
  const Tensor repeated =
      convert(Tensor::view(row.data(), bf16, {100, kK}, {.strides = {0, 1}}), bf16);
  EXPECT_TRUE(all_near(
      transfer(y, Device::cpu()), forward(layer, context, repeated), [](const Element& element) {
        return 2 * rounding_error(bf16, element.value) + kK * std::sqrt(kK) * unit_roundoff(f32);
      }));
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(LinearOnDevice);

class LinearArguments : public testing::Test {
 protected:
  void call(const Tensor& input, const Tensor& output) { layer.forward(context, input, output); }

  Linear layer{weight_in("w8a16"), Device::reference()};
  Context context{Device::reference()};
  Tensor x = Random(2).tensor(f32, {4, kK});
  Tensor y = Tensor::allocate(f32, {4, kN});
};

TEST_F(LinearArguments, MustHaveTheRightTypesAndShapes) {
  EXPECT_REFUSED(call(convert(x, i8), y), "x must be float32, float16 or bfloat16, got int8");
  EXPECT_REFUSED(call(x, Tensor::allocate(i8, {4, kN})), "y must be float32");
  EXPECT_REFUSED(call(x, Tensor::allocate(i32, {4, kN})), "give integer sums, got scheme w8a16");
  EXPECT_REFUSED(call(x.slice(1, 0, 5), y), "x must have the shape [..., 136], got [4, 5]");
  EXPECT_REFUSED(call(Tensor::allocate(f32, {}), y), "got []");
  EXPECT_REFUSED(call(x, y.slice(1, 0, 5)), "y must have the shape [..., 70]");
  EXPECT_REFUSED(call(x, Tensor::allocate(f32, {2, 2, kN})), "got [4, 136] and [2, 2, 70]");
}

TEST_F(LinearArguments, MustLieInUsableMemory) {
  EXPECT_REFUSED(call(Tensor::allocate(f32, {2, kK, 2}).transposed(), y),
                 "x must have contiguous rows");
  EXPECT_REFUSED(call(x, Tensor::allocate(f32, {kN, 4}).transposed()),
                 "y must have contiguous rows");
  EXPECT_REFUSED(call(Tensor::view(bytes_in(x).data() + 2, f32, {3, kK}), y.slice(0, 0, 3)),
                 "aligned");
  EXPECT_REFUSED(call(x, Tensor::view(y.data(), f32, {4, kN}, {.strides = {kN - 1, 1}})),
                 "y must have rows that follow one another");
  EXPECT_REFUSED(call(Tensor::view(x.data(), f32, {4, kK}, {.device = Device::cuda()}), y),
                 "reference, got cuda:0");
  Context other(Device::cpu());
  EXPECT_REFUSED(layer.forward(other, x, y), "built for reference, but the context is on cpu");
  EXPECT_REFUSED(layer.prepare(other, 1, f32), "built for reference, but the context is on cpu");
}

TEST_F(LinearArguments, MayShareABufferButNoElement) {
  const Tensor buffer = Random(2).tensor(f32, {4, kK + kN});
  const Tensor left = buffer.slice(1, 0, kK);
  call(left, y);
  call(left, buffer.slice(1, kK, kK + kN));
  EXPECT_TRUE(all_equal(buffer.slice(1, kK, kK + kN), y));
  EXPECT_REFUSED(call(left, buffer.slice(1, kK - 1, kK + kN - 1)), "must not overlap");
  EXPECT_REFUSED(call(buffer.slice(1, kN - 1, kK + kN - 1), buffer.slice(1, 0, kN)),
                 "must not overlap");
  EXPECT_REFUSED(call(x, Tensor::view(x.data(), f32, {4, kN})), "must not overlap");
}

TEST_F(LinearArguments, OfConstructionAndPreparationAreChecked) {
  const QuantizedWeight weight = weight_in("none");
  EXPECT_REFUSED(Linear(weight, Device::reference(), {.bias = Tensor::allocate(f32, {kN + 1})}),
                 "of shape [70], got float32 [71]");
  EXPECT_REFUSED(Linear(weight, Device::reference(), {.kernel = "fastest"}).forward(context, x, y),
                 "unknown kernel 'fastest'");
  EXPECT_REFUSED(layer.prepare(context, -1, f32), "got -1");
  EXPECT_REFUSED(layer.prepare(context, std::int64_t{1} << 40, f32), "must be 0 to 1048576");
  EXPECT_REFUSED(layer.prepare(context, 1, i8), "got int8");
}

}  // namespace
}  // namespace narrowgauge::test
