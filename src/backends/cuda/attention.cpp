#include <algorithm>
#include <array>

#include "backends/cuda/attention_latent.h"
#include "backends/cuda/attention_tiled.h"
#include "backends/cuda/attention_variant.h"
#include "backends/cuda/compiler.h"
#include "backends/cuda/kernel_lists.h"
#include "core/arithmetic.h"

namespace narrowgauge::cuda {
namespace {

using device::CacheShape;
using device::FlashShape;
using device::FmaAttentionShape;
using device::WgmmaAttentionShape;

/// The most channels of a row's sums that one warp has registers for.
constexpr int kMaxWarpChannels = 256;

Refusal flash_refusal(const FlashShape& shape, const Hardware& hardware) {
  const int value_size = shape.cache.value_size;
  if (value_size > kMaxWarpChannels * shape.value_warps) {
    return "needs values of at most 256 channels";
  }
  if (value_size % (16 * shape.value_warps) != 0) {
    return "cannot divide these values evenly among its warps";
  }
  if (shape.shared_bytes() > hardware.shared_memory_bytes) {
    return "needs more shared memory for this head size";
  }
  return std::nullopt;
}

/// On a multiprocessor, whose shared memory is what one block may have, and a reserve for each.
int blocks_that_fit(const Hardware& hardware, int shared_bytes) {
  constexpr int kReserve = 1024;
  return (hardware.shared_memory_bytes + kReserve) / (shared_bytes + kReserve);
}

BlockPlan flash_plan(DType dtype, const FlashShape& shape, int min_split_keys) {
  return {
      .program = {.header = "attention_flash.cuh",
                  .kernel = "FlashAttention",
                  .constants = {{"Element", dtype},
                                {"kHeadSize", shape.cache.head_size},
                                {"kValueSize", shape.cache.value_size},
                                {"kKeyWarps", shape.key_warps},
                                {"kValueWarps", shape.value_warps},
                                {"kWarpRows", shape.warp_rows},
                                {"kKeys", shape.keys},
                                {"kStages", shape.stages},
                                flag("kBalances", shape.key_warps > 1)}},
      .rows = shape.rows(),
      .channels = shape.cache.value_size,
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
    return flash_refusal(shape(problem, hardware), hardware);
  }

 private:
  static constexpr std::int64_t kMaxRows = 32;

  static FlashShape shape(const Problem& problem, const Hardware& hardware) {
    FlashShape shape = {.cache = cache_shape(problem),
                        .key_warps = FlashShape::kWarps,
                        .value_warps = 1,
                        .warp_rows = 16,
                        .keys = 64,
                        .stages = 4};
    // Half a multiprocessor is left to a second block, or to the next kernel.
    while (shape.stages > 2 && shape.shared_bytes() > hardware.shared_memory_bytes / 2) {
      --shape.stages;
    }
    return shape;
  }

  [[nodiscard]] BlockPlan plan(const Problem& problem, const Hardware& hardware) const override {
    // A merge costs two trips to memory, about as much as three steps do.
    constexpr int kMinSplitKeys = 192;
    // No more have registers.
    constexpr int kMaxResidentBlocks = 3;
    // Codes are half as many bytes a step, and take more instructions.
    const int steps_per_read = problem.cache.codes ? 2 : 1;
    BlockPlan block =
        flash_plan(problem.dtype, shape(problem, hardware), kMinSplitKeys * steps_per_read);
    block.busy_blocks = steps_per_read;
    block.resident_blocks =
        std::min(blocks_that_fit(hardware, block.shared_bytes), kMaxResidentBlocks);
    return block;
  }
};

class WgmmaKernel final : public TiledKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.flash_wgmma"; }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (hardware.compute_capability != kHopperCapability) {
      return "needs compute capability 9.0 (Hopper)";
    }
    if (problem.heads.size < kSmallestHead || problem.heads.size > Heads::kMaxSize) {
      return "needs a head size from 64 to 256";
    }
    return tensor_core_refusal(problem);
  }

 private:
  static constexpr std::int64_t kSmallestHead = 64;

  /// Wider heads leave no registers for a step's own sums, and those leave none for a merge.
  static bool rounds_to_fp8(const Problem& problem) {
    return problem.may_round_to_e4m3() && problem.heads.size <= 128 &&
           problem.log_sums != Attend::LogSums::merged;
  }

  /// Steps are as long as registers and shared memory allow. What memory is left then lets the next
  /// tile's queries arrive early.
  static WgmmaAttentionShape shape(const Problem& problem, const Hardware& hardware) {
    WgmmaAttentionShape shape = {.cache = cache_shape(problem),
                                 .keys = 128,
                                 .query_stages = 1,
                                 .fp8 = rounds_to_fp8(problem)};
    const auto fits = [&] { return shape.shared_bytes() <= hardware.shared_memory_bytes; };
    if (shape.channels() > 128 || has_busy_hooks(problem) || !fits()) {
      shape.keys = 64;
    }
    shape.query_stages = 2;
    if (!fits()) {
      shape.query_stages = 1;
    }
    return shape;
  }

  [[nodiscard]] BlockPlan plan(const Problem& problem, const Hardware& hardware) const override {
    constexpr int kMinSplitKeys = 512;
    const WgmmaAttentionShape block = shape(problem, hardware);
    const int box_keys = std::min(static_cast<int>(problem.cache.page_tokens), block.keys);
    return {
        .program = {.header = "attention_wgmma.cuh",
                    .kernel = "WgmmaAttention",
                    .constants = {{"Element", problem.dtype},
                                  {"kHeadSize", block.cache.head_size},
                                  {"kValueSize", block.cache.value_size},
                                  {"kKeys", block.keys},
                                  {"kBoxKeys", box_keys},
                                  {"kQueryStages", block.query_stages},
                                  flag("kRoundsToFp8", block.fp8)}},
        .rows = WgmmaAttentionShape::kRows,
        .channels = block.channels(),
        .shared_bytes = block.shared_bytes(),
        .min_split_keys = kMinSplitKeys,
        .box_keys = box_keys,
    };
  }

  void start(const Problem& problem, const BlockPlan& block, const LaunchShape& shape,
             const device::AttentionParams& params, const Execution& execution) const override {
    device::WgmmaAttentionParams with_maps = {.keys = {}, .values = {}, .attention = params};
    if (!problem.cache.codes || rounds_to_fp8(problem)) {
      const Heads& heads = problem.heads;
      const int element_bytes = cache_shape(problem).element_bytes();
      map_cache({params.batch.keys, heads.size, heads.size, element_bytes}, block.box_keys,
                execution.device, with_maps.keys);
      map_cache({params.batch.values, heads.value_size(), problem.cache.value_stride(heads),
                 element_bytes},
                block.box_keys, execution.device, with_maps.values);
    }

    LaunchShape persistent = shape;
    persistent.grid.x = std::min<std::int64_t>(shape.grid.x, execution.hardware.processors);
    launch(block.program, persistent, &with_maps, execution);
  }
};

/// Many rows: the warps divide the rows, and take as many rows and keys as their registers hold.
class FlashPrefillKernel final : public TiledKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.flash_prefill"; }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (const Refusal refusal = tensor_core_refusal(problem)) {
      return refusal;
    }
    return flash_refusal(shape(problem, hardware), hardware);
  }

 private:
  static FlashShape shape(const Problem& problem, const Hardware& hardware) {
    const CacheShape cache = cache_shape(problem);
    const bool has_room = cache.head_size <= 128 && !has_busy_hooks(problem);
    FlashShape shape = {.cache = cache,
                        .key_warps = 1,
                        .value_warps = cache.value_size <= kMaxWarpChannels ? 1 : 2,
                        .warp_rows = has_room ? 32 : 16,
                        .keys = cache.head_size <= 80 ? 64 : 32,
                        .stages = 2};
    // Warps that divide the values repeat each other's scores, but need fewer queries.
    while (cache.latent && shape.value_warps < FlashShape::kWarps &&
           shape.shared_bytes() > hardware.shared_memory_bytes) {
      shape.value_warps *= 2;
    }
    return shape;
  }

  [[nodiscard]] BlockPlan plan(const Problem& problem, const Hardware& hardware) const override {
    constexpr int kMinSplitKeys = 512;
    return flash_plan(problem.dtype, shape(problem, hardware), kMinSplitKeys);
  }
};

class FmaKernel final : public TiledKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.flash_fma"; }

 private:
  [[nodiscard]] BlockPlan plan(const Problem& problem,
                               const Hardware& /*hardware*/) const override {
    const FmaAttentionShape shape = {
        .channels = static_cast<int>(round_up(problem.heads.size, 32)),
        .value_channels = static_cast<int>(round_up(problem.heads.value_size(), 32)),
        .latent = problem.cache.latent};
    return {
        .program = {.header = "attention_fma.cuh",
                    .kernel = "FmaAttention",
                    .constants = {{"Element", problem.dtype},
                                  {"kChannels", shape.channels},
                                  {"kValueChannels", shape.value_channels}}},
        .rows = shape.rows(),
        .channels = shape.value_channels,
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
  static const std::array<const Kernel<Attend>*, 5> kKernels = {
      &latent_attention_kernel(), &kDecode, &kWgmma, &kPrefill, &kFma};
  return kKernels;
}

}  // namespace narrowgauge::cuda
