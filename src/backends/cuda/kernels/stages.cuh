#pragma once

#include "consumers.cuh"
#include "expert_views.cuh"
#include "stage_shape.h"
#include "weight_format.cuh"

// How the tiled matmul divides its work and its shared memory.
namespace narrowgauge::device {

struct TileCorner {
  int channel;
  int token;
};

/// A thread block's work on one tile: `blocks` along K, from `first_block`.
struct Job {
  TileCorner corner;
  Expert expert = {};
  int first_block = 0;
  int blocks;
};

/// The ring. Each stage holds one block along K: the tile's activations as boxes of swizzled lines,
/// its weights, and perhaps a scale for each token.
template <class Config>
struct Stages {
  using Format = WeightFormat<Config>;

  static constexpr StageShape shape() {
    return {.weights = Format::tile(),
            .operand_bytes = sizeof(typename Format::Operand),
            .tokens = Config::kTokens,
            .groups = Consumers<Config>::kTilePanels / Config::kPanels,
            .panels = Config::kPanels,
            .token_rows = Config::kTokenRows != 0,
            .token_scales = Format::kTokenGroups};
  }

  static constexpr int kActivationBytes = shape().activation_bytes();
  static constexpr int kBoxBytes = Config::kTokens * kLineBytes;
  static constexpr int kBoxes = kActivationBytes / kBoxBytes;
  static constexpr int kPanelBytes = shape().panel_bytes();
  static constexpr int kWeightBytes = shape().weight_bytes();
  static constexpr int kTokenScaleBytes = shape().token_scale_bytes();
  static constexpr int kBlockScaleBytes = shape().block_scale_bytes();
  static constexpr int kScaleBytes = shape().scale_bytes();
  static constexpr int kBytes = Config::kStages * shape().bytes();
  static constexpr int kRingBytes = kBytes + Config::kStages * kStageBarrierBytes;

  /// Of a row's `piece`-th 16 bytes.
  static __device__ int activation_offset(u32 row, u32 piece) {
    return piece / 8 * kBoxBytes + row * kLineBytes + ((piece ^ row) % 8) * 16;
  }

  struct Stage {
    u8* memory;
    int index;

    __device__ u8* activations() const { return memory + index * kActivationBytes; }

    __device__ u8* weights(int panel) const {
      return memory + Config::kStages * kActivationBytes + index * kWeightBytes +
             panel * kPanelBytes;
    }

    __device__ float* token_scales() const { return reinterpret_cast<float*>(scales()); }

    __device__ float token_scale(int row) const {
      return Format::kTokenGroups ? token_scales()[row] : 1.0F;
    }

    __device__ u8* block_scales(int first_panel) const {
      return scales() + kTokenScaleBytes + first_panel / Config::kPanels * sizeof(Words);
    }

    __device__ u8* scales() const {
      return memory + Config::kStages * (kActivationBytes + kWeightBytes) + index * kScaleBytes;
    }
  };

  /// A thread's way through every `kStride`-th stage.
  template <int kStride = 1>
  class Cursor : public Ring<Config::kStages, kStride, Config::kSharers> {
   public:
    __device__ explicit Cursor(u8* memory = dynamic_shared_memory(), int first_stage = 0)
        : Ring<Config::kStages, kStride, Config::kSharers>(shared_address(memory + kBytes),
                                                           first_stage),
          memory_(memory) {}

    __device__ Stage stage() const { return {memory_, this->index()}; }

   private:
    u8* memory_;
  };

  using ConsumerCursor = Cursor<Config::kSlices>;

  /// The assembler would otherwise work out the address anew for every stage, from a slow special
  /// register, while the tensor cores wait.
  static __device__ ConsumerCursor start_consuming(int slice) {
    const u32 address = __shfl_sync(kWholeWarp, shared_address(dynamic_shared_memory()), 0);
    return ConsumerCursor(static_cast<u8*>(__cvta_shared_to_generic(address)), slice);
  }
};

template <class Config>
using Stage = typename Stages<Config>::Stage;

}  // namespace narrowgauge::device
