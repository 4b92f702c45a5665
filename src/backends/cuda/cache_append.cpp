#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/cache_append_params.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/scaling.h"

namespace narrowgauge::cuda {
namespace {

std::int64_t team_threads(const CacheAppend::Problem& problem) {
  constexpr std::uint64_t kWarpLanes = 32;
  const std::int64_t pairs = ceil_div(problem.heads.size, 2);
  if (!problem.norm) {
    return pairs;
  }
  return static_cast<std::int64_t>(std::bit_ceil(std::max<std::uint64_t>(pairs, kWarpLanes)));
}

device::RotationParams rotation_params(const Rotation& rotation, const float* frequencies) {
  const Rotation::Extension extension = rotation.extension.value_or(Rotation::Extension{});
  return {
      .frequencies = frequencies,
      .pairs = static_cast<int>(rotation.pairs()),
      .amplitude = rotation.amplitude,
      .original_length = static_cast<int>(extension.original_length),
      .growth = extension.growth,
  };
}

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
        .qkv = strided_rows(operands.queries),
        .batch = paged_batch(problem, operands),
        .sequence_of = operands.batch.sequence_of,
        .positions = operands.batch.positions,
        .lengths = operands.batch.lengths,
        .rotation = rotation_params(problem.rotation, operands.rotation.frequencies),
        .norm = {.query_weights = operands.query_norm.weight,
                 .key_weights = operands.key_norm.weight,
                 .epsilon = problem.norm.value_or(HeadNorm{}).epsilon},
        .query_heads = static_cast<int>(heads.query),
        .team_threads = static_cast<int>(team_threads(problem)),
    };
    const std::int64_t threads_per_token =
        ceil_div(heads.query + 2 * heads.key_value, CacheAppendParams::kThreadHeads) *
        params.team_threads;
    const Grid grid = {.x = problem.tokens,
                       .y = ceil_div(threads_per_token, CacheAppendParams::kThreads)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  static Program program(const Problem& problem) {
    return {.header = "cache_append.cuh",
            .kernel = "AppendToCache",
            .constants = {{"Element", problem.dtype},
                          flag("kNormalizes", problem.norm.has_value()),
                          flag("kExtendsRotation", problem.rotation.extension.has_value())}};
  }
};

}  // namespace

KernelList<CacheAppend> cache_append_kernels() {
  static const RotateAndStoreKernel kRotateAndStore;
  static const std::array<const Kernel<CacheAppend>*, 1> kKernels = {&kRotateAndStore};
  return kKernels;
}

}  // namespace narrowgauge::cuda
