#pragma once

#include "mma_loop.cuh"
#include "producers.cuh"
#include "split_epilogue.cuh"
#include "tile_epilogue.cuh"
#include "tile_schedule.cuh"
#include "wgmma_loop.cuh"

namespace narrowgauge::device {

/// The product for many rows. Unless `kTokenRows`, it computes the transpose, so that weights are
/// the operand that may come from registers and tokens the one whose width is free.
///
/// Producers fill a ring; consumers multiply and store. With enough tiles, blocks are persistent
/// and take them whole. With `kSplit`, a cluster has one tile and shares out its K. On Hopper that
/// is TMA and `wgmma`; `kPortable` does the same with what sm_80 has. With `kSharers`, a cluster's
/// tiles lie side by side, and each block fetches a part of their tokens for all.
///
/// With `kExperts` only the schedule differs, and with `kGathers` the producers.
template <class Config>
class TiledMatmul {
  static constexpr bool kPortable = Config::kPortable != 0;

  using Team = Consumers<Config>;
  using Peers = typename Team::Peers;
  using Schedule = Select<Config::kExperts != 0, ExpertSchedule<Config>, DenseSchedule<Config>>;
  using Producer =
      Select<kPortable || Config::kGathers, PiecewiseProducer<Config>, BulkProducer<Config>>;
  using Loop = Select<kPortable, MmaLoop<Config>, WgmmaLoop<Config>>;
  using Finish = Select<Config::kSplit != 0, SplitEpilogue<Config>, TileEpilogue<Config>>;

 public:
  using Params = TiledMatmulParams;
  /// The producers are a whole warp group, because only a group can give up its registers.
  static constexpr int kThreads = Team::kThreads + kGroupWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    typename Stages<Config>::template Cursor<>().initialize(Producer::kArrivals, Team::kSliceWarps);
    if constexpr (Config::kSharers > 1) {
      Cluster::synchronize();
    }
    Schedule::prepare(params);

    const int warp = warp_index();
    if (warp >= Team::kWarps) {
      if constexpr (kTradesRegisters) {
        shrink_registers_to<kProducerRegisters>();
      }
      Producer::run(params, warp - Team::kWarps, [&](auto work) { for_each_job(params, work); });
    } else {
      if constexpr (kTradesRegisters) {
        grow_registers_to<kConsumerRegisters>();
      }
      consume(params, Team(warp));
      if constexpr (Config::kSharers > 1) {
        Cluster::outlast();
      }
    }
  }

 private:
  static constexpr int kConsumerGroups = Team::kWarps / kGroupWarps;
  static constexpr bool kTradesRegisters = !kPortable && kConsumerGroups > 1;
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters + (kLaunchRegisters - Producer::kRegisters) / kConsumerGroups) / 8 * 8;
  static constexpr int kProducerRegisters =
      kLaunchRegisters - (kConsumerRegisters - kLaunchRegisters) * kConsumerGroups;

  template <class Work>
  static __device__ void for_each_job(const Params& params, Work work) {
    Schedule schedule(params);
    if constexpr (Config::kSplit) {
      if (schedule.advance(Peers::index())) {
        work(own_part_of(schedule.job()));
      }
    } else {
      const u32 first = blockIdx.x / Config::kSharers;
      const u32 stride = gridDim.x / Config::kSharers;
#pragma unroll 1
      for (bool more = schedule.advance(first); more; more = schedule.advance(stride)) {
        work(schedule.job());
      }
    }
  }

  static __device__ Job own_part_of(Job job) {
    const int end = job.blocks * (Peers::rank() + 1) / Peers::size();
    job.first_block = job.blocks * Peers::rank() / Peers::size();
    job.blocks = end - job.first_block;
    return job;
  }

  static __device__ void consume(const Params& params, Team team) {
    Loop loop(team);
    for_each_job(params, [&](Job job) {
      wait_for_previous_kernel();
      const EpilogueParams outputs = epilogue_of<Config>(params.matmul, job.expert);
      Finish epilogue(outputs, job.corner, team);
      typename Team::Sums sums;
      loop.run(sums, ceil_div(job.blocks - team.slice, Config::kSlices));
      Team::Layout::arrange(sums);
      epilogue.store(sums);
      // Lets the compiler keep the main loop's addresses in uniform registers.
      __syncwarp();
    });
  }
};

}  // namespace narrowgauge::device
