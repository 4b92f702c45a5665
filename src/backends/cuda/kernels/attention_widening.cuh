#pragma once

#include "async_copy.cuh"
#include "attention_cache.cuh"
#include "pipeline.cuh"

namespace narrowgauge::device {

constexpr int kWideningWarps = 2;

/// Writes 16 codes as a quarter of a row's line, in a column of a `Stream`.
template <class T, class Code, class Stream>
__device__ inline void store_widened(u8* column, int row, int quarter, const Words& codes) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Vector<u32, 2> low = widen_codes<T, Code>(codes[2 * half]);
    const Vector<u32, 2> high = widen_codes<T, Code>(codes[2 * half + 1]);
    u8* const piece = column + Stream::piece_offset(row, 2 * quarter + half);
    *reinterpret_cast<Words*>(piece) = {low[0], low[1], high[0], high[1]};
  }
}

/// Fills a `Stream` of `kKeys` keys or values a step from `kSize` codes each, widened to `T`. Each
/// thread reads back only the codes that it has copied itself, so they need no barrier.
///
/// Four lanes share a key and take 16 codes of each line. Neighbouring keys then store to different
/// banks.
template <class T, int kSize, int kKeys, class Stream, class Tile>
class CodeWidening {
 public:
  struct Source {
    const void* codes;
    int row_bytes;
  };

  /// One step's codes wait in shared memory from `offset` on.
  __device__ CodeWidening(Source source, int offset)
      : source_(source),
        waiting_(reinterpret_cast<Words*>(dynamic_shared_memory() + offset) + thread_) {}

  /// `fetch_also(key, row, held)` may start more copies for a key of the step.
  template <class FetchAlso>
  __device__ void fill(const Tile& tile, Stream& stream, FetchAlso fetch_also) const {
    for (int step = tile.first_step; step < tile.end_step; step = tile.step_after(step)) {
      fetch(tile, tile.first_key_of(step), fetch_also);
      const Barrier filled = stream.wait_until_free();
      wait_for_all_copies();
      widen(stream.stage());
      stream.publish_and_advance(filled);
    }
  }

 private:
  static constexpr int kThreads = kWideningWarps * kWarpSize;
  static constexpr int kRoundKeys = kThreads / 4;
  static constexpr int kRounds = kKeys / kRoundKeys;

  __device__ int key_in(int round) const { return round * kRoundKeys + thread_ / 4; }
  __device__ int channel_in(int line) const { return line * kLineBytes / 2 + thread_ % 4 * 16; }

  __device__ Words& waiting(int round, int line) const {
    return waiting_[(round * Stream::kLines + line) * kThreads];
  }

  /// What the tile does not hold becomes zero: a weight of zero would not cancel a NaN.
  template <class FetchAlso>
  __device__ void fetch(const Tile& tile, int first_key, FetchAlso fetch_also) const {
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const int key = first_key + key_in(round);
      const bool held = tile.holds(key);
      const int row = held ? static_cast<int>(tile.cache_row(key)) : 0;
      const u8* const codes = static_cast<const u8*>(source_.codes) + i64{row} * source_.row_bytes;
#pragma unroll
      for (int line = 0; line < Stream::kLines; ++line) {
        copy_or_zero_async(shared_address(&waiting(round, line)), codes + channel_in(line),
                           held && channel_in(line) < kSize);
      }
      fetch_also(key_in(round), row, held);
    }
  }

  __device__ void widen(u8* stage) const {
    using Code = typename Tile::Cache::Element;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      Words codes[Stream::kLines];
#pragma unroll
      for (int line = 0; line < Stream::kLines; ++line) {
        codes[line] = waiting(round, line);
      }
#pragma unroll
      for (int line = 0; line < Stream::kLines; ++line) {
        // A round of keys is a whole number of the swizzle's periods.
        u8* const lines = stage + line * Stream::kColumnBytes + round * kRoundKeys * kLineBytes;
        store_widened<T, Code, Stream>(lines, key_in(0), thread_ % 4, codes[line]);
      }
    }
  }

  const int thread_ = threadIdx.x % kThreads;
  const Source source_;
  Words* const waiting_;
};

}  // namespace narrowgauge::device
