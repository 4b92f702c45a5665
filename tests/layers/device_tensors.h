#pragma once

#include "layers/context_impl.h"
#include "narrowgauge/operations.h"
#include "support/data.h"
#include "support/devices.h"

namespace narrowgauge::test {

/// A context on each device in turn, and ways to get tensors there and back.
class ContextTest : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (!IsSkipped() && !HasFatalFailure()) {
      context_.emplace(GetParam());
    }
  }

  [[nodiscard]] Context& context() { return context_.value(); }

  [[nodiscard]] static Tensor on_device(const Tensor& host) { return upload(host, GetParam()); }

  /// `values` as one row.
  [[nodiscard]] static Tensor row(const std::vector<float>& values, DType dtype = DType::f32) {
    return on_device(tensor_of(dtype, {1, std::ssize(values)}, values));
  }

  [[nodiscard]] Tensor on_host(const Tensor& dense) {
    context().synchronize();
    return transfer(dense, Device::cpu());
  }

  [[nodiscard]] std::vector<float> read(const Tensor& dense) { return values_of(on_host(dense)); }

  [[nodiscard]] QuantizedTensor quantized(const Tensor& x, const QuantizedFormat& format,
                                          const QuantizeOptions& options = {}) {
    QuantizedTensor y = QuantizedTensor::allocate(context(), format, x.shape());
    quantize(context(), x, y, options);
    return y;
  }

  /// As fp32 on the host.
  [[nodiscard]] Tensor dequantized(const QuantizedTensor& x) {
    const Tensor y = context().allocate(DType::f32, x.codes.shape());
    dequantize(context(), x, y);
    return on_host(y);
  }

  static constexpr std::int64_t kFarRows = 5;

  /// bf16 rows so far apart that the last lies beyond 2^31 elements. The first columns hold
  /// `dense`. Only the rows are ever touched, so it costs the host little.
  [[nodiscard]] Tensor far_apart(const Tensor& dense, std::int64_t columns) {
    constexpr std::int64_t kStride = (std::int64_t{1} << 29) + 64;
    const auto buffer = std::make_shared<Tensor>(
        context().allocate(DType::bf16, {(kFarRows - 1) * kStride + columns}));
    Tensor rows = Tensor::view(buffer->data(), DType::bf16, {kFarRows, columns},
                               {.device = GetParam(), .strides = {kStride, 1}, .owner = buffer});
    for (std::int64_t index = 0; index < kFarRows; ++index) {
      context().copy(dense.slice(0, index, index + 1),
                     rows.slice(0, index, index + 1).slice(1, 0, columns_of(dense)));
    }
    return rows;
  }

  /// Of a matrix with any distance between its rows.
  [[nodiscard]] std::vector<std::vector<float>> read_rows(const Tensor& matrix) {
    std::vector<std::vector<float>> rows(rows_of(matrix));
    for (std::int64_t index = 0; index < std::ssize(rows); ++index) {
      rows[index] = read(matrix.slice(0, index, index + 1));
    }
    return rows;
  }

 private:
  std::optional<Context> context_;
};

}  // namespace narrowgauge::test
