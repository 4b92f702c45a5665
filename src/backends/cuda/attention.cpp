#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "backends/cuda/attention_variant.h"
#include "backends/cuda/compiler.h"
#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/scaling.h"
#include "backends/cuda/splitting.h"

namespace narrowgauge::cuda {
namespace {

using device::FlashShape;
using device::FmaAttentionShape;
using device::WgmmaAttentionShape;

/// What a kernel's blocks look like. It never depends on the batch, so neither do programs and
/// scratch.
struct BlockPlan {
  Program program;
  int rows = 0;
  /// The head size, with any padding.
  int channels = 0;
  int shared_bytes = 0;
  int min_split_keys = 0;
  /// Of one copy, if the copy engine makes them.
  int box_keys = 0;
};

/// The kernels of `attention_tile.cuh`, which differ only within a block.
class TiledKernel : public Kernel<Attend> {
 public:
  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const final {
    const BlockPlan block = plan(problem, hardware);
    return bytes_of(DType::f32, max_split_blocks(hardware) * block.rows *
                                    device::partial_row_floats(block.channels));
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& hardware) const final {
    return {as_variant(plan(problem, hardware).program, problem)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const final {
    BlockPlan block = plan(problem, execution.hardware);
    block.program = as_variant(std::move(block.program), problem);
    const BatchShape& batch = problem.batch;
    const std::int64_t group = problem.heads.group();
    const bool one_tile_each = batch.max_new_tokens * group <= block.rows;
    const std::int64_t row_tiles =
        batch.sequences + (one_tile_each ? 0 : batch.tokens * group / block.rows);

    const device::AttentionParams params = {
        .queries = strided_rows(operands.queries),
        .output = strided_rows(operands.output),
        .batch = paged_batch(problem, operands),
        .sequences = static_cast<int>(batch.sequences),
        .group = static_cast<int>(group),
        .row_tiles = static_cast<int>(row_tiles),
        .min_split_keys = block.min_split_keys,
        .score = score_params(problem.score, operands.score),
        .mask = mask_params(problem.mask, operands.mask),
        .partials = reinterpret_cast<float*>(execution.scratch),
        .counters = execution.counters,
    };
    const std::int64_t tiles = row_tiles * problem.heads.key_value;
    const std::int64_t splits =
        splits_to_fill(execution.hardware, tiles, problem.max_seen_keys() / block.min_split_keys);
    start(block, {.grid = {.x = tiles, .y = splits}, .shared_bytes = block.shared_bytes}, params,
          execution);
  }

 private:
  virtual void start(const BlockPlan& block, const LaunchShape& shape,
                     const device::AttentionParams& params, const Execution& execution) const {
    launch(block.program, shape, &params, execution);
  }

  [[nodiscard]] virtual BlockPlan plan(const Problem& problem, const Hardware& hardware) const = 0;
};

Refusal tensor_core_refusal(const Attend::Problem& problem) {
  if (problem.dtype == DType::f32) {
    return "needs float16 or bfloat16";
  }
  if (problem.heads.size % 16 != 0) {
    return "needs a head size that is a multiple of 16";
  }
  return std::nullopt;
}

BlockPlan flash_plan(DType dtype, const FlashShape& shape, int min_split_keys) {
  return {
      .program = {.header = "attention_flash.cuh",
                  .kernel = "FlashAttention",
                  .constants = {{"Element", dtype},
                                {"kHeadSize", shape.head_size},
                                {"kKeyWarps", shape.key_warps},
                                {"kWarpRows", shape.warp_rows},
                                {"kKeys", shape.keys},
                                {"kStages", shape.stages}}},
      .rows = shape.rows(),
      .channels = shape.head_size,
      .shared_bytes = shape.shared_bytes(),
      .min_split_keys = min_split_keys,
  };
}

/// Few rows, so that reading the cache is all that takes time: the warps divide the keys.
class FlashDecodeKernel final : public TiledKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.flash_decode"; }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (const Refusal refusal = tensor_core_refusal(problem)) {
      return refusal;
    }
    if (problem.batch.max_new_tokens * problem.heads.group() > kMaxRows) {
      return "takes at most 32 queries of a sequence for each key/value head";
    }
    if (shape(problem, hardware).shared_bytes() > hardware.shared_memory_bytes) {
      return "needs more shared memory for this head size";
    }
    return std::nullopt;
  }

 private:
  static constexpr std::int64_t kMaxRows = 32;

  static FlashShape shape(const Problem& problem, const Hardware& hardware) {
    FlashShape shape = {.head_size = static_cast<int>(problem.heads.size),
                        .key_warps = FlashShape::kWarps,
                        .warp_rows = 16,
                        .keys = 64,
                        .stages = 3};
    // Half a multiprocessor is left to a second block, or to the next kernel.
    if (shape.shared_bytes() > hardware.shared_memory_bytes / 2) {
      shape.stages = 2;
    }
    return shape;
  }

  [[nodiscard]] BlockPlan plan(const Problem& problem, const Hardware& hardware) const override {
    // A merge costs two trips to memory, about as much as three steps do.
    constexpr int kMinSplitKeys = 192;
    return flash_plan(problem.dtype, shape(problem, hardware), kMinSplitKeys);
  }
};

class WgmmaKernel final : public TiledKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.flash_wgmma"; }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (hardware.compute_capability != kHopperCapability) {
      return "needs compute capability 9.0 (Hopper)";
    }
    if (problem.heads.size < kSmallestHead) {
      return "needs a head size of 64 or more";
    }
    return tensor_core_refusal(problem);
  }

 private:
  static constexpr std::int64_t kSmallestHead = 64;

  [[nodiscard]] BlockPlan plan(const Problem& problem,
                               const Hardware& /*hardware*/) const override {
    constexpr int kMinSplitKeys = 512;
    const WgmmaAttentionShape shape = {.head_size = static_cast<int>(problem.heads.size),
                                       .page_tokens = static_cast<int>(problem.cache.page_tokens),
                                       .busy_hooks = has_busy_hooks(problem)};
    return {
        .program = {.header = "attention_wgmma.cuh",
                    .kernel = "WgmmaAttention",
                    .constants = {{"Element", problem.dtype},
                                  {"kHeadSize", shape.head_size},
                                  {"kBoxKeys", shape.box_keys()},
                                  flag("kBusyHooks", shape.busy_hooks)}},
        .rows = WgmmaAttentionShape::kRows,
        .channels = shape.channels(),
        .shared_bytes = shape.shared_bytes(),
        .min_split_keys = kMinSplitKeys,
        .box_keys = shape.box_keys(),
    };
  }

  void start(const BlockPlan& block, const LaunchShape& shape,
             const device::AttentionParams& params, const Execution& execution) const override {
    const device::PagedBatch& batch = params.batch;
    const std::int64_t row_bytes = std::int64_t{2} * batch.head_size;
    const auto describe = [&](void* cache, device::TensorMap& map) {
      // Only the page table says which rows exist.
      encode_tensor_map({.matrix = {.data = static_cast<std::byte*>(cache), .row_bytes = row_bytes},
                         .rows = std::numeric_limits<std::int32_t>::max(),
                         .column_bytes = row_bytes,
                         .box_rows = block.box_keys},
                        &map);
    };
    device::WgmmaAttentionParams with_maps = {.keys = {}, .values = {}, .attention = params};
    describe(batch.keys, with_maps.keys);
    describe(batch.values, with_maps.values);

    LaunchShape persistent = shape;
    persistent.grid.x = std::min<std::int64_t>(shape.grid.x, execution.hardware.processors);
    launch(block.program, persistent, &with_maps, execution);
  }
};

/// Many rows: the warps divide the rows, and take as many rows and keys as their registers hold.
class FlashPrefillKernel final : public TiledKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.flash_prefill"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    return tensor_core_refusal(problem);
  }

 private:
  [[nodiscard]] BlockPlan plan(const Problem& problem,
                               const Hardware& /*hardware*/) const override {
    constexpr int kMinSplitKeys = 512;
    const auto head_size = static_cast<int>(problem.heads.size);
    const FlashShape shape = {.head_size = head_size,
                              .key_warps = 1,
                              .warp_rows = head_size <= 128 && !has_busy_hooks(problem) ? 32 : 16,
                              .keys = head_size <= 80 ? 64 : 32,
                              .stages = 2};
    return flash_plan(problem.dtype, shape, kMinSplitKeys);
  }
};

class FmaKernel final : public TiledKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.flash_fma"; }

 private:
  [[nodiscard]] BlockPlan plan(const Problem& problem,
                               const Hardware& /*hardware*/) const override {
    const FmaAttentionShape shape = {static_cast<int>(round_up(problem.heads.size, 32))};
    return {
        .program = {.header = "attention_fma.cuh",
                    .kernel = "FmaAttention",
                    .constants = {{"Element", problem.dtype}, {"kChannels", shape.channels}}},
        .rows = FmaAttentionShape::kRows,
        .channels = shape.channels,
        .shared_bytes = shape.shared_bytes(),
        .min_split_keys = 2 * FmaAttentionShape::kKeys,
    };
  }
};

}  // namespace

KernelList<Attend> attention_kernels() {
  static const FlashDecodeKernel kDecode;
  static const WgmmaKernel kWgmma;
  static const FlashPrefillKernel kPrefill;
  static const FmaKernel kFma;
  static const std::array<const Kernel<Attend>*, 4> kKernels = {&kDecode, &kWgmma, &kPrefill,
                                                                &kFma};
  return kKernels;
}

}  // namespace narrowgauge::cuda
