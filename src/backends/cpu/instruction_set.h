#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ops/backend.h"

namespace narrowgauge::cpu {

/// What `simd/` amounts to when it is compiled for one instruction set.
struct Routines {
  decltype(Backend::kernel_lists) kernel_lists;
  /// `Runtime::read`.
  void (*read)(std::span<const std::byte> memory, int threads);
};

struct InstructionSet {
  std::string_view name;
  /// Null if this CPU cannot run them.
  const Routines& (*routines)();
};

/// Every set that `NARROWGAUGE_CPU_ISA` may name. Each includes those before it.
[[nodiscard]] std::span<const InstructionSet> instruction_sets();

/// The best set that this CPU runs, up to the one named `cap`; an empty name sets no limit.
[[nodiscard]] const InstructionSet& best_instruction_set(std::string_view cap);

namespace portable {
[[nodiscard]] const Routines& routines();
}

namespace avx2 {
[[nodiscard]] const Routines& routines();
}

namespace avx512 {
[[nodiscard]] const Routines& routines();
}

namespace avx512_vnni {
[[nodiscard]] const Routines& routines();
}

}  // namespace narrowgauge::cpu
