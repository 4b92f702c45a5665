#pragma once

#include "blocks.cuh"
#include "memory.cuh"
#include "router.cuh"

// Routing as a counting sort. Every warp has a run of neighbouring tokens, and an expert's rows go
// to the warps in order, so the sort is stable. One block does it all in `RouteTokens`. Several
// blocks stop there once they have counted, and go on in `SumCounts` and `PlaceSlots`.
namespace narrowgauge::device {

/// A block's part of the sort.
template <class Config>
class SlotSorter {
  static constexpr int kWarps = Config::kWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kUnused = -1;
  /// For each warp and expert: the number of slots, and later the row of the next.
  using Table = int[kWarps][Config::kLaneExperts * kWarpSize];

 public:
  /// Touches no global memory.
  __device__ explicit SlotSorter(const RouteParams& params)
      : params_(params), own_(table()[warp_index()]) {
    const i64 warp = blockIdx.x * kWarps + warp_index();
    first_token_ = min(warp * params.warp_tokens, i64{params.tokens});
    end_token_ = min((warp + 1) * params.warp_tokens, i64{params.tokens});
#pragma unroll
    for (int i = 0; i < Config::kLaneExperts; ++i) {
      own_[owner_of(i)] = 0;
    }
  }

  /// The warp's tokens.
  __device__ int first_token() const {
    return first_token_;
  }
  __device__ int end_token() const {
    return end_token_;
  }

  __device__ void count() const {
    __syncwarp();
    for (u32 slot = first_slot() + lane_index(); slot < end_slot(); slot += kWarpSize) {
      if (const int expert = expert_of(slot); expert != kUnused) {
        atomicAdd(&own_[expert], 1);
      }
    }
    __syncthreads();
  }

  __device__ void publish_counts() const {
    for (int expert = threadIdx.x; expert < params_.experts; expert += kThreads) {
      params_.block_counts[expert * params_.blocks + blockIdx.x] = count_in_block(expert);
    }
  }

  /// With several blocks, their counts must have been summed.
  __device__ void place() const {
    const int used_rows = allot_rows();
    __syncthreads();
    for (u32 first = first_slot(); first < end_slot(); first += kWarpSize) {
      place_slot(first + lane_index());
    }
    finish_rows(used_rows);
  }

 private:
  static __device__ Table& table() {
    __shared__ Table table;
    return table;
  }

  __device__ u32 first_slot() const {
    return first_token_ * params_.slots;
  }
  __device__ u32 end_slot() const {
    return end_token_ * params_.slots;
  }

  __device__ int expert_of(u32 slot) const {
    const int id = slot < end_slot() ? params_.ids[slot] : kUnused;
    return id >= 0 && id < params_.experts ? id : kUnused;
  }

  static __device__ int count_in_block(int expert) {
    int count = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      count += table()[warp][expert];
    }
    return count;
  }

  /// An expert's slots in the blocks before this one, and in all.
  __device__ PrefixSum slots_of(int expert) const {
    if (params_.blocks == 1) {
      return {.before = 0, .total = count_in_block(expert)};
    }
    return {.before = params_.block_counts[expert * params_.blocks + blockIdx.x],
            .total = params_.totals[expert]};
  }

  /// Turns the table's counts into first rows, and returns the number of rows in use.
  __device__ int allot_rows() const {
    int used_rows = 0;
    for (int first = 0; first < params_.experts; first += kThreads) {
      const int expert = first + threadIdx.x;
      const PrefixSum slots = expert < params_.experts ? slots_of(expert) : PrefixSum{};
      const PrefixSum rows = prefix_sum<kThreads>(slots.total);
      if (expert < params_.experts) {
        const int offset = used_rows + rows.before;
        if (blockIdx.x == 0) {
          params_.offsets[expert] = offset;
        }
        allot_to_warps(expert, offset + slots.before);
      }
      used_rows += rows.total;
    }
    return used_rows;
  }

  static __device__ void allot_to_warps(int expert, int row) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const int count = table()[warp][expert];
      table()[warp][expert] = row;
      row += count;
    }
  }

  /// The whole warp takes part, with neighbouring slots.
  __device__ void place_slot(u32 slot) const {
    const int expert = expert_of(slot);
    const u32 earlier_lanes = (1U << lane_index()) - 1;
    const int earlier_alike = __popc(__match_any_sync(kWholeWarp, expert) & earlier_lanes);
    const int row = expert == kUnused ? -1 : own_[expert] + earlier_alike;
    __syncwarp();
    if (slot < end_slot()) {
      params_.slot_rows[slot] = row;
    }
    if (expert != kUnused) {
      params_.row_tokens[row] = slot / params_.slots;
      params_.row_experts[row] = expert;
      atomicAdd(&own_[expert], 1);
    }
    __syncwarp();
  }

  __device__ void finish_rows(int used_rows) const {
    const u32 thread = blockIdx.x * kThreads + threadIdx.x;
    if (thread == 0) {
      params_.offsets[params_.experts] = used_rows;
    }
    const u32 rows = params_.tokens * params_.slots;
#pragma unroll 1
    for (u32 row = used_rows + thread; row < rows; row += params_.blocks * kThreads) {
      params_.row_tokens[row] = 0;
      params_.row_experts[row] = 0;
    }
  }

  const RouteParams& params_;
  int* own_;
  int first_token_;
  int end_token_;
};

/// `Config::Score` is `Absent` if the caller has chosen the experts.
template <class Config>
struct RouteTokens {
  using Params = RouteParams;
  static constexpr int kThreads = Config::kWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const SlotSorter<Config> sorter(params);
    const int line_start = threadIdx.x * kWarpSize;
    if (params.router.selection_bias != nullptr && line_start < params.experts) {
      prefetch_to_l2(params.router.selection_bias + line_start);
    }
    wait_for_previous_kernel();

    if constexpr (kPresent<typename Config::Score>) {
#pragma unroll 1
      for (int token = sorter.first_token(); token < sorter.end_token(); ++token) {
        TokenRouter<Config>(params, token).run();
      }
    }
    sorter.count();
    if (params.blocks == 1) {
      sorter.place();
    } else {
      sorter.publish_counts();
    }
  }
};

/// A block takes an expert, and a thread its count in one block of the sort.
template <class Config>
struct SumCounts {
  using Params = RouteParams;
  static constexpr int kThreads = Params::kMaxBlocks;
  static constexpr int kBlocksPerSm = 4;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    i32* const counts = params.block_counts + blockIdx.x * params.blocks;
    const bool exists = threadIdx.x < params.blocks;
    const PrefixSum sum = prefix_sum<kThreads>(exists ? counts[threadIdx.x] : 0);
    if (exists) {
      counts[threadIdx.x] = sum.before;
    }
    if (threadIdx.x == 0) {
      params.totals[blockIdx.x] = sum.total;
    }
  }
};

template <class Config>
struct PlaceSlots {
  using Params = RouteParams;
  static constexpr int kThreads = Config::kWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 2;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const SlotSorter<Config> sorter(params);
    wait_for_previous_kernel();
    sorter.count();
    sorter.place();
  }
};

}  // namespace narrowgauge::device
