#pragma once

#include "epilogue.cuh"
#include "stages.cuh"

namespace narrowgauge::device {

/// The epilogue of a tile whose K was shared out, among a block's slices and a cluster's blocks.
/// Every part goes to its own block's shared memory, over the drained ring. The blocks then divide
/// the tokens between them and add up the parts, always in the same order.
template <class Config>
class SplitEpilogue {
  using Team = Consumers<Config>;
  using Layout = typename Team::Layout;
  using Peers = typename Team::Peers;
  using Total = Accumulator<typename Config::Operand>;
  using Pair = Vector<Total, 2>;

  static constexpr int kTokens = Config::kTokens;
  static constexpr int kPairs = Team::kTileChannels / 2;
  /// Two more pairs in a row spread a warp's stores over the banks.
  using Parts = Pair[Config::kSlices][kTokens][kPairs + 2];

  static constexpr int kTokensAtOnce = Team::kThreads / kPairs;
  static constexpr int kBatch = 4;

 public:
  __device__ SplitEpilogue(const EpilogueParams& params, TileCorner corner, Team team)
      : params_(params),
        corner_(corner),
        team_(team),
        epilogue_(params, corner.channel + 2 * own_pair()) {}

  __device__ void store(const typename Team::Sums& sums) const {
    static_assert(sizeof(Parts) <= Stages<Config>::kBytes);
    synchronize_first<Team::kThreads>();
    deposit(sums, team_);
    Peers::synchronize();

    const int tokens = min(kTokens, params_.tokens - corner_.token);
    const int stride = kTokensAtOnce * Peers::size();
    const int start = Peers::rank() * kTokensAtOnce + threadIdx.x / kPairs;
    for (int first = start; first < tokens; first += kBatch * stride) {
      finish_batch(first, stride, tokens);
    }
    // The other blocks may still be reading this one's parts.
    Peers::outlast();
  }

 private:
  static __device__ int own_pair() { return threadIdx.x % kPairs; }
  static __device__ Parts& parts() { return *reinterpret_cast<Parts*>(dynamic_shared_memory()); }

  static __device__ void deposit(const typename Team::Sums& sums, Team team) {
#pragma unroll
    for (int pair = 0; pair < Layout::kOwnPairs; ++pair) {
#pragma unroll
      for (int own = 0; own < Layout::kOwnTokens; ++own) {
        parts()[team.slice][team.token(own)][team.channel(pair) / 2] = Layout::at(sums, pair, own);
      }
    }
  }

  /// All of a batch's loads are under way before its first store.
  __device__ void finish_batch(int first, int stride, int tokens) const {
    const auto row_of = [&](int i) { return min(first + i * stride, tokens - 1); };
    OutputPair addends[kBatch];
    TokenTerms terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i * stride < tokens;
      addends[i] = epilogue_.addend(exists ? corner_.token + row_of(i) : params_.tokens);
      terms[i] = load_token_terms<Config>(params_, corner_.token + row_of(i));
    }

    Pair totals[kBatch] = {};
#pragma unroll 2
    for (int rank = 0; rank < Peers::size(); ++rank) {
      const Parts& theirs = Peers::in_block(rank, parts());
#pragma unroll
      for (int i = 0; i < kBatch * Config::kSlices; ++i) {
        if (first + i % kBatch * stride < tokens) {
          const Pair part = theirs[i / kBatch][row_of(i % kBatch)][own_pair()];
          totals[i % kBatch] = {totals[i % kBatch][0] + part[0], totals[i % kBatch][1] + part[1]};
        }
      }
    }

#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * stride < tokens) {
        epilogue_.finish(corner_.token + row_of(i), totals[i], terms[i], addends[i]);
      }
    }
  }

  const EpilogueParams& params_;
  TileCorner corner_;
  Team team_;
  Epilogue<Config> epilogue_;
};

}  // namespace narrowgauge::device
