#include <array>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

class RotateAndStoreKernel final : public Kernel<CacheAppend> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.rotate_and_store"; }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    return {program(problem)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    using device::CacheAppendParams;
    const Heads& heads = problem.heads;
    const CacheAppendParams params = {
        .qkv = strided_rows(operands.qkv),
        .batch = paged_batch(problem, operands),
        .sequence_of = operands.batch.sequence_of,
        .positions = operands.batch.positions,
        .frequencies = operands.frequencies,
        .query_heads = static_cast<int>(heads.query),
        .rotated_pairs = static_cast<int>(problem.rotation.width / 2),
    };
    const std::int64_t threads_per_token =
        ceil_div(heads.query + 2 * heads.key_value, CacheAppendParams::kThreadHeads) *
        ceil_div(heads.size, 2);
    const Grid grid = {.x = problem.tokens,
                       .y = ceil_div(threads_per_token, CacheAppendParams::kThreads)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  static Program program(const Problem& problem) {
    return {.header = "cache_append.cuh",
            .kernel = "AppendToCache",
            .constants = {{"Element", problem.dtype}}};
  }
};

}  // namespace

KernelList<CacheAppend> cache_append_kernels() {
  static const RotateAndStoreKernel kRotateAndStore;
  static const std::array<const Kernel<CacheAppend>*, 1> kKernels = {&kRotateAndStore};
  return kKernels;
}

}  // namespace narrowgauge::cuda
