#pragma once

#include "prologue_params.h"
#include "rows.cuh"

namespace narrowgauge::device {

/// What a norm learns about a row.
template <class Norm>
class RowStatistics {
 public:
  template <class Row>
  __device__ RowStatistics(const Row& row, int columns, float epsilon) {
    if constexpr (!kSame<Norm, RmsNorm>) {
      mean_ = sum_over(row, [](float x, int) { return x; }) / columns;
    }
    const float squares = sum_over(row, [&](float x, int column) {
      if constexpr (kSame<Norm, LayerNorm>) {
        x = column < columns ? x - mean_ : 0.0F;
      }
      return x * x;
    });
    float variance = squares / columns;
    if constexpr (kSame<Norm, OnePassLayerNorm>) {
      variance = MaxOrNan()(variance - mean_ * mean_, 0.0F);
    }
    factor_ = rsqrtf(variance + epsilon);
  }

  __device__ float standardize(float x) const { return (x - mean_) * factor_; }

 private:
  float mean_ = 0.0F;
  float factor_;
};

/// A norm's weights and biases for one chunk.
template <class Parameter, int kChunk>
struct Affine {
  using Chunk = Packed<Parameter, kChunk>;

  Chunk weights = Chunk::of([](int) { return 1.0F; });
  Chunk biases = {};

  /// `fetch(array)` loads the chunk from either array.
  template <class Fetch>
  static __device__ Affine load(const InputParams& input, Fetch fetch) {
    Affine affine;
    if (input.norm_weight != nullptr) {
      affine.weights = fetch(input.norm_weight);
    }
    if (input.norm_bias != nullptr) {
      affine.biases = fetch(input.norm_bias);
    }
    return affine;
  }

  template <class Values, class Statistics>
  __device__ Values apply(Values values, const Statistics& statistics) const {
    return Values::of(
        [&](int i) { return statistics.standardize(values[i]) * weights[i] + biases[i]; });
  }
};

}  // namespace narrowgauge::device
