#pragma once

#include "attention_output.cuh"
#include "memory.cuh"

namespace narrowgauge::device {

/// Attention in plain fp32 arithmetic, for any type, head size and alignment. A warp has a few
/// rows. For the scores each lane takes one key; for the weighted sum, every 32nd channel.
template <class Config>
class FmaAttention {
 public:
  using Params = AttentionParams;
  static constexpr int kThreads = 256;
  /// Wide heads and a mask's patterns need more registers than two blocks would have.
  static constexpr int kBlocksPerSm =
      Config::kChannels <= 128 && !MaskHook<Config>::kPatternsNewKeys ? 2 : 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    const Tile tile(params);
    if (!tile.is_idle()) {
      FmaAttention(tile).attend();
    }
  }

 private:
  using T = typename Config::Element;
  using Quad = Vector<float, 4>;
  using Cache = CacheHook<Config>;
  static constexpr FmaAttentionShape kShape = {.channels = Config::kChannels,
                                               .value_channels = Config::kValueChannels,
                                               .latent = Cache::kLatent};
  static constexpr int kChannels = kShape.channels;
  static constexpr int kValueChannels = kShape.value_channels;
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = FmaAttentionShape::kKeys;
  static constexpr int kRowFloats = kShape.row_floats();
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kWarpRows = kRows / kWarps;
  static constexpr int kLaneChannels = kValueChannels / kWarpSize;
  static_assert(kKeys == kWarpSize);

  using Tile = AttentionTile<Config, kRows, kKeys>;
  using Mask = typename Tile::Mask;

  /// A query, a key or a value. An absent one has no elements.
  template <class Element>
  struct Head {
    const Element* elements = nullptr;
    int size = 0;
    float scale = 1;
  };

  __device__ explicit FmaAttention(const Tile& tile) : tile_(tile) {}

  __device__ void attend() {
    const Params& params = tile_.params;
    const PagedBatch& batch = params.batch;
    stage<kRows, kChannels>(queries_, [&](int row) {
      return row < tile_.rows ? Head<T>{tile_.template query_of<T>(row), batch.head_size}
                              : Head<T>{};
    });
    for (int step = tile_.first_step; step < tile_.end_step; ++step) {
      if (tile_.skips(step)) {
        continue;
      }
      const int first_key = tile_.first_key_of(step);
      stage<kKeys, kChannels>(keys_, [&](int key) {
        return cached_head(first_key + key, batch.keys, batch.head_size, params.key_scales);
      });
      if constexpr (!Cache::kLatent) {
        stage<kKeys, kValueChannels>(values_, [&](int key) {
          return cached_head(first_key + key, batch.values, params.value_size, params.value_scales);
        });
      }
      __syncthreads();
      if (warp_row_ < tile_.rows) {
        float scores[kWarpRows] = {};
        multiply_keys(scores);
        exponentiate(first_key + lane_, scores);
        multiply_values(scores);
      }
      __syncthreads();
    }
    finish();
  }

  __device__ auto cached_head(int key, const void* cache, int size, const float* scales) const {
    using Cached = typename Cache::Element;
    if (!tile_.holds(key)) {
      return Head<Cached>{};
    }
    const i64 row = tile_.cache_row(key);
    return Head<Cached>{.elements = static_cast<const Cached*>(cache) + row * size,
                        .size = size,
                        .scale = Cache::kTokenScales ? scales[row] : 1};
  }

  /// Widens this warp's share of `kHeads` heads into shared memory. Absent channels become zero.
  template <int kHeads, int kHeadChannels, class HeadAt>
  __device__ void stage(float* destination, HeadAt head_at) const {
    constexpr int kWarpHeads = kHeads / kWarps;
    constexpr int kIndices = kHeadChannels / kWarpSize;
    const int first_head = warp_ * kWarpHeads;
    float loaded[kWarpHeads][kIndices];
    for_each_element<kWarpHeads, kIndices>([&](int row, int index) {
      const auto head = head_at(first_head + row);
      const bool present = channel(index) < head.size;
      loaded[row][index] = present ? to_float(head.elements[channel(index)]) * head.scale : 0.0F;
    });
    for_each_element<kWarpHeads, kIndices>([&](int row, int index) {
      destination[(first_head + row) * kRowFloats + channel(index)] = loaded[row][index];
    });
  }

  __device__ int channel(int index) const { return index * kWarpSize + lane_; }

  /// By default, those of the sums.
  template <int kRowCount = kWarpRows, int kIndices = kLaneChannels, class Visit>
  static __device__ void for_each_element(Visit visit) {
#pragma unroll
    for (int row = 0; row < kRowCount; ++row) {
#pragma unroll
      for (int index = 0; index < kIndices; ++index) {
        visit(row, index);
      }
    }
  }

  __device__ void multiply_keys(float (&scores)[kWarpRows]) const {
#pragma unroll 4
    for (int first = 0; first < kChannels; first += 4) {
      const Quad key = *reinterpret_cast<const Quad*>(keys_ + lane_ * kRowFloats + first);
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        const Quad query =
            *reinterpret_cast<const Quad*>(queries_ + (warp_row_ + row) * kRowFloats + first);
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          scores[row] = fmaf(query[index], key[index], scores[row]);
        }
      }
    }
  }

  __device__ bool sees(int row, int key) const {
    const int bit = key % Mask::kPatternKeys;
    return !tile_.is_behind(key, tile_.first_key(row)) && key <= tile_.last_key(row) &&
           (!Mask::kPatternsNewKeys ||
            (tile_.pattern(tile_.query(row), key - bit) >> bit & 1) != 0);
  }

  /// Turns the scores of `key` into weights. Each lane keeps its own part of the softmax's sum.
  __device__ void exponentiate(int key, float (&scores)[kWarpRows]) {
    const float scale = tile_.exponent_scale();
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const float score = sees(warp_row_ + row, key)
                              ? tile_.score(warp_row_ + row).of(scores[row], key)
                              : minus_infinity();
      const float factor = softmax_[row].raise(reduce_lanes(score, Larger{}) * scale);
#pragma unroll
      for (float& sum : sums_[row]) {
        sum *= factor;
      }
      scores[row] = fast_exp2(fmaf(score, scale, -softmax_[row].offset()));
      softmax_[row].sum += scores[row];
    }
  }

  __device__ void multiply_values(const float (&weights)[kWarpRows]) {
#pragma unroll 4
    for (int key = 0; key < kKeys; ++key) {
      float weight[kWarpRows];
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        weight[row] = __shfl_sync(kWholeWarp, weights[row], key);
      }
      for_each_element([&](int row, int index) {
        const float value = values_[key * kRowFloats + channel(index)];
        sums_[row][index] = fmaf(weight[row], value, sums_[row][index]);
      });
    }
  }

  /// The results take the place of the operands, which the last step's barrier has freed.
  __device__ void finish() {
    if constexpr (Mask::kMayHideAll) {
      // There may have been no step.
      __syncthreads();
    }
    const Partials<kRows, kValueChannels> of_warps = {queries_};
    for_each_element([&](int row, int index) {
      of_warps.sums(0, warp_row_ + row)[channel(index)] = sums_[row][index];
    });
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      softmax_[row].sum = reduce_lanes(softmax_[row].sum, Sum{});
      if (lane_ == 0) {
        of_warps.softmax(0, warp_row_ + row) = softmax_[row];
      }
    }
    merge_and_finish_tile<T, kThreads, 1>(tile_, of_warps);
  }

  const Tile& tile_;
  const int lane_ = lane_index();
  const int warp_ = warp_index();
  const int warp_row_ = warp_ * kWarpRows;
  float* const queries_ = reinterpret_cast<float*>(dynamic_shared_memory());
  float* const keys_ = queries_ + kRows * kRowFloats;
  float* const values_ = Cache::kLatent ? keys_ : keys_ + kKeys * kRowFloats;

  float sums_[kWarpRows][kLaneChannels] = {};
  RunningSoftmax softmax_[kWarpRows];
};

}  // namespace narrowgauge::device
