#include <atomic>

#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/limbs.h"

// With few rows the product is bound by memory. Each thread streams through whole panels, once, and
// decodes them in registers.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

constexpr int kFewRows = 4;

/// A core reads faster from two places at once than from one, so a task takes a panel from each
/// half of the weight.
constexpr std::int64_t kStreams = 2;

/// One strip of one block of the weight.
template <class Decoder>
struct BlockStrip {
  static constexpr std::int64_t kBlockBytes =
      Decoder::Block::kWords / Decoder::kParts * kStepBytes<Decoder>;

  const std::byte* block;
  std::int64_t strip;

  [[nodiscard]] const std::byte* cells() const {
    return block + strip * kStripLanes * Decoder::kCellBytes;
  }

  /// Prefetches one of `parts` equal parts of this strip's share of the stream.
  HWY_INLINE void prefetch_part(std::int64_t part, std::int64_t parts) const {
    const std::int64_t bytes = kBlockBytes / kPanelStrips / parts;
    prefetch(block, kPrefetchDistance + (strip * parts + part) * bytes, bytes);
  }
};

/// Adds the products of a `BlockStrip` to the sums of every row.
template <class Decoder>
struct BlockProduct {
  using Block = typename Decoder::Block;
  using Word = typename Block::Word;

  template <int kRows>
  static HWY_INLINE void add(const Block* blocks, BlockStrip<Decoder> weights, Word* sums) {
    // A single row has too few sums to hide the latency of an addition, so it keeps two sets.
    constexpr int kSets = kRows == 1 ? 2 : 1;
    constexpr int kBatchWords = 4;
    constexpr std::int64_t kBatches = Block::kWords / kBatchWords;
    std::array<Tile<Word, kRows>, kSets> tiles;
    const std::byte* cells = weights.cells();
    for (std::int64_t batch = 0; batch < kBatches; ++batch) {
      weights.prefetch_part(batch, kBatches);
      NARROWGAUGE_UNROLL
      for (int word = 0; word < kBatchWords; ++word) {
        const std::byte* step = cells + word / Decoder::kParts * kStepBytes<Decoder>;
        tiles[word % kSets].add(&blocks->words[batch * kBatchWords + word],
                                Activations<Block>::kChunkWords,
                                Decoder::decode(step, word % Decoder::kParts));
      }
      cells += kBatchWords / Decoder::kParts * kStepBytes<Decoder>;
    }
    NARROWGAUGE_UNROLL
    for (int index = 0; index < kSets * kRows; ++index) {
      add_to(sums + index / kSets * kPanelChannels, tiles[index % kSets][index / kSets]);
    }
  }
};

/// Converting each 4-bit weight to a float would be slower than reading it.
template <>
struct BlockProduct<Int4Decoder> {
  using Block = LimbBlock;
  using Word = float;

  template <int kRows>
  static HWY_INLINE void add(const Block* blocks, BlockStrip<Int4Decoder> weights, Word* sums) {
    for (std::int64_t row = 0; row < kRows; ++row) {
      const Block& block = blocks[row * Activations<Block>::kChunkBlocks];
      const Strip<float> units = block.times(weights.cells(), [&](int step) {
        if (row == 0) {
          weights.prefetch_part(step, Block::kSteps);
        }
      });
      float* row_sums = sums + row * kPanelChannels;
      store_strip(multiply_add(units, splat_strip(block.unit), load_strip(row_sums)), row_sums);
    }
  }
};

template <class Decoder>
class StreamedProduct {
 public:
  using Block = typename BlockProduct<Decoder>::Block;
  using Word = typename Block::Word;

  StreamedProduct(const Matmul::Problem& problem, const Matmul::Operands& operands,
                  const Execution& execution)
      : panels_(problem.weight),
        has_group_scales_(problem.weight.has_group_scales()),
        weight_(operands.weight),
        activations_(problem, operands.input.values, execution),
        finisher_(problem, operands) {}

  [[nodiscard]] std::int64_t tasks() const { return ceil_div(panels_.count, kStreams); }

  template <int kRows>
  HWY_NOINLINE void run(std::int64_t task) const {
    const std::int64_t streams = ceil_div(panels_.count - task, tasks());
    Sums<kRows> totals;
    Sums<kRows> sums = {};
    for (auto& panel : totals) {
      for (int row = 0; row < kRows; ++row) {
        panel[row].channels.fill(activations_.start(row));
      }
    }
    const std::int64_t stream_bytes = tasks() * panels_.panel_bytes;
    for (std::int64_t group = 0; group < panels_.groups; ++group) {
      const std::byte* scales = weight_ + panels_.scales_at(task, group);
      const std::byte* cells = scales + panels_.scales_bytes;
      const std::int64_t end = panels_.group_end(group);
      for (std::int64_t block = group * panels_.group_blocks; block < end; ++block) {
        const Block* blocks = &activations_.block(0, block);
        for (std::int64_t stream = 0; stream < streams; ++stream) {
          add_block<kRows>(blocks, cells + stream * stream_bytes, sums[stream][0].channels.data());
        }
        cells += BlockStrip<Decoder>::kBlockBytes;
      }
      for (std::int64_t stream = 0; stream < streams; ++stream) {
        prefetch(cells + stream * stream_bytes, kPrefetchDistance, panels_.scales_bytes);
        for (int row = 0; row < kRows; ++row) {
          close_group(sums[stream][row], scales + stream * stream_bytes, totals[stream][row]);
        }
      }
    }
    for (std::int64_t stream = 0; stream < streams; ++stream) {
      finisher_.finish<Word>(totals[stream], 0, task + stream * tasks());
    }
  }

 private:
  template <int kRows>
  using Sums = std::array<std::array<PanelSums<Word>, kRows>, kStreams>;

  template <int kRows>
  static HWY_INLINE void add_block(const Block* blocks, const std::byte* cells, Word* sums) {
    for (std::int64_t strip = 0; strip < kPanelStrips; ++strip) {
      // Keeps the compiler from saving broadcast activations on the stack for the next strip, which
      // costs more than broadcasting them again.
      std::atomic_signal_fence(std::memory_order_seq_cst);
      BlockProduct<Decoder>::template add<kRows>(blocks, {cells, strip},
                                                 sums + strip * kStripLanes);
    }
  }

  /// Moves a group's sums into the totals, and leaves zeros.
  HWY_INLINE void close_group(PanelSums<Word>& sums, const std::byte* scales,
                              PanelSums<Word>& totals) const {
    for (std::int64_t lane = 0; lane < kPanelChannels; lane += kLanes) {
      Vector<Word> sum = load(&sums.channels[lane]);
      if constexpr (std::is_same_v<Word, float>) {
        if (has_group_scales_) {
          sum *= load_as(panels_.scale_type, scales + lane * element_bytes(panels_.scale_type));
        }
      }
      store(load(&totals.channels[lane]) + sum, &totals.channels[lane]);
      store(splat(Word{0}), &sums.channels[lane]);
    }
  }

  Panels panels_;
  bool has_group_scales_;
  const std::byte* weight_;
  Activations<Block> activations_;
  Finisher finisher_;
};

class FewRows final : public Kernel<Matmul> {
 public:
  [[nodiscard]] std::string_view name() const override { return "few_rows"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    if (problem.rows.count > kFewRows) {
      return "takes at most 4 rows";
    }
    return refuse_prologue(problem);
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& /*hardware*/) const override {
    return with_decoder(problem.weight, [&]<class Decoder>(Decoder) {
      return Activations<typename StreamedProduct<Decoder>::Block>::bytes(problem);
    });
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    with_decoder(problem.weight, [&]<class Decoder>(Decoder) {
      const StreamedProduct<Decoder> product(problem, operands, execution);
      parallel_stream(execution.hardware.processors, product.tasks(), [&](std::int64_t task) {
        with_constant<kFewRows>(problem.rows.count,
                                [&](auto rows) { product.template run<rows>(task); });
      });
    });
  }
};

}  // namespace

const Kernel<Matmul>& matmul_few_rows() {
  static const FewRows kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
