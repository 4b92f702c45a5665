#pragma once

#include "async_copy.cuh"
#include "stages.cuh"

// The ways in which the parts of a stage reach shared memory. Each is made for one job, and its
// `copy` starts on one block along K. Bulk copies are one thread's work, and arrive at the stage's
// barrier for themselves. Threads that share out `cp.async` copies arrive after all of them.
namespace narrowgauge::device {

/// Where the panels of a job's weights lie.
template <class Config>
class JobPanels {
 public:
  static constexpr int kCount = Consumers<Config>::kTilePanels;

  __device__ JobPanels(const MatmulParams& params, Job job)
      : weight_(weight_of<Config>(params, job.expert.index)),
        first_(job.corner.channel / kPanelChannels) {}

  /// Past the last panel, that one is read again; the epilogue drops the results.
  __device__ const u8* tile_at(int panel, int block) const {
    const u32 tile = min(first_ + panel, weight_.panels - 1) * weight_.blocks + block;
    return weight_.tiles + u64{tile} * WeightFormat<Config>::kTileBytes;
  }

 private:
  WeightParams weight_;
  int first_;
};

template <class Config>
class BulkWeights {
  using Shared = Stages<Config>;
  using Panels = JobPanels<Config>;

  static constexpr int kPanelBytes =
      Config::kTokenRows ? Shared::kPanelBytes : WeightFormat<Config>::kTileBytes;

 public:
  __device__ BulkWeights(const TiledMatmulParams& params, Job job) : panels_(params.matmul, job) {}

  __device__ void copy(int block, Stage<Config> stage, Barrier filled) const {
    filled.arrive_expecting(Panels::kCount * kPanelBytes + Shared::kBlockScaleBytes);
#pragma unroll
    for (int panel = 0; panel < Panels::kCount; ++panel) {
      const u8* tile = panels_.tile_at(panel, block);
      copy_bulk(shared_address(stage.weights(panel)), tile, kPanelBytes, filled);
    }
    if constexpr (Config::kTokenRows) {
#pragma unroll
      for (int panel = 0; panel < Panels::kCount; panel += Config::kPanels) {
        const u8* scales = panels_.tile_at(panel, block) + kPanelBytes;
        copy_bulk(shared_address(stage.block_scales(panel)), scales, sizeof(Words), filled);
      }
    }
  }

 private:
  Panels panels_;
};

/// A box that hangs over the last row takes the copy engine up to 60% longer, so a shorter one
/// stands in. Behind it a stage keeps what it held, as behind an expert's rows it gets the next
/// expert's. The sums of either are never stored.
template <class Config>
class BulkActivations {
  using Shared = Stages<Config>;

  static constexpr int kOwnRows = Config::kTokens / Config::kSharers;

 public:
  static __device__ void prefetch_maps(const TiledMatmulParams& params) {
    prefetch_tensor_map(params.activations);
    if (!Config::kExperts && params.matmul.epilogue.tokens % kOwnRows != 0) {
      prefetch_tensor_map(params.last_activations);
    }
  }

  __device__ BulkActivations(const TiledMatmulParams& params, Job job)
      : tile_rows_(rows_of(params.matmul, job)),
        map_(tile_rows_ < first_row() + kOwnRows ? params.last_activations : params.activations),
        first_token_(job.corner.token + first_row()) {}

  __device__ void copy(int block, Stage<Config> stage, Barrier filled) const {
    filled.arrive_expecting(tile_rows_ * Shared::kBoxes * kLineBytes);
    if (Config::kSharers > 1 && tile_rows_ <= first_row()) {
      return;
    }
#pragma unroll
    for (int box = 0; box < Shared::kBoxes; ++box) {
      const int column_byte = (block * Shared::kBoxes + box) * kLineBytes;
      const int offset = box * Shared::kBoxBytes + first_row() * kLineBytes;
      copy_box_to_cluster<Config::kSharers>(shared_address(stage.activations()) + offset, map_,
                                            {.row = first_token_, .column_byte = column_byte},
                                            filled);
    }
  }

 private:
  static __device__ int first_row() {
    return sharer_rank<Config>() * kOwnRows;
  }

  static __device__ int rows_of(const MatmulParams& params, Job job) {
    const int tokens_left = params.epilogue.tokens - job.corner.token;
    return Config::kExperts ? Config::kTokens : min(Config::kTokens, tokens_left);
  }

  int tile_rows_;
  const TensorMap& map_;
  int first_token_;
};

/// By a warp group.
template <class Config>
class PiecewiseWeights {
  static constexpr int kTileBytes = WeightFormat<Config>::kTileBytes;

 public:
  __device__ PiecewiseWeights(const TiledMatmulParams& params, Job job)
      : panels_(params.matmul, job) {}

  __device__ void copy(int block, Stage<Config> stage) const {
    const int own = threadIdx.x % kGroupThreads * sizeof(Words);
#pragma unroll
    for (int panel = 0; panel < JobPanels<Config>::kCount; ++panel) {
      const u8* tile = panels_.tile_at(panel, block);
#pragma unroll
      for (int start = 0; start < kTileBytes; start += kGroupThreads * sizeof(Words)) {
        if (start + own < kTileBytes) {
          copy_async(shared_address(stage.weights(panel)) + own + start, tile + own + start);
        }
      }
    }
  }

 private:
  JobPanels<Config> panels_;
};

/// By a warp group, eight threads to a line, from rows that may lie anywhere. Zeros stand in for
/// what lies past the last token or column.
template <class Config>
class PiecewiseActivations {
  using Shared = Stages<Config>;

  static constexpr int kPieceBytes = sizeof(Words);
  static constexpr int kLinePieces = kLineBytes / kPieceBytes;
  static constexpr int kLinesAtOnce = kGroupThreads / kLinePieces;
  static constexpr int kOwnLines = Config::kTokens / kLinesAtOnce;

 public:
  __device__ PiecewiseActivations(const TiledMatmulParams& params, Job job)
      : input_(params.matmul.input) {
    const EpilogueParams tokens = epilogue_of<Config>(params.matmul, job.expert);
    const int first_token = job.corner.token + first_line();
    tokens_left_ = tokens.tokens - first_token;
#pragma unroll
    for (int i = 0; i < kOwnLines; ++i) {
      rows_[i] = input_row<Config>(tokens, first_token + i * kLinesAtOnce);
    }
  }

  __device__ void copy(int block, Stage<Config> stage) {
#pragma unroll
    for (int box = 0; box < Shared::kBoxes; ++box) {
      const int piece = box * kLinePieces + threadIdx.x % kLinePieces;
      const int column_byte = block * Shared::kBoxes * kLineBytes + piece * kPieceBytes;
      const int bytes_left = input_.columns * sizeof(typename Config::Input) - column_byte;
      const u8* column = input_.values + (bytes_left > 0 ? column_byte : 0);
      u8* pieces = stage.activations() + Shared::activation_offset(first_line(), piece);
      if (bytes_left <= 0 || bytes_left >= kPieceBytes) {
        copy_whole(pieces, column, bytes_left > 0 ? tokens_left_ : 0);
      } else {
        copy_partly(pieces, column, bytes_left);
      }
    }
  }

 private:
  static __device__ int first_line() {
    return threadIdx.x % kGroupThreads / kLinePieces;
  }

  __device__ const u8* source(const u8* column, int own) {
    // Keeps the compiler from holding every row's offset, in twice the registers.
    asm volatile("" : "+r"(rows_[own]));
    return column + rows_[own] * input_.row_bytes;
  }

  __device__ void copy_whole(u8* pieces, const u8* column, int tokens_left) {
#pragma unroll
    for (int i = 0; i < kOwnLines; ++i) {
      copy_or_zero_async(shared_address(pieces) + i * kLinesAtOnce * kLineBytes, source(column, i),
                         i * kLinesAtOnce < tokens_left);
    }
  }

  /// `cp.async` would touch all 16 bytes, past the end of the last row.
  __device__ void copy_partly(u8* pieces, const u8* column, int bytes) {
#pragma unroll 1
    for (int byte = 0; byte < kPieceBytes; ++byte) {
#pragma unroll
      for (int i = 0; i < kOwnLines; ++i) {
        pieces[i * kLinesAtOnce * kLineBytes + byte] = byte < bytes ? *source(column + byte, i) : 0;
      }
    }
  }

  const InputParams& input_;
  /// From this thread's first line on.
  int tokens_left_;
  u32 rows_[kOwnLines];
};

/// A block's scale of each token, if there are such, by `kThreads` threads.
template <class Config, int kThreads>
class PiecewiseTokenScales {
  static constexpr int kOwnTokens = ceil_div(Config::kTokens, kThreads);

 public:
  __device__ PiecewiseTokenScales(const TiledMatmulParams& params, Job job) {
    const EpilogueParams tokens = epilogue_of<Config>(params.matmul, job.expert);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const u32 row = input_row<Config>(tokens, job.corner.token + token(i));
      rows_[i] = tokens.token_scales + row * tokens.token_stride;
      // Keeps the compiler from multiplying again for every block.
      asm volatile("" : "+l"(rows_[i]));
    }
  }

  __device__ void copy(int block, Stage<Config> stage) const {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (Config::kTokenGroups && token(i) < Config::kTokens) {
        copy_word_async(shared_address(stage.token_scales() + token(i)), rows_[i] + block);
      }
    }
  }

 private:
  static __device__ int token(int own) {
    return own * kThreads + threadIdx.x % kThreads;
  }

  const float* rows_[kOwnTokens];
};

}  // namespace narrowgauge::device
