#pragma once

#include "attention_band.cuh"
#include "pipeline.cuh"

namespace narrowgauge::device {

/// The shared memory of `FlashAttention`: a tile's queries, then a ring of steps. It holds the
/// cache as it is, and codes are widened on their way from there to the tensor cores.
template <class Config>
class FlashStages {
  using T = typename Config::Element;
  using Cache = CacheHook<Config>;
  using Cached = typename Cache::Element;

 public:
  static constexpr FlashShape kShape = {.cache = Cache::shape(),
                                        .key_warps = Config::kKeyWarps,
                                        .value_warps = Config::kValueWarps,
                                        .warp_rows = Config::kWarpRows,
                                        .keys = Config::kKeys,
                                        .stages = Config::kStages};
  using Tile = AttentionTile<Config, kShape.rows(), kShape.keys>;

  /// Some of a step's keys, from this one of its stage on.
  struct Keys {
    int stage_offset;
    int first;
  };

  static __device__ Keys keys_of(int step, int first) {
    return {kQueryBytes + step % kStages * kStageBytes, first};
  }

  /// A lane has four neighbouring codes of a key, but channels 2t, 2t + 1, 2t + 8 and 2t + 9 of a
  /// query. So against codes, each 16 channels are stored as their even pairs and then their odd.
  __device__ void fetch_queries(const Tile& tile) const {
    device::fetch_queries<T, kRows, Config::kHeadSize, FlashShape::kWarps * kWarpSize,
                          Cache::kCoded>(tile, [](int row, int piece) {
      const int byte = Cache::kCoded ? piece / 2 * 32 + piece % 2 * 8 : piece * 16;
      return dynamic_shared_memory() + row * kQueryRowBytes + byte;
    });
  }

  /// Each warp copies a run of at most 16 keys, which therefore lie together in one page. Those
  /// that no row sees become zero: a weight of zero would not cancel a NaN among the values.
  __device__ void fetch_step(const Tile& tile, int step, int warp) const {
    using Mask = typename Tile::Mask;
    if (step >= tile.end_step || tile.skips(step)) {
      return;
    }
    const int first_key = tile.first_key_of(step) + warp * kRunKeys;
    const int present = tile.key_end - first_key;
    const int passed = tile.key_begin - first_key;
    const int sinks = tile.params.mask.sink_tokens - first_key;
    const bool reads =
        present > 0 && (!Mask::precedes(kRunKeys - 1, passed) || tile.is_sink_token(first_key));
    const auto holds = [&](int key) {
      return key < present && !Mask::is_behind(key, passed, sinks);
    };

    const Keys run = keys_of(step, warp * kRunKeys);
    const i64 row = reads ? tile.cache_row(first_key) : 0;
    if (holds(0) && holds(kRunKeys - 1)) {
      announce_run(tile.params.batch, row);
    }
    copy_run(tile.params.batch, row, run, holds);
    if constexpr (Cache::kTokenScales) {
      copy_scales(tile.params, row, run, holds);
    }
  }

  /// 16 rows by 16 channels, as a left operand.
  __device__ Words queries(int first_row, int channel) const {
    const u32 corner = shared_ + first_row * kQueryRowBytes + channel * 2;
    return load_matrices(corner + downward_offset(kQueryRowBytes));
  }

  /// 16 keys by 16 channels, as two right operands of eight keys each.
  __device__ Words keys(Keys keys, int key, int channel) const {
    const u32 corner = key_address(keys) + key * kKeyRowBytes + channel * sizeof(Cached);
    if constexpr (Cache::kCoded) {
      const Vector<u32, 2> codes = load_two_matrices(corner + lane_ % 16 * kKeyRowBytes);
      const Vector<u32, 2> first = widen_codes<T, Cached>(codes[0]);
      const Vector<u32, 2> second = widen_codes<T, Cached>(codes[1]);
      return {first[0], first[1], second[0], second[1]};
    } else {
      return load_matrices(corner + across_offset(kKeyRowBytes));
    }
  }

  /// The same of the values, as two operands of eight channels each. Codes are transposed in pairs,
  /// so theirs are the even channels and the odd ones.
  __device__ Words values(Keys keys, int key, int channel) const {
    const u32 corner = value_address(keys) + key * kValueRowBytes + channel * sizeof(Cached);
    if constexpr (Cache::kCoded) {
      const Vector<u32, 2> codes =
          load_two_matrices_transposed(corner + lane_ % 16 * kValueRowBytes);
      const auto by_channel = [](u32 by_key) {
        return widen_codes<typename Cache::Weight, Cached>(__byte_perm(by_key, 0, 0x3120));
      };
      const Vector<u32, 2> first = by_channel(codes[0]);
      const Vector<u32, 2> second = by_channel(codes[1]);
      return {first[0], second[0], first[1], second[1]};
    } else {
      return load_matrices_transposed(corner + downward_offset(kValueRowBytes));
    }
  }

  static __device__ TokenScales scales(Keys keys) {
    const u8* const stage = dynamic_shared_memory() + keys.stage_offset;
    const float* const first = reinterpret_cast<const float*>(stage + kScalesOffset) + keys.first;
    return {.keys = first, .values = first + kKeys};
  }

 private:
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages;
  static constexpr int kQueryRowBytes = kShape.query_row_bytes();
  static constexpr int kKeyRowBytes = kShape.key_row_bytes();
  static constexpr int kValueRowBytes = kShape.value_row_bytes();
  static constexpr int kQueryBytes = kRows * kQueryRowBytes;
  static constexpr int kValuesOffset = kShape.values_offset();
  static constexpr int kScalesOffset = kShape.scales_offset();
  static constexpr int kStageBytes = kShape.stage_bytes();

  static constexpr int kRunKeys = kKeys / FlashShape::kWarps;
  static_assert(16 % kRunKeys == 0);
  /// A piece is 16 bytes.
  static constexpr int kPieceElements = 16 / sizeof(Cached);
  static constexpr int kKeyPieces = Config::kHeadSize / kPieceElements;
  static constexpr int kValuePieces = Config::kValueSize / kPieceElements;

  __device__ u32 key_address(Keys keys) const {
    return shared_ + keys.stage_offset + keys.first * kKeyRowBytes;
  }

  __device__ u32 value_address(Keys keys) const {
    return shared_ + keys.stage_offset + kValuesOffset + keys.first * kValueRowBytes;
  }

  /// Memory serves one request for a whole run faster than the copies' many. Prompts find their
  /// keys in L2 anyway.
  __device__ void announce_run(const PagedBatch& batch, i64 row) const {
#if __CUDA_ARCH__ >= 900
    if (Config::kKeyWarps > 1 && lane_ < (Cache::kLatent ? 1 : 2)) {
      const Cached* const rows = static_cast<const Cached*>(lane_ == 0 ? batch.keys : batch.values);
      const int size = lane_ == 0 ? Config::kHeadSize : Config::kValueSize;
      prefetch_bulk_to_l2(rows + row * size, kRunKeys * size * sizeof(Cached));
    }
#endif
  }

  template <class Holds>
  __device__ void copy_run(const PagedBatch& batch, i64 row, Keys run, Holds holds) const {
    const Cached* const keys = static_cast<const Cached*>(batch.keys) + row * Config::kHeadSize;
    const Cached* const values =
        static_cast<const Cached*>(batch.values) + row * Config::kValueSize;
    // Two bands, or long keys, leave no registers for the addresses that unrolling would keep.
    constexpr bool kUnrolls = Config::kWarpRows == 16 && kKeyPieces <= 32;
    constexpr int kUnrolled = kUnrolls ? kRunKeys * kKeyPieces : 1;
#pragma unroll kUnrolled
    for (int first_piece = 0; first_piece < kRunKeys * kKeyPieces; first_piece += kWarpSize) {
      const u32 piece = first_piece + static_cast<u32>(lane_);
      if (piece >= kRunKeys * kKeyPieces) {
        break;
      }
      const auto copy = [&](u32 destination, const Cached* source, int row_pieces, int row_bytes) {
        const int key = piece / row_pieces;
        copy_or_zero_async(destination + key * row_bytes + piece % row_pieces * 16,
                           source + piece * kPieceElements, holds(key));
      };
      copy(key_address(run), keys, kKeyPieces, kKeyRowBytes);
      if (!Cache::kLatent && piece < kRunKeys * kValuePieces) {
        copy(value_address(run), values, kValuePieces, kValueRowBytes);
      }
    }
  }

  /// Half of the warp takes the keys', and half the values'.
  template <class Holds>
  __device__ void copy_scales(const AttentionParams& params, i64 row, Keys run, Holds holds) const {
    const int key = lane_ % 16;
    const bool of_keys = lane_ < 16;
    const float* const source = of_keys ? params.key_scales : params.value_scales;
    const float* const destination = of_keys ? scales(run).keys : scales(run).values;
    if (key < kRunKeys) {
      copy_word_or_zero_async(shared_address(destination + key), source + row + key, holds(key));
    }
  }

  /// This lane's row for loading 16 x 16 numbers as four matrices, going down first.
  __device__ u32 downward_offset(int row_bytes) const {
    return lane_ % 16 * row_bytes + lane_ / 16 * 16;
  }

  /// The same, going across first.
  __device__ u32 across_offset(int row_bytes) const {
    return (lane_ / 16 * 8 + lane_ % 8) * row_bytes + lane_ / 8 % 2 * 16;
  }

  const u32 shared_ = shared_address(dynamic_shared_memory());
  const int lane_ = lane_index();
};

}  // namespace narrowgauge::device
