#include "backends/cpu/instruction_set.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "support/expect.h"

namespace narrowgauge::test {
namespace {

TEST(InstructionSets, ACapGivesItsOwnSetOrTheBestThatTheCpuHas) {
  const cpu::InstructionSet& best = cpu::best_instruction_set("");
  ASSERT_NE(best.routines, nullptr);
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    EXPECT_EQ(cpu::best_instruction_set(set.name).name,
              set.routines != nullptr ? set.name : best.name);
  }
}

TEST(InstructionSets, AnUnknownCapIsRefusedWithTheChoices) {
  EXPECT_REFUSED(cpu::best_instruction_set("sse9"),
                 "NARROWGAUGE_CPU_ISA must be one of portable, avx2, avx512, avx512-vnni; got "
                 "\"sse9\"");
}

TEST(InstructionSetCases, cpu_hardware_is_named_after_the_set_in_use) {
  const char* cap = std::getenv("NARROWGAUGE_CPU_ISA");
  EXPECT_EQ(Hardware::of(Device::cpu()).name,
            cpu::best_instruction_set(cap != nullptr ? cap : "").name);
}

}  // namespace
}  // namespace narrowgauge::test
