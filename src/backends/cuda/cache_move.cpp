#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/cache_move_params.h"
#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

using Params = device::CacheMoveParams;
static_assert(sizeof(Params::Strip) == sizeof(CacheMove::Strip));

class StripKernel final : public Kernel<CacheMove> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.strips"; }

  [[nodiscard]] std::vector<Program> programs(const Problem& /*problem*/,
                                              const Hardware& /*hardware*/) const override {
    return {program()};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    Params params = {};
    params.strips = reinterpret_cast<const Params::Strip*>(operands.strips);
    for (std::int64_t first = 0; first < problem.moves; first += Params::kMaxMoves) {
      params.move_count =
          static_cast<int>(std::min<std::int64_t>(problem.moves - first, Params::kMaxMoves));
      for (int index = 0; index < params.move_count; ++index) {
        params.moves[index] = std::bit_cast<Params::Move>(operands.moves[first + index]);
      }
      launch(program(), {.grid = {.x = problem.strips}}, &params, execution);
    }
  }

 private:
  static Program program() {
    return {.header = "cache_move.cuh", .kernel = "MoveSlots", .constants = {}};
  }
};

}  // namespace

KernelList<CacheMove> cache_move_kernels() {
  static const StripKernel kStrips;
  static const std::array<const Kernel<CacheMove>*, 1> kKernels = {&kStrips};
  return kKernels;
}

}  // namespace narrowgauge::cuda
