#pragma once

#include <gtest/gtest.h>

#include <string>

#include "core/check.h"
#include "narrowgauge/device.h"

namespace narrowgauge::test {

/// Call from `SetUp`. Skips the test if the device is absent, or fails it if the environment has
/// NARROWGAUGE_REQUIRE_GPU=1.
void require_device(Device device);

/// "cpu", "cuda" or "reference", for test names: `--gtest_filter=*cuda*` selects the GPU's tests.
[[nodiscard]] std::string label_of(Device device);

/// A test that runs on each device; see `NARROWGAUGE_TEST_ON_EVERY_DEVICE`.
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override { require_device(GetParam()); }
};

}  // namespace narrowgauge::test

#define NARROWGAUGE_TEST_ON_EVERY_DEVICE(suite)                                     \
  INSTANTIATE_TEST_SUITE_P(                                                         \
      , suite, testing::Values(Device::reference(), Device::cpu(), Device::cuda()), \
      [](const auto& info) { return ::narrowgauge::test::label_of(info.param); })
