#include "backends/cpu/simd/decoders.h"
#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/simd/kernels.h"

// With many rows the product is bound by arithmetic. A task is a band of rows by a few panels. For
// each chunk of K it decodes one strip of weights at a time, which stays in the L1 cache while the
// band's activations pass by from L2.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

constexpr std::int64_t kMaxBandRows = 288;
constexpr std::int64_t kMaxTaskPanels = 4;
static_assert(kMaxBandRows % kTileRows == 0);

struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// One thread's scratch.
template <class Block>
struct Workspace {
  using Word = typename Block::Word;

  std::array<Word, Activations<Block>::kChunkWords * kStripLanes> weights;
  std::array<std::array<PanelSums<Word>, kMaxBandRows>, kMaxTaskPanels> sums;
};

/// The part of a packed weight that a chunk of a panel covers.
struct Chunk {
  std::int64_t panel = 0;
  Range blocks;
};

/// Writes the operands of the strip that starts at `lane`, with their group scales applied.
template <class Decoder>
void decode_strip(const WeightSpec& spec, const Panels& panels, const std::byte* weight,
                  const Chunk& chunk, std::int64_t lane, typename Decoder::Block::Word* operands) {
  constexpr std::int64_t kSteps = Decoder::Block::kWords / Decoder::kParts;
  const std::int64_t end = chunk.blocks.first + chunk.blocks.count;
  for (std::int64_t block = chunk.blocks.first; block < end; ++block) {
    [[maybe_unused]] Strip<float> scales = splat_strip(1.0F);
    if (spec.has_group_scales()) {
      const std::byte* stored = weight + panels.scales_at(chunk.panel, block / panels.group_blocks);
      scales = load_strip_as(panels.scale_type, stored + lane * element_bytes(panels.scale_type));
    }
    const std::byte* cells = weight + panels.block_at(chunk.panel, block);
    for (std::int64_t step = 0; step < kSteps; ++step) {
      const std::byte* strip_cells =
          cells + step * kStepBytes<Decoder> + lane * Decoder::kCellBytes;
      NARROWGAUGE_UNROLL
      for (int part = 0; part < Decoder::kParts; ++part) {
        auto strip = Decoder::decode(strip_cells, part);
        if constexpr (std::is_same_v<typename Decoder::Block, FloatBlock>) {
          strip = {strip[0] * scales[0], strip[1] * scales[1]};
        }
        store_strip(strip, operands);
        operands += kStripLanes;
      }
    }
  }
}

template <class Block>
class BlockedProduct {
 public:
  using Word = typename Block::Word;
  using Decode = void (*)(const WeightSpec&, const Panels&, const std::byte*, const Chunk&,
                          std::int64_t, Word*);

  [[nodiscard]] static std::int64_t scratch_bytes(const Matmul::Problem& problem, int threads) {
    return Activations<Block>::bytes(problem) + threads * std::int64_t{sizeof(Workspace<Block>)};
  }

  BlockedProduct(const Matmul::Problem& problem, const Matmul::Operands& operands,
                 const Execution& execution, Decode decode)
      : problem_(problem),
        panels_(problem.weight),
        weight_(operands.weight),
        decode_(decode),
        activations_(problem, operands.input.values, execution),
        finisher_(problem, operands),
        workspaces_(reinterpret_cast<Workspace<Block>*>(execution.scratch +
                                                        Activations<Block>::bytes(problem))) {}

  void run(int threads) const {
    const std::int64_t rows = problem_.rows.count;
    const std::int64_t band_rows =
        round_up(ceil_div(rows, ceil_div(rows, kMaxBandRows)), kTileRows);
    const std::int64_t bands = ceil_div(rows, band_rows);
    // Narrower tasks if there would be too few to keep the threads evenly busy.
    constexpr std::int64_t kTasksPerThread = 8;
    const std::int64_t task_panels = std::clamp<std::int64_t>(
        bands * panels_.count / (kTasksPerThread * threads), 1, kMaxTaskPanels);
    const std::int64_t band_tasks = ceil_div(panels_.count, task_panels);

    parallel_for(threads, bands * band_tasks, [&](std::int64_t task, int thread) {
      const std::int64_t row = task / band_tasks * band_rows;
      const std::int64_t panel = task % band_tasks * task_panels;
      run_task({row, std::min(band_rows, rows - row)},
               {panel, std::min(task_panels, panels_.count - panel)}, workspaces_[thread]);
    });
  }

 private:
  static constexpr std::int64_t kChunkBlocks = Activations<Block>::kChunkBlocks;

  void run_task(Range rows, Range panels, Workspace<Block>& workspace) const {
    for (std::int64_t panel = 0; panel < panels.count; ++panel) {
      for (std::int64_t row = 0; row < rows.count; ++row) {
        workspace.sums[panel][row].channels.fill(activations_.start(rows.first + row));
      }
    }
    for (std::int64_t block = 0; block < panels_.blocks; block += kChunkBlocks) {
      const Range blocks = {block, std::min(kChunkBlocks, panels_.blocks - block)};
      for (std::int64_t panel = 0; panel < panels.count; ++panel) {
        const Chunk chunk = {panels.first + panel, blocks};
        for (std::int64_t lane = 0; lane < kPanelChannels; lane += kStripLanes) {
          decode_(problem_.weight, panels_, weight_, chunk, lane, workspace.weights.data());
          add_strip(rows, blocks, workspace.weights.data(),
                    &workspace.sums[panel][0].channels[lane]);
        }
      }
    }
    for (std::int64_t panel = 0; panel < panels.count; ++panel) {
      const auto sums = std::span(workspace.sums[panel]).first(rows.count);
      finisher_.finish<Word>(sums, rows.first, panels.first + panel);
    }
  }

  HWY_NOINLINE void add_strip(Range rows, Range blocks, const Word* weights, Word* sums) const {
    const StripProduct<Word> product = {
        .rows = rows.count,
        .steps = blocks.count * Block::kWords,
        .left = activations_.block(rows.first, blocks.first).words.data(),
        .left_row_stride = Activations<Block>::kChunkWords,
        .right = weights};
    multiply(product, [&](std::int64_t row, const Strip<Word>& strip) {
      add_to(sums + row * kPanelChannels, strip);
    });
  }

  const Matmul::Problem& problem_;
  Panels panels_;
  const std::byte* weight_;
  Decode decode_;
  Activations<Block> activations_;
  Finisher finisher_;
  Workspace<Block>* workspaces_;
};

class ManyRows final : public Kernel<Matmul> {
 public:
  [[nodiscard]] std::string_view name() const override { return "many_rows"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    return refuse_prologue(problem);
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    return with_decoder(problem.weight, [&]<class Decoder>(Decoder) {
      return BlockedProduct<typename Decoder::Block>::scratch_bytes(problem, hardware.processors);
    });
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    with_decoder(problem.weight, [&]<class Decoder>(Decoder) {
      using Product = BlockedProduct<typename Decoder::Block>;
      Product(problem, operands, execution, decode_strip<Decoder>)
          .run(execution.hardware.processors);
    });
  }
};

}  // namespace

const Kernel<Matmul>& matmul_many_rows() {
  static const ManyRows kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
