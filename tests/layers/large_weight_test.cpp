// Weights whose offsets do not fit 32 signed bits.

#include <algorithm>
#include <numeric>

#include "formats/numbers.h"
#include "layers/device_tensors.h"
#include "ops/cases.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;

using LargeWeight = ContextTest;

TEST_P(LargeWeight, IsReadFromRowsPast2To31) {
  constexpr std::int64_t kColumns = 200;
  constexpr std::int64_t kStride = (std::int64_t{1} << 29) + 64;
  // Only the rows are ever touched, so the gaps between them take no memory.
  const auto spread_out = [](const Tensor& dense) {
    const auto buffer = std::make_shared<Tensor>(
        Tensor::allocate(dense.dtype(), {(kFarRows - 1) * kStride + kColumns}));
    Tensor rows = Tensor::view(buffer->data(), dense.dtype(), dense.shape(),
                               {.strides = {kStride, 1}, .owner = buffer});
    for (std::int64_t row = 0; row < kFarRows; ++row) {
      std::ranges::copy(bytes_in(dense.slice(0, row, row + 1)),
                        as_matrix(rows, "the rows").row(row));
    }
    return rows;
  };

  const Tensor values = Random(1).tensor(bf16, {kFarRows, kColumns});
  const Tensor far_values = spread_out(values);
  for (const std::string_view name : Scheme::names()) {
    const Scheme scheme = Scheme::named(name);
    WeightTensors tensors = quantize(far_values, scheme).tensors();
    tensors.codes = spread_out(convert(tensors.codes, tensors.codes.dtype()));
    const Linear layer({scheme, tensors}, GetParam());
    EXPECT_TRUE(all_equal(dequantize(layer.weight()), dequantize(quantize(values, scheme))))
        << name;
  }
}

/// Kernels find a tile or a panel in the same way for every format, so int8 stands for all.
TEST_P(LargeWeight, IsMultipliedPast2To31OnEveryKernel) {
  constexpr std::int64_t kK = 1 << 14;
  constexpr std::int64_t kN = (1 << 17) + 105;
  constexpr std::int64_t kPeriod = 251;

  // Row n starts at code n of a periodic sequence. So only the packed weight is large, and only a
  // period of sums has to be worked out.
  const Tensor sequence = Random(1).codes(i8, {1, kN + kK});
  auto* codes = static_cast<std::int8_t*>(sequence.data());
  for (std::int64_t index = kPeriod; index < kN + kK; ++index) {
    codes[index] = codes[index - kPeriod];
  }
  const Tensor x = Random(2).codes(i8, {1, kK});
  const auto* inputs = static_cast<const std::int8_t*>(x.data());
  // Powers of two, so that the expected values are exact.
  std::vector<float> scales(kN);
  std::vector<float> sums(kPeriod);
  std::vector<float> expected(kN);
  for (std::int64_t n = 0; n < kN; ++n) {
    if (n < kPeriod) {
      sums[n] = static_cast<float>(std::inner_product(inputs, inputs + kK, codes + n, 0));
    }
    scales[n] = static_cast<float>(1 << (n % 7));
    expected[n] = sums[n % kPeriod] * scales[n];
  }

  const QuantizedWeight weight(Scheme::named("w8a8-int8"),
                               {.codes = Tensor::view(codes, i8, {kN, kK}, {.strides = {1, 1}}),
                                .scales = tensor_of(f32, {kN}, scales)});
  const WeightLayout& layout = context().impl().backend().layout;
  Tensor packed = Tensor::allocate(u8, {layout.packed_bytes(spec_of(weight))});
  ASSERT_GT(packed.elements(), std::int64_t{1} << 31);
  layout.pack(weight, bytes_in(packed));
  if (!GetParam().is_host()) {
    packed = transfer(packed, GetParam());
  }

  const Matmul::Problem problem = {.rows = {.count = 1}, .weight = spec_of(weight), .input = i8};
  const Tensor device_x = on_device(x);
  const Tensor one = row({1});
  const auto kernels = accepting_kernels<Matmul>(problem, context().impl().hardware());
  ASSERT_GE(kernels.size(), 2);
  for (const std::string_view kernel : kernels) {
    const Tensor y = row(std::vector<float>(kN));
    run<Matmul>(context(), problem,
                {.input = {.values = as_matrix(device_x, "x")},
                 .input_scales = {.scales = static_cast<const float*>(one.data())},
                 .weight = static_cast<const std::byte*>(packed.data()),
                 .output = as_matrix(y, "y")},
                kernel);
    EXPECT_TRUE(all_equal(on_host(y), tensor_of(f32, {1, kN}, expected))) << kernel;
  }
}

// The reference would take minutes.
INSTANTIATE_TEST_SUITE_P(, LargeWeight, testing::Values(Device::cpu(), Device::cuda()),
                         [](const auto& info) { return label_of(info.param); });

}  // namespace
}  // namespace narrowgauge::test
