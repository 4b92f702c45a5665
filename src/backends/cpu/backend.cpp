#include "ops/backend.h"

#include <omp.h>

#include <cstdlib>
#include <string>

#include "backends/cpu/instruction_set.h"
#include "backends/cpu/panels.h"
#include "core/check.h"
#include "core/crew.h"
#include "ops/host_runtime.h"

namespace narrowgauge::cpu {
namespace {

const InstructionSet& chosen_set() {
  static const InstructionSet& set = []() -> const InstructionSet& {
    const char* cap = std::getenv("NARROWGAUGE_CPU_ISA");
    return best_instruction_set(cap != nullptr ? cap : "");
  }();
  return set;
}

class CpuRuntime final : public HostRuntime {
 public:
  CpuRuntime()
      : HostRuntime({.kind = Device::Kind::cpu,
                     .name = std::string(chosen_set().name),
                     .processors = omp_get_max_threads()}) {}

  void run_series(const Hardware& hardware, const std::function<void()>& work) override {
    with_crew(hardware.processors, work);
  }

  void read(std::span<const std::byte> memory, const Execution& execution) override {
    chosen_set().routines().read(memory, execution.hardware.processors);
  }
};

Runtime& runtime(int index) {
  require<DeviceError>(index == 0, "the CPU is device 0, got ", index);
  static CpuRuntime instance;
  return instance;
}

}  // namespace

const Backend& backend() {
  static const Backend instance = {.runtime = runtime,
                                   .layout = panel_layout(),
                                   .kernel_lists = chosen_set().routines().kernel_lists};
  return instance;
}

}  // namespace narrowgauge::cpu
