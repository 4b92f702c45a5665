#include "backends/cpu/instruction_set.h"

#include <array>
#include <string>

#include "core/check.h"

namespace narrowgauge::cpu {
namespace {

std::array<InstructionSet, 4> detect() {
  std::array<InstructionSet, 4> sets = {{{"portable", portable::routines},
                                         {"avx2", nullptr},
                                         {"avx512", nullptr},
                                         {"avx512-vnni", nullptr}}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every CPU with these also has F16C, which not every compiler can ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  sets[1].routines = has_avx2 ? avx2::routines : nullptr;
  sets[2].routines = has_avx512 ? avx512::routines : nullptr;
  sets[3].routines = has_vnni ? avx512_vnni::routines : nullptr;
#endif
  return sets;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const auto sets = detect();
  return sets;
}

const InstructionSet& best_instruction_set(std::string_view cap) {
  const InstructionSet* best = &instruction_sets().front();
  std::string names;
  for (const InstructionSet& set : instruction_sets()) {
    if (set.routines != nullptr) {
      best = &set;
    }
    if (set.name == cap) {
      return *best;
    }
    names += concat(names.empty() ? "" : ", ", set.name);
  }
  require(cap.empty(), "NARROWGAUGE_CPU_ISA must be one of ", names, "; got \"", cap, "\"");
  return *best;
}

}  // namespace narrowgauge::cpu
