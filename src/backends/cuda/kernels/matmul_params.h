#pragma once

#include "prologue_params.h"
#include "tensor_map.h"

// What the host passes to the matmul kernels.
namespace narrowgauge::device {

struct WeightParams {
  const u8* tiles;
  i32 panels;
  i32 blocks;
};

struct EpilogueParams {
  const float* channel_scales;
  /// Multiplies every channel's scale.
  float sum_factor;
  /// With `kGathers`, each token's row of the input, which also indexes its scales and sums.
  const i32* gather;
  const float* token_scales;
  const i32* token_zeros;
  i64 token_stride;
  const float* token_sums;
  const i32* weight_sums;
  const float* channel_offsets;
  const float* bias;
  const u8* residual;
  i64 residual_row_bytes;
  u8* output;
  i64 output_row_bytes;
  i32 tokens;
  i32 channels;
  /// Whether the output and the residual are aligned to two elements.
  bool aligned_pairs;
  float softcap;
  float inverse_softcap;
  /// With `kClampedGating`.
  float gate_limit;
  float gate_alpha;
};

/// With `kExperts`. Expert e has the tokens from `starts[e]` up to `ends[e]`, which an earlier
/// launch may have written.
struct ExpertParams {
  const i32* starts;
  const i32* ends;
  i32 count;
  /// From one expert's packed weight to the next.
  i64 weight_bytes;
};

struct MatmulParams {
  InputParams input;
  WeightParams weight;
  EpilogueParams epilogue;
  ExpertParams experts;
};

/// Neighbouring tokens of one expert, which the few-rows kernel multiplies together.
struct alignas(8) TokenBatch {
  i32 first_token;
  u16 expert;
  u16 tokens;
};

/// The shared memory of the few-rows kernel, in bytes. The partial sums and the warps'
/// queues come first.
struct FewRowsLayout {
  /// The rows as the tensor cores read them.
  i64 operand_offset;
  i64 operand_row_bytes;
  /// The rows as they arrive: the same place, unless they are to be quantized.
  i64 input_offset;
  i64 input_row_bytes;
  /// With experts, room for a `TokenBatch` for each token.
  i64 batch_offset;
};

struct FewRowsMatmulParams {
  static constexpr int kMaxExperts = 1024;

  MatmulParams matmul;
  FewRowsLayout shared;
};

struct TileGrid {
  u32 channel_tiles;
  u32 token_tiles;
  /// How many token tiles are worked on side by side.
  u32 band;
};

/// The tiled matmul's table of experts is whole runs of so many entries.
constexpr int kExpertRun = 32;

struct ExpertTiles {
  i32 start;
  i32 end;
  /// Of this expert and of those before it in its run.
  u32 tiles_so_far;
};

struct TiledMatmulParams {
  /// Unused by the portable kernel, and if the rows are gathered.
  TensorMap activations;
  /// The same in boxes of as many rows as the whole ones leave over. Unused with experts.
  TensorMap last_activations;
  MatmulParams matmul;
  TileGrid grid;
};

}  // namespace narrowgauge::device
