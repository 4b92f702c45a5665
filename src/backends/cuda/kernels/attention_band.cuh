#pragma once

#include "async_copy.cuh"
#include "attention_output.cuh"
#include "mma.cuh"

namespace narrowgauge::device {

/// The softmax of 16 rows of a tile, on sums as the tensor cores leave them: in fours, for each
/// eight columns. A lane has two of the rows, one in each half, and two of every eight columns.
template <class Tile, class Weight = typename Tile::Cache::Weight>
class Band {
  using Mask = typename Tile::Mask;
  using Cache = typename Tile::Cache;

 public:
  /// By which the earlier weights of a lane's two rows have shrunk.
  using Factors = Vector<float, 2>;

  /// The keys that every row from `first_row` to `last_row` sees, and that so need no mask.
  struct CommonKeys {
    int begin;
    int end;

    __device__ CommonKeys(const Tile& tile, int first_row, int last_row)
        : begin(Mask::first_key(tile.params.mask, tile.index(last_row))),
          end(tile.last_key(first_row) + 1) {
      if constexpr (Mask::kPatternsNewKeys) {
        end = Mask::kPatternsAllKeys ? 0 : min(end, tile.cached);
      }
    }

    __device__ bool hold(int first_key, int keys) const {
      return !Mask::precedes(first_key, begin) && first_key + keys <= end;
    }
  };

  template <int kCount>
  static __device__ void score(const Tile& tile, int first_row, int first_key,
                               float (&products)[kCount], TokenScales scales = {}) {
    if constexpr (Cache::kTokenScales) {
      scale_columns(products, scales.keys);
    }
    const int lane_key = first_key + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto score = tile.score(first_row + lane_row(half));
      for_each_in_row(products, half, [&](int column, float& product) {
        product = score.of(product, lane_key, column);
      });
    }
  }

  template <int kCount>
  static __device__ void mask(const Tile& tile, int first_row, int first_key,
                              float (&scores)[kCount]) {
    const int lane_key = first_key + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first_column = tile.first_key(first_row + lane_row(half)) - lane_key;
      const int last_column = tile.last_key(first_row + lane_row(half)) - lane_key;
      const int sinks_end = tile.params.mask.sink_tokens - lane_key;
      for_each_in_row(scores, half, [&](int column, float& score) {
        const bool seen =
            !Mask::is_behind(column, first_column, sinks_end) && column <= last_column;
        score = seen ? score : minus_infinity();
      });
      if constexpr (Mask::kPatternsNewKeys) {
        apply_pattern(tile, tile.query(first_row + lane_row(half)), first_key, scores, half);
      }
    }
  }

  /// Turns scores into weights. The four lanes of a row agree on its largest exponent, but each
  /// keeps its own part of the sum until the end. The weights then take the values' scales.
  /// In e4m3, `row_scales` are positive factors that the scores still lack.
  template <int kCount>
  __device__ Factors exponentiate(const Tile& tile, float (&scores)[kCount],
                                  TokenScales scales = {}, const Factors& row_scales = {1, 1}) {
    const float common_scale = tile.exponent_scale();
    const float margin = Cache::kCoded ? exponent_margin<2 * kCount>(scales) : -0.0F;
    Factors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = kSame<Weight, e4m3> ? common_scale * row_scales[half] : common_scale;
      float largest = minus_infinity();
      for_each_in_row(scores, half, [&](int, float score) { largest = fmaxf(largest, score); });
      RunningSoftmax& softmax = softmax_[half];
      factors[half] = softmax.raise(reduce_lanes<4>(largest, Larger{}) * scale + margin);

      const float offset = softmax.offset();
      for_each_in_row(scores, half, [&](int, float& score) {
        score = fast_exp2(fmaf(score, scale, -offset));
        softmax.sum += score;
      });
    }
    if constexpr (Cache::kTokenScales) {
      scale_columns(scores, scales.values);
    }
    return factors;
  }

  template <int kCount>
  static __device__ void rescale(float (&sums)[kCount], Factors factors) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for_each_in_row(sums, half, [&](int, float& sum) { sum *= factors[half]; });
    }
  }

  /// Rescales `sums`, and adds `more` to them.
  template <int kCount>
  static __device__ void rescale_and_add(float (&sums)[kCount], Factors factors,
                                         const float (&more)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = fmaf(sums[i], factors[i / 2 % 2], more[i]);
    }
  }

  /// The weights of 16 keys as a product's left operand, whose layout they already have. In e4m3
  /// there are 32, and they stay in their lanes, so the values must be in that order too.
  template <class T, int kCount>
  static __device__ Words operand(const float (&weights)[kCount], int first_key) {
    const float* const own = &weights[first_key / 2];
    if constexpr (kSame<T, e4m3>) {
      const auto quad = [own](int first) {
        return pack_e4m3_quad(own[first], own[first + 1], own[first + 4], own[first + 5]);
      };
      return {quad(0), quad(2), quad(8), quad(10)};
    } else {
      return {pack_pair<T>(own[0], own[1]), pack_pair<T>(own[2], own[3]),
              pack_pair<T>(own[4], own[5]), pack_pair<T>(own[6], own[7])};
    }
  }

  /// Where a band's sums belong among a tile's `Partials`.
  struct Corner {
    int part;
    int row;
    int channel;
  };

  /// If `kInterleaved`, each 16 columns are the even channels and then the odd ones.
  template <bool kInterleaved, int kCount, class Results>
  __device__ void deposit(float (&sums)[kCount], Results results, Corner corner) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = corner.row + lane_row(half);
      const int lane_channel = corner.channel + lane_index() % 4 * (kInterleaved ? 4 : 2);
      float* const channels = results.sums(corner.part, row) + lane_channel;
      for_each_in_row(sums, half, [&](int column, float sum) {
        const int interleaved = column / 16 * 16 + column % 8 * 2 + column / 8 % 2;
        channels[kInterleaved ? interleaved : column] = sum;
      });

      const RunningSoftmax softmax = whole_softmax(half);
      if (lane_channel == 0) {
        results.softmax(corner.part, row) = softmax;
      }
    }
  }

  /// Where a band's sums belong in a tile.
  struct Origin {
    int row;
    int channel = 0;
  };

  /// Those of the band's results that the tile has rows for; see `store_results`.
  template <int kCount, class Take>
  __device__ void hand_over(const float (&sums)[kCount], const Tile& tile, Origin origin,
                            Take take) const {
    // Wide rows leave too few registers to trade them whole.
    constexpr int kQuads = kCount / 8;
    constexpr int kRunQuads = kQuads <= 8 ? kQuads : 4;
    const int lane_channel = origin.channel + lane_index() % 2 * 8 + lane_index() % 4 / 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = origin.row + lane_row(half);
      const RunningSoftmax softmax = whole_softmax(half);
#pragma unroll
      for (int first = 0; first < kQuads; first += kRunQuads) {
        Quads<kRunQuads> run = {.first_channel = lane_channel + first * 16};
#pragma unroll
        for (int quad = 0; quad < kRunQuads; ++quad) {
          run.sums[quad] = trade(&sums[(first + quad) * 8 + 2 * half]);
        }
        if (row < tile.rows) {
          take(row, softmax, run);
        }
      }
    }
  }

 private:
  /// Neighbouring lanes trade two channels of one eight for two of the next, to have four in a row.
  static __device__ Vector<float, 4> trade(const float* sums) {
    const bool is_odd = lane_index() % 2;
    Vector<float, 4> quad;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float received = __shfl_xor_sync(kWholeWarp, is_odd ? sums[i] : sums[4 + i], 1);
      quad[i] = is_odd ? received : sums[i];
      quad[2 + i] = is_odd ? sums[4 + i] : received;
    }
    return quad;
  }

  /// Weights of codes are rounded to f16 or e4m3, whose ranges are short. Relative to the largest
  /// exponent plus this, they reach 2^14 or 2^8 at most, with the values' scales in them.
  template <int kKeys>
  static __device__ float exponent_margin(TokenScales scales) {
    constexpr float kTopExponent = kSame<Weight, e4m3> ? 8 : 14;
    if constexpr (Cache::kTokenScales) {
      // No smaller, or the softmax's sum could overflow.
      float largest = 0x1p-80F;
#pragma unroll
      for (int key = 0; key < kKeys; key += kWarpSize) {
        largest = fmaxf(largest, scales.values[(key + lane_index()) % kKeys]);
      }
      constexpr int kLanes = kKeys < kWarpSize ? kKeys : kWarpSize;
      return __log2f(reduce_lanes<kLanes>(largest, Larger{})) - kTopExponent;
    } else {
      return -kTopExponent;
    }
  }

  template <int kCount>
  static __device__ void scale_columns(float (&sums)[kCount], const float* scales) {
    const auto* const own = reinterpret_cast<const Vector<float, 2>*>(scales) + lane_index() % 4;
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      const Vector<float, 2> pair = own[first];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[first + i] *= pair[i % 2];
      }
    }
  }

  template <int kCount>
  static __device__ void apply_pattern(const Tile& tile, const Query& query, int first_key,
                                       float (&scores)[kCount], int half) {
    u32 bits = 0;
    for_each_in_row(scores, half, [&](int column, float& score) {
      if (column % Mask::kPatternKeys == 0) {
        bits = tile.pattern(query, first_key + column) >> lane_index() % 4 * 2;
      }
      score = (bits >> column % Mask::kPatternKeys & 1) != 0 ? score : minus_infinity();
    });
  }

  __device__ RunningSoftmax whole_softmax(int half) const {
    return {softmax_[half].largest, reduce_lanes<4>(softmax_[half].sum, Sum{})};
  }

  static __device__ int lane_row(int half) {
    return half * 8 + lane_index() / 4;
  }

  /// Calls `visit(column, element)` on what this lane has of one row. Columns count from the lane's
  /// first, `2 * (lane % 4)`.
  template <int kCount, class Visit>
  static __device__ void for_each_in_row(float (&sums)[kCount], int half, Visit visit) {
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      visit(first * 2, sums[first + 2 * half]);
      visit(first * 2 + 1, sums[first + 2 * half + 1]);
    }
  }

  RunningSoftmax softmax_[2];
};

/// `kThreads` threads start to copy a tile's queries to shared memory. `place_of(row, piece)` says
/// where to put each 16 bytes. Rows past the tile's end become zero. If `kPartsPairs`, the second
/// and fourth pair of channels go 16 bytes after the first and third.
template <class T, int kRows, int kSize, int kThreads, bool kPartsPairs = false, class Tile,
          class PlaceOf>
__device__ inline void fetch_queries(const Tile& tile, PlaceOf place_of) {
  constexpr int kRowPieces = kSize / 8;
  const StridedRows& queries = tile.params.queries;
  // Finding a row takes a division, so a thread copies several pieces of it.
  constexpr int kRowThreads = 8;
  const int thread = threadIdx.x % kThreads;
  for (int row = thread / kRowThreads; row < kRows; row += kThreads / kRowThreads) {
    const bool wanted = row < tile.rows;
    const T* const query = tile.template query_of<T>(wanted ? row : 0);
#pragma unroll 1
    for (int piece = thread % kRowThreads; piece < kRowPieces; piece += kRowThreads) {
      const T* const source = query + piece * 8;
      u8* const destination = place_of(row, piece);
      const auto pair_offset = [](int pair) {
        return kPartsPairs ? pair % 2 * 16 + pair / 2 * 4 : pair * 4;
      };
      if (!queries.is_aligned()) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          reinterpret_cast<T*>(destination + pair_offset(i / 2))[i % 2] = wanted ? source[i] : T{};
        }
      } else if constexpr (kPartsPairs) {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          copy_word_or_zero_async(shared_address(destination + pair_offset(pair)),
                                  source + 2 * pair, wanted);
        }
      } else {
        copy_or_zero_async(shared_address(destination), source, wanted);
      }
    }
  }
}

}  // namespace narrowgauge::device
