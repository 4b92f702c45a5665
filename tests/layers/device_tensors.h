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

 private:
  std::optional<Context> context_;
};

}  // namespace narrowgauge::test
