#pragma once

#include <optional>

#include "backends/cuda/kernels/attention_params.h"
#include "backends/cuda/launch.h"
#include "ops/attention.h"

namespace narrowgauge::cuda {

[[nodiscard]] Refusal tensor_core_refusal(const Attend::Problem& problem);

/// The keys or the values of a cache. Sizes are in elements.
struct CacheRows {
  void* data = nullptr;
  std::int64_t size = 0;
  std::int64_t stride = size;
  std::int64_t element_bytes = 2;
};

/// Describes them to the copy engine.
void map_cache(const CacheRows& rows, int box_keys, Device device, device::TensorMap& map);

/// What a kernel's blocks look like. It never depends on the batch, so neither do programs and
/// scratch.
struct BlockPlan {
  Program program;
  int rows = 0;
  /// The values' size, with any padding.
  int channels = 0;
  int shared_bytes = 0;
  int min_split_keys = 0;
  /// So many blocks on each multiprocessor keep it busy.
  int busy_blocks = 1;
  /// If the kernel balances batches, so many fit on each; see `attention_line.cuh`.
  std::optional<int> resident_blocks = {};
  /// Of one copy, if the copy engine makes them.
  int box_keys = 0;
};

/// The kernels of `attention_tile.cuh`, which differ only within a block.
class TiledKernel : public Kernel<Attend> {
 public:
  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const final;

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& hardware) const final;

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const final;

 private:
  [[nodiscard]] virtual BlockPlan plan(const Problem& problem, const Hardware& hardware) const = 0;

  virtual void start(const Problem& /*problem*/, const BlockPlan& block, const LaunchShape& shape,
                     const device::AttentionParams& params, const Execution& execution) const {
    launch(block.program, shape, &params, execution);
  }
};

}  // namespace narrowgauge::cuda
