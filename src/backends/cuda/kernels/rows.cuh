#pragma once

#include "async_copy.cuh"
#include "packed.cuh"
#include "threads.cuh"

// Where a team of neighbouring warps keeps a row while it works on it. A thread keeps to its own
// chunks of 16 bytes, so only reductions need a barrier. Each kind of row has:
//
//   fill(fetch, finish)   chunk = finish(first, fetch(first)), where `first` is its first column
//   copy_from(source, n)  the same, for n elements as they are
//   for_each(visit)       visit(first, chunk); whole warps take part, with zeros past the end
//   transform(change)     chunk = change(first, chunk)
namespace narrowgauge::device {

template <class T, int kWarps>
struct RowTeam {
  static constexpr int kTeamWarps = kWarps;
  static constexpr int kChunk = 16 / sizeof(T);
  /// The columns from one chunk of a thread to its next.
  static constexpr int kStride = kWarps * kWarpSize * kChunk;
  using Chunk = Packed<T, kChunk>;

  /// This thread's first column.
  int start = threadIdx.x % (kWarps * kWarpSize) * kChunk;
};

/// `kChunks` chunks for each thread, which are all requested before the first is used.
template <class T, int kWarps, int kChunks, bool kRegular>
class RegisterRow : public RowTeam<T, kWarps> {
  using Team = RowTeam<T, kWarps>;

 public:
  using Chunk = typename Team::Chunk;
  using Size = Select<kRegular, RegularSize, int>;

  /// Holds one of the equal segments of a row.
  __device__ explicit RegisterRow(int segment) { this->start += segment * kChunks * Team::kStride; }

  template <class Fetch, class Finish>
  __device__ void fill(Fetch fetch, Finish finish) {
    decltype(fetch(0)) fetched[kChunks];
    for_each_slot([&](int first, int slot) { fetched[slot] = fetch(first); });
    for_each_slot([&](int first, int slot) { chunks_[slot] = finish(first, fetched[slot]); });
  }

  __device__ void copy_from(const u8* source, int columns) {
    transform([&](int first, Chunk) { return Chunk::load(source, first, Size{columns}); });
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    for_each_slot([&](int first, int slot) { visit(first, chunks_[slot]); });
  }

  template <class Change>
  __device__ void transform(Change change) {
    for_each_slot([&](int first, int slot) { chunks_[slot] = change(first, chunks_[slot]); });
  }

 private:
  template <class Visit>
  __device__ void for_each_slot(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < kChunks; ++slot) {
      visit(this->start + slot * Team::kStride, slot);
    }
  }

  Chunk chunks_[kChunks] = {};
};

/// A row of any length, in shared or global memory.
template <class T, int kWarps>
class MemoryRow : public RowTeam<T, kWarps> {
  using Team = RowTeam<T, kWarps>;

 public:
  using Chunk = typename Team::Chunk;
  using Size = int;

  /// `room` is aligned, and holds `padded_columns`: a whole number of chunks.
  __device__ MemoryRow(u8* room, int padded_columns)
      : room_(reinterpret_cast<T*>(room)), padded_columns_(padded_columns) {}

  template <class Fetch, class Finish>
  __device__ void fill(Fetch fetch, Finish finish) {
    for_each_own([&](int first) { at(first) = finish(first, fetch(first)); });
  }

  __device__ void copy_from(const u8* source, int columns) {
    const bool can_copy_async = is_aligned<Chunk>(source) && __isShared(room_);
    for_each_own([&](int first) {
      if (can_copy_async && first + Team::kChunk <= columns) {
        copy_async(shared_address(&at(first)), source + first * sizeof(T));
      } else {
        at(first) = Chunk::load(source, first, columns);
      }
    });
    close_copy_group();
    wait_for_copy_groups<0>();
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const int end = padded_columns_ + lane_index() * Team::kChunk;
#pragma unroll 1
    for (int first = this->start; first < end; first += Team::kStride) {
      visit(first, first < padded_columns_ ? Chunk(at(first)) : Chunk{});
    }
  }

  template <class Change>
  __device__ void transform(Change change) {
    for_each_own([&](int first) { at(first) = change(first, Chunk(at(first))); });
  }

 private:
  __device__ Chunk& at(int first) const {
    return *reinterpret_cast<Chunk*>(room_ + first);
  }

  template <class Visit>
  __device__ void for_each_own(Visit visit) const {
#pragma unroll 1
    for (int first = this->start; first < padded_columns_; first += Team::kStride) {
      visit(first);
    }
  }

  T* room_;
  int padded_columns_;
};

/// A row that is only reduced, and so fetched anew each time rather than kept.
template <class Team, class Fetch>
struct StreamedRow : Team {
  Fetch fetch;
  int columns;

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 1
    for (int first = this->start; first < columns; first += Team::kStride) {
      visit(first, fetch(first));
    }
  }
};

/// `MaxOrNan` for magnitudes, which are ordered like their bits. A warp takes one instruction.
struct LargerMagnitude : MaxOrNan {};

/// Every run of `kLanes` lanes must hold the same values.
template <int kLanes, class Combine>
__device__ inline float reduce_warp(float value, Combine combine) {
  if constexpr (kSame<Combine, LargerMagnitude> && kLanes > 1) {
    return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(value)));
  } else {
    return reduce_lanes<kLanes>(value, combine);
  }
}

/// Combines `initial` and `term(value, column)` over the padded rows of each run of `kWarps` warps.
/// The whole block must take part. Each instantiation has a mailbox of its own, which spares a
/// second barrier.
template <int kWarps, class Row, class Combine, class Term>
__device__ inline float reduce_rows(const Row& row, float initial, Combine combine, Term term) {
  float totals[2] = {initial, initial};
  row.for_each([&](int first, typename Row::Chunk chunk) {
#pragma unroll
    for (int i = 0; i < Row::kChunk; ++i) {
      totals[i % 2] = combine(totals[i % 2], term(chunk[i], first + i));
    }
  });
  const float total = reduce_warp<kWarpSize>(combine(totals[0], totals[1]), combine);
  if constexpr (kWarps == 1) {
    return total;
  } else {
    __shared__ float mailbox[32];
    const int warp = threadIdx.x / kWarpSize;
    mailbox[warp] = total;
    __syncthreads();
    return reduce_warp<kWarps>(mailbox[warp / kWarps * kWarps + lane_index() % kWarps], combine);
  }
}

template <class Row, class Term>
__device__ inline float sum_over(const Row& row, Term term) {
  return reduce_rows<Row::kTeamWarps>(row, 0.0F, Sum(), term);
}

template <int kWarps, class Row>
__device__ inline float largest_magnitude(const Row& row) {
  return reduce_rows<kWarps>(row, 0.0F, LargerMagnitude(), [](float x, int) { return fabsf(x); });
}

}  // namespace narrowgauge::device
