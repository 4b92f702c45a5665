#pragma once

#include "threads.cuh"
#include "weight_rounding_params.h"

namespace narrowgauge::device {

/// The grid of one group of one channel.
struct Levels {
  float step;
  float offset;

  static __device__ Levels of(const GriddedWeight& weight, int input, int channel) {
    const int group = input / weight.group_size;
    return {weight.steps.row<float>(group)[channel], weight.offsets.row<float>(group)[channel]};
  }

  __device__ float code_of(float value, const GriddedWeight& weight) const {
    constexpr u32 kExponent = 0x7F800000;
    const float held = fminf(fmaxf((value - offset) / step, weight.lowest), weight.highest);
    const u32 binade = __float_as_uint(fmaxf(fabsf(held), weight.flat)) & kExponent;
    const float carrier = __uint_as_float(binade) * weight.carrier;
    return __fsub_rn(__fadd_rn(held, carrier), carrier);
  }

  __device__ float value_of(float code) const { return fmaf(code, step, offset); }
};

template <class Config>
struct ScoreRounding {
  using Params = ScoreRoundingParams;
  static constexpr int kThreads = GriddedWeight::kBlockChannels;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kWidth = Config::kMetricWidth;

  static __device__ void run(const Params& params) {
    // A thread reads back only its own.
    __shared__ float errors[kWidth][kThreads];
    allow_next_kernel();
    wait_for_previous_kernel();
    const GriddedWeight& weight = params.weight;
    const int channel = blockIdx.y * kThreads + threadIdx.x;
    if (channel >= weight.channels) {
      return;
    }
    const int first = blockIdx.x * params.span;
    const int count = min(params.span, params.inputs - first);
    const Levels levels = Levels::of(weight, first, channel);

    float score = 0;
    for (int i = 0; i < count; ++i) {
      const float value = weight.weights.row<float>(first + i)[channel];
      const float error = value - levels.value_of(levels.code_of(value, weight));
      const float* metric = params.metric + i64{first + i} * kWidth + first % kWidth;
      // The metric is symmetric, so each earlier input counts twice.
      float earlier = 0;
      if constexpr (kWidth > 1) {
#pragma unroll 8
        for (int j = 0; j < i; ++j) {
          earlier = fmaf(metric[j], errors[j][threadIdx.x], earlier);
        }
        errors[i][threadIdx.x] = error;
      }
      score = fmaf(error, fmaf(metric[i % kWidth], error, 2 * earlier), score);
    }
    params.scores.row<float>(blockIdx.x)[channel] = score;
  }
};

/// The inputs depend on each other, so all that a channel needs is loaded before the first.
template <class Config>
struct RoundInputs {
  using Params = RoundInputsParams;
  static constexpr int kThreads = GriddedWeight::kBlockChannels;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kMaxCount = Config::kMaxCount;

  static __device__ void run(const Params& params) {
    __shared__ float feedback[kMaxCount][kMaxCount];
    __shared__ int inputs[kMaxCount];
    allow_next_kernel();
    wait_for_previous_kernel();
    const int last = params.count - 1;
#pragma unroll
    for (int index = 0; index < kMaxCount * kMaxCount; index += kThreads) {
      const int i = (index + threadIdx.x) / kMaxCount;
      const int j = (index + threadIdx.x) % kMaxCount;
      feedback[i][j] = j < i && i <= last ? params.feedback.row<float>(i)[j] : 0;
    }
    if (threadIdx.x < kMaxCount) {
      inputs[threadIdx.x] = params.inputs[min(static_cast<int>(threadIdx.x), last)];
    }
    __syncthreads();

    const GriddedWeight& weight = params.weight;
    const int channel = blockIdx.x * kThreads + threadIdx.x;
    const int loaded = min(channel, weight.channels - 1);
    float values[kMaxCount];
    float carried[kMaxCount];
    Levels levels[kMaxCount];
#pragma unroll
    for (int i = 0; i < kMaxCount; ++i) {
      values[i] = weight.weights.row<float>(inputs[i])[loaded];
      carried[i] = params.errors.row<float>(min(i, last))[loaded];
      levels[i] = Levels::of(weight, inputs[i], loaded);
    }
    // Also keeps the compiler from holding on to all those addresses.
    __syncthreads();
    if (channel >= weight.channels) {
      return;
    }

#pragma unroll
    for (int i = kMaxCount - 1; i >= 0; --i) {
      if (i <= last) {
        const float code = levels[i].code_of(values[i] + carried[i], weight);
        const float error = values[i] - levels[i].value_of(code);
        weight.weights.row<float>(inputs[i])[channel] = code;
        params.errors.row<float>(i)[channel] = error;
#pragma unroll
        for (int j = 0; j < i; ++j) {
          carried[j] = fmaf(feedback[i][j], error, carried[j]);
        }
      }
    }
  }
};

}  // namespace narrowgauge::device
