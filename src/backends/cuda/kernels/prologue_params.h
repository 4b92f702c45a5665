#pragma once

#include "integers.h"

// What the host passes to the prologue and to the block quantizers.
namespace narrowgauge::device {

/// The values of a configuration's `Norm`.
struct NoNorm;
struct RmsNorm;
struct LayerNorm;
struct OnePassLayerNorm;

/// The values of a configuration's `Scaling`, which ops/scaling.h defines.
struct Computed;
struct Bounded;
struct Measured;
struct GivenDivisor;
struct GivenMultiplier;

struct ScalingParams {
  /// If null, `given_value` counts.
  const float* given;
  float given_value;
  i32 zero_point;
  /// The least mantissa field of a block's largest magnitude that raises its e8m0 scale.
  u32 carry_mantissa;
  bool powers_of_two;
};

/// The scales of blocks, in any layout.
struct ScaleMatrix {
  void* data;
  i64 rows;
  i64 columns;
};

struct InputParams {
  const u8* values;
  i64 row_bytes;
  i32 columns;
  /// The number of columns before they are reordered.
  i32 source_columns;
  const i32* gather;
  const void* norm_weight;
  const void* norm_bias;
  float epsilon;
  i64 column_bytes;
  const u8* residual;
  i64 residual_row_bytes;
  const i32* order;
  const float* multipliers;
  /// With `kByExpert`, which of the orders, multipliers and given numbers each row takes.
  const i32* row_experts;
  i32 stacked_columns;
  float gate_limit;
  float gate_alpha;
  float clamp_low;
  float clamp_high;
  ScalingParams scaling;
};

struct PrologueParams {
  InputParams input;
  /// The thread blocks that share a row.
  u32 segments;
  /// Room for every row, used if a row is too long for shared memory.
  u8* workspace;
  i64 working_row_bytes;
  u8* output;
  i64 output_row_bytes;
  u8* residual_sum;
  i64 residual_sum_row_bytes;
  ScaleMatrix scales;
  i32* zeros;
  float* outer_scales;
  void* sums;
  float* largest;
  u32* counters;
};

constexpr int kBlockKernelThreads = 256;
constexpr int kBlockKernelChunk = 8;

/// A tensor `[outer, axis, inner]` in blocks along its axis, as values and as codes.
struct BlockParams {
  u8* values;
  i64 value_row_bytes;
  u8* codes;
  i64 code_row_bytes;
  i64 outer;
  i64 axis;
  i64 inner;
  i64 block_size;
  /// If all rows share the scales, it has one row, with one scale for each block.
  ScaleMatrix scales;
  const i32* zeros;
  float* outer_scales;
  /// 1 if each row has an outer scale of its own, or else 0.
  i32 outer_scale_stride;
  ScalingParams scaling;
  /// The neighbouring threads that measure and quantize a pair of blocks together.
  i32 lanes;
};

}  // namespace narrowgauge::device
