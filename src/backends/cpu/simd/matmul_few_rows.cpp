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

constexpr std::int64_t kPanelVectors = kPanelChannels / kLanes;

template <class Word>
using PanelVectors = std::array<Vector<Word>, kPanelVectors>;

/// One strip of one block of the weight.
template <class Decoder>
struct BlockStrip {
  static constexpr std::int64_t kBlockBytes =
      Decoder::Block::kWords / Decoder::kParts * kStepBytes<Decoder>;

  const std::byte* block;
  std::int64_t strip;

  [[nodiscard]] std::int64_t lane() const { return strip * kStripLanes; }
  [[nodiscard]] const std::byte* cells() const { return block + lane() * Decoder::kCellBytes; }

  /// Prefetches one of `parts` equal parts of this strip's share of the stream.
  HWY_INLINE void prefetch_part(std::int64_t part, std::int64_t parts) const {
    const std::int64_t bytes = kBlockBytes / kPanelStrips / parts;
    prefetch(block, kPrefetchDistance + (strip * parts + part) * bytes, bytes);
  }
};

/// The sums of one panel over a span: consecutive blocks within one group and one chunk. `span`
/// points to the first row's activations.
template <class Decoder, int kRows>
class SpanSums {
 public:
  using Block = typename Decoder::Block;
  using Word = typename Block::Word;

  HWY_INLINE void add(const Block* span, std::int64_t block, BlockStrip<Decoder> weights) {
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
        tiles[word % kSets].add(&span[block].words[batch * kBatchWords + word],
                                Activations<Block>::kChunkWords,
                                Decoder::decode(step, word % Decoder::kParts));
      }
      cells += kBatchWords / Decoder::kParts * kStepBytes<Decoder>;
    }
    NARROWGAUGE_UNROLL
    for (int index = 0; index < kSets * kRows; ++index) {
      add_to(&sums_[index / kSets].channels[weights.lane()], tiles[index % kSets][index / kSets]);
    }
  }

  /// One row's sums, after which they are ready for the next span.
  HWY_INLINE PanelVectors<Word> take(std::span<const Block> /*span*/, int row) {
    PanelVectors<Word> taken;
    NARROWGAUGE_UNROLL
    for (std::int64_t index = 0; index < kPanelVectors; ++index) {
      taken[index] = load(&sums_[row].channels[index * kLanes]);
      store(splat(Word{0}), &sums_[row].channels[index * kLanes]);
    }
    return taken;
  }

 private:
  std::array<PanelSums<Word>, kRows> sums_ = {};
};

/// Converting each 4-bit weight to a float would be slower than reading it. Even the blocks' sums
/// stay integers until the span ends, which keeps a long chain of latencies out of the inner loop.
template <int kRows>
class SpanSums<Int4Decoder, kRows> {
 public:
  using Block = LimbBlock;

  HWY_INLINE void add(const Block* span, std::int64_t block, BlockStrip<Int4Decoder> weights) {
    for (std::int64_t row = 0; row < kRows; ++row) {
      const auto prefetch_step = [&](int step) {
        if (row == 0) {
          weights.prefetch_part(step, Block::kSteps);
        }
      };
      store_strip(span[row * kChunkBlocks + block].times(weights.cells(), prefetch_step),
                  &units_[row][block].channels[weights.lane()]);
    }
  }

  HWY_INLINE PanelVectors<float> take(std::span<const Block> span, int row) const {
    PanelVectors<float> sums = {};
    for (std::int64_t block = 0; block < std::ssize(span); ++block) {
      const Floats unit = splat(span.data()[row * kChunkBlocks + block].unit);
      NARROWGAUGE_UNROLL
      for (std::int64_t index = 0; index < kPanelVectors; ++index) {
        const Ints units = load(&units_[row][block].channels[index * kLanes]);
        sums[index] = hn::MulAdd(hn::ConvertTo(kF32, units), unit, sums[index]);
      }
    }
    return sums;
  }

 private:
  static constexpr std::int64_t kChunkBlocks = Activations<Block>::kChunkBlocks;

  std::array<std::array<PanelSums<std::int32_t>, kChunkBlocks>, kRows> units_;
};

template <class Decoder>
class StreamedProduct {
 public:
  using Block = typename SpanSums<Decoder, 1>::Block;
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
    std::array<PanelStream<kRows>, kStreams> storage;
    const auto streams = std::span(storage).first(ceil_div(panels_.count - task, tasks()));
    for (std::int64_t index = 0; index < std::ssize(streams); ++index) {
      PanelStream<kRows>& stream = streams[index];
      stream.panel = task + index * tasks();
      stream.cells = weight_ + panels_.scales_at(stream.panel, 0);
      for (int row = 0; row < kRows; ++row) {
        stream.totals[row].channels.fill(activations_.start(row));
      }
    }
    for (std::int64_t group = 0; group < panels_.groups; ++group) {
      add_group<kRows>(group, streams);
    }
    for (const PanelStream<kRows>& stream : streams) {
      finisher_.finish<Word>(stream.totals, 0, stream.panel);
    }
  }

 private:
  /// A task's way through one panel.
  template <int kRows>
  struct PanelStream {
    SpanSums<Decoder, kRows> sums;
    std::array<PanelSums<Word>, kRows> totals;
    std::int64_t panel;
    /// Of the current group.
    const std::byte* scales;
    /// What is read next.
    const std::byte* cells;
  };

  template <int kRows>
  HWY_INLINE void add_group(std::int64_t group, std::span<PanelStream<kRows>> streams) const {
    for (PanelStream<kRows>& stream : streams) {
      prefetch(stream.cells, kPrefetchDistance, panels_.scales_bytes);
      stream.scales = stream.cells;
      stream.cells += panels_.scales_bytes;
    }
    const std::int64_t end = panels_.group_end(group);
    for (std::int64_t first = group * panels_.group_blocks; first < end;) {
      const std::int64_t chunk_end = round_up(first + 1, Activations<Block>::kChunkBlocks);
      const std::span<const Block> span(&activations_.block(0, first),
                                        std::min(end, chunk_end) - first);
      for (std::int64_t block = 0; block < std::ssize(span); ++block) {
        for (PanelStream<kRows>& stream : streams) {
          add_block(span.data(), block, stream);
        }
      }
      for (PanelStream<kRows>& stream : streams) {
        close_span(span, stream);
      }
      first += std::ssize(span);
    }
  }

  template <int kRows>
  static HWY_INLINE void add_block(const Block* span, std::int64_t block,
                                   PanelStream<kRows>& stream) {
    const std::byte* cells = stream.cells;
    stream.cells += BlockStrip<Decoder>::kBlockBytes;
    for (std::int64_t strip = 0; strip < kPanelStrips; ++strip) {
      // Keeps the compiler from saving broadcast activations on the stack for the next strip, which
      // costs more than broadcasting them again.
      std::atomic_signal_fence(std::memory_order_seq_cst);
      stream.sums.add(span, block, {cells, strip});
    }
  }

  template <int kRows>
  HWY_INLINE void close_span(std::span<const Block> span, PanelStream<kRows>& stream) const {
    for (int row = 0; row < kRows; ++row) {
      PanelVectors<Word> sums = stream.sums.take(span, row);
      NARROWGAUGE_UNROLL
      for (std::int64_t index = 0; index < kPanelVectors; ++index) {
        if constexpr (std::is_same_v<Word, float>) {
          if (has_group_scales_) {
            const std::int64_t offset = index * kLanes * element_bytes(panels_.scale_type);
            sums[index] *= load_as(panels_.scale_type, stream.scales + offset);
          }
        }
        Word* totals = &stream.totals[row].channels[index * kLanes];
        store(load(totals) + sums[index], totals);
      }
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
  [[nodiscard]] std::string_view name() const override { return "cpu.few_rows"; }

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
