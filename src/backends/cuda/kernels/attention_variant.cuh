#pragma once

#include "attention_cache.cuh"
#include "attention_params.h"
#include "memory.cuh"

// The hooks by which the attention kernels become a variant; see `Score` and `Mask` on the host. A
// configuration names the options that are on, and those that are off leave no instruction behind.
namespace narrowgauge::device {

/// One head of one new token.
struct Query {
  int sequence;
  /// The sequence's tokens before its first new one.
  int cached;
  /// Within the batch.
  int token;
  /// Within the sequence's text; see `Places`.
  int index;
  int head;
};

/// Where a sequence's tokens stand in its text. That is where they lie in the cache, unless the new
/// ones form a tree.
template <class Config>
struct Places {
  /// Of the new tokens.
  const i32* depths;
  int cached;
  int added;

  /// The key may lie past the sequence's end.
  __device__ int of(int key) const {
    if constexpr (Config::kCustomNewKeys) {
      return min(key, cached) + load_if(key >= cached, depths + min(key - cached, added - 1));
    } else {
      return key;
    }
  }
};

/// One query's scores.
template <class Config>
class ScoreHook {
 public:
  /// Whether each score loads a bias of its own.
  static constexpr bool kGathers = Config::kBiasByDistance || Config::kBiasByPair;
  static constexpr bool kBiased = kGathers || Config::kAlibi;
  /// Whether a factor of the dot product may as well be applied to the score.
  static constexpr bool kProportional = !kBiased && !Config::kCapsScores;
  /// Whether the keys' static scale is applied here. If not, the exponent's scale takes it for
  /// free.
  static constexpr bool kScalesKeys = CacheHook<Config>::kStaticScales && !kProportional;

  __device__ ScoreHook(const ScoreParams& params, const Query& query, const Places<Config>& places,
                       float key_scale)
      : params_(params),
        places_(places),
        index_(query.index),
        growth_(kScalesKeys ? key_scale : 1) {
    if constexpr (Config::kLogn) {
      growth_ *= fmaxf(1.0F, __log2f(static_cast<float>(index_ + 1)) * params.logn_scale);
    }
    if constexpr (Config::kAlibi) {
      slope_ = __ldg(params.bias + query.head) * params.bias_scale;
    } else if constexpr (Config::kBiasByDistance) {
      biases_ = params.bias + (query.head * (2 * params.reach + 1) + params.reach);
    } else if constexpr (Config::kBiasByPair) {
      biases_ = params.bias + (query.head * params.reach + index_) * params.reach;
    }
  }

  /// What `params.exponent_scale` then turns into the softmax's exponent, for the key `first_key +
  /// column`. That may lie past the sequence's end.
  __device__ float of(float dot_product, int first_key, int column = 0) const {
    const float score = capped(Config::kLogn || kScalesKeys ? dot_product * growth_ : dot_product);
    if constexpr (Config::kCustomNewKeys) {
      return biased(score, places_.of(first_key + column), 0);
    } else {
      return biased(score, first_key, column);
    }
  }

 private:
  __device__ float biased(float score, int first_key, int column) const {
    const int reach = params_.reach;
    if constexpr (Config::kAlibi) {
      // Converted apart, so that a run of columns needs only one conversion.
      const float distance = static_cast<float>(first_key - index_) + static_cast<float>(column);
      return fmaf(slope_, distance, score);
    } else if constexpr (Config::kBiasByDistance) {
      return with_bias(score, min(max(first_key - index_ + column, -reach), reach));
    } else if constexpr (Config::kBiasByPair) {
      return with_bias(score, min(first_key + column, reach - 1));
    } else {
      return score;
    }
  }

  __device__ float capped(float score) const {
    // `tanh.approx` would be off by 2^-11 of the cap, which is 2% of a weight at a cap of 50.
    return Config::kCapsScores ? tanhf(score * params_.cap_scale) : score;
  }

  __device__ float with_bias(float score, int entry) const {
    return fmaf(__ldg(biases_ + entry), params_.bias_scale, score);
  }

  const ScoreParams& params_;
  Places<Config> places_;
  int index_;
  float growth_;
  float slope_ = 0;
  const float* biases_ = nullptr;
};

/// A query sees a run of keys and any sink tokens before it, less those that a pattern hides.
template <class Config>
struct MaskHook {
  static constexpr bool kSparse = Config::kSparseBlock > 0;
  static constexpr bool kHasSinkTokens = Config::kSinkTokens;
  /// Whether a pattern may hide any key. That of the new keys leaves the cached ones alone.
  static constexpr bool kPatternsAllKeys = kSparse || Config::kPadded || Config::kCustomAllKeys;
  static constexpr bool kPatternsNewKeys = kPatternsAllKeys || Config::kCustomNewKeys;
  /// A tree's window does not rise with its tokens, so it is a pattern too.
  static constexpr bool kPatternsWindow = Config::kCustomNewKeys && Config::kWindowed;
  static constexpr bool kMayHideAll = kPatternsNewKeys || Config::kCross;
  /// Whether `hides_all` is ever true.
  static constexpr bool kMaySkip = kSparse || Config::kPadded;
  /// Patterns come for this many keys at a time, from a multiple of it.
  static constexpr int kPatternKeys = 16;

  /// Where the run starts, for the token with this index.
  static __device__ int first_key(const MaskParams& params, int index) {
    return Config::kWindowed ? max(0, index + 1 - params.window) : 0;
  }

  /// The keys that every new token's run reaches past, wherever the token is.
  static __device__ int shared_keys(const MaskParams& params, int sequence, int cached, int added) {
    if constexpr (Config::kSeesPrefix) {
      return min(params.prefix_lengths[sequence], cached + added);
    } else {
      return Config::kCross ? cached : cached + added;
    }
  }

  static __device__ int last_key(int index, int shared_keys) {
    if constexpr (Config::kSeesPrefix) {
      return max(index + 1, shared_keys) - 1;
    } else {
      return Config::kSeesAll || Config::kCross ? shared_keys - 1 : index;
    }
  }

  /// `key < first`, where `first` comes from `first_key`.
  static __device__ bool precedes(int key, int first) { return Config::kWindowed && key < first; }

  /// Whether the window has left `key` behind. All three may count from any origin.
  static __device__ bool is_behind(int key, int first, int sinks_end) {
    return precedes(key, first) && !(kHasSinkTokens && key < sinks_end);
  }

  /// Bit b says whether the patterns let key `first_key + b` through, for b below `kPatternKeys`.
  static __device__ u32 pattern(const MaskParams& params, const Query& query,
                                const Places<Config>& places, int first_key) {
    u32 bits = padding(params, query.sequence, first_key);
    if constexpr (Config::kCustomAllKeys) {
      bits &= word(params.custom, query.token, first_key >> 5) >> (first_key & 31);
    } else if constexpr (Config::kCustomNewKeys) {
      const int bit = first_key - query.cached;
      bits &= __funnelshift_r(word(params.custom, query.token, bit >> 5),
                              word(params.custom, query.token, (bit >> 5) + 1), bit);
    }
    if constexpr (Config::kCustomNewKeys && (Config::kWindowed || kSparse)) {
      if (first_key + kPatternKeys > query.cached ||
          precedes(first_key, MaskHook::first_key(params, query.index))) {
        return bits & seen_places(params, query, places, first_key);
      }
    }
    if constexpr (kSparse) {
      const bool seen = sees_block(params, query, 1, first_key / Config::kSparseBlock);
      bits = seen ? bits : 0;
    }
    return bits;
  }

  /// Whether sparsity or padding hides all of `kKeys` keys from `heads` heads, at `query` and at
  /// every later token.
  template <int kKeys>
  static __device__ bool hides_all(const MaskParams& params, const Query& query, int heads,
                                   int first_key) {
    static_assert(kKeys % 32 == 0);
    bool hidden = false;
    if constexpr (Config::kPadded) {
      u32 bits = 0;
#pragma unroll
      for (int key = 0; key < kKeys; key += 32) {
        bits |= word(params.padding, query.sequence, (first_key + key) >> 5);
      }
      hidden = bits == 0;
    }
    if constexpr (kSparse) {
      bool seen = false;
#pragma unroll 1
      for (int block = first_key / Config::kSparseBlock;
           block * Config::kSparseBlock < first_key + kKeys; ++block) {
        seen |= sees_block(params, query, heads, block);
      }
      hidden |= !seen;
    }
    return hidden;
  }

 private:
  /// Words before a row let every key through, and those after it none.
  static __device__ u32 word(const BitRowsParams& bits, int row, int index) {
    if (index < 0) {
      return ~0U;
    }
    return index < bits.row_words ? __ldg(bits.data + i64{row} * bits.row_words + index) : 0;
  }

  static __device__ u32 padding(const MaskParams& params, int sequence, int first_key) {
    if constexpr (Config::kPadded) {
      return word(params.padding, sequence, first_key >> 5) >> (first_key & 31);
    } else {
      return ~0U;
    }
  }

  /// The bits of the window and of sparsity, key by key.
  static __device__ u32 seen_places(const MaskParams& params, const Query& query,
                                    const Places<Config>& places, int first_key) {
    const int first_place = MaskHook::first_key(params, query.index);
    u32 bits = 0;
#pragma unroll 1
    for (int bit = 0; bit < kPatternKeys; ++bit) {
      const int place = places.of(first_key + bit);
      bool seen = !is_behind(place, first_place, params.sink_tokens);
      if constexpr (kSparse) {
        seen &= sees_block(params, query, 1, place / Config::kSparseBlock);
      }
      bits |= u32{seen} << bit;
    }
    return bits;
  }

  /// By any of `heads` heads, from the query's on.
  static __device__ bool sees_block(const MaskParams& params, const Query& query, int heads,
                                    int block) {
    bool seen = query.index / Config::kSparseBlock - block < params.local_blocks;
#pragma unroll 1
    for (int head = query.head; head < query.head + heads; ++head) {
      seen |= static_cast<u32>(block + head * params.head_step + 1) % Config::kSparseStride == 0;
    }
    return seen;
  }
};

}  // namespace narrowgauge::device
