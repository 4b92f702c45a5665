#include <cstring>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

class StripCopies final : public Kernel<CacheMove> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.strips"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    parallel_stream(execution.hardware.processors, problem.strips, [&](std::int64_t index) {
      const CacheMove::Strip& strip = operands.strips[index];
      for (const CacheMove::Move& move : std::span(operands.moves, problem.moves)) {
        std::memcpy(move.destination.in(strip), move.source.in(strip),
                    move.slots * strip.slot_bytes);
      }
    });
  }
};

}  // namespace

const Kernel<CacheMove>& cache_move() {
  static const StripCopies kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
