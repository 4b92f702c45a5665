#pragma once

#include <gtest/gtest.h>

#include "backends/cuda/environment.h"
#include "narrowgauge/error.h"

namespace narrowgauge::test {

/// A test that compiles device code, and is skipped where there is nothing to compile it with.
class NvrtcTest : public testing::Test {
 protected:
  void SetUp() override {
    try {
      static_cast<void>(cuda::nvrtc_version());
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

}  // namespace narrowgauge::test
