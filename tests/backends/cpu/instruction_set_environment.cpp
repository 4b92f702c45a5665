#include <gtest/gtest.h>

#include <cstdlib>

#include "narrowgauge/device.h"

namespace narrowgauge {
namespace {

/// A run that asks for an instruction set which this CPU lacks would only repeat another run.
class RequestedInstructionSet : public testing::Environment {
  void SetUp() override {
    const char* const requested = std::getenv("NARROWGAUGE_CPU_ISA");
    if (requested != nullptr && Hardware::of(Device::cpu()).name != requested) {
      GTEST_SKIP() << "this CPU lacks " << requested;
    }
  }
};

const auto* const kRegistered = testing::AddGlobalTestEnvironment(new RequestedInstructionSet);

}  // namespace
}  // namespace narrowgauge
