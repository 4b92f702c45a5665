#include "backends/cpu/simd/decoders.h"
#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/simd/group_header.h"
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

  [[nodiscard]] std::int64_t end() const { return first + count; }
};

/// How a share is cut into tasks.
struct TaskGrid {
  explicit TaskGrid(const Share& share)
      : band_rows(round_up(ceil_div(share.rows, ceil_div(share.rows, kMaxBandRows)), kTileRows)),
        bands(ceil_div(share.rows, band_rows)) {
    // Narrower tasks if there would be too few to keep the threads evenly busy.
    constexpr std::int64_t kTasksPerThread = 8;
    const std::int64_t panels = share.panels.count;
    task_panels = std::clamp<std::int64_t>(bands * panels / (kTasksPerThread * share.threads), 1,
                                           kMaxTaskPanels);
    band_tasks = ceil_div(panels, task_panels);
  }

  std::int64_t band_rows;
  std::int64_t bands;
  std::int64_t task_panels;
  std::int64_t band_tasks;
};

/// One thread's scratch.
template <class Block>
struct Workspace {
  using Word = typename Block::Word;

  std::array<Word, Activations<Block>::kChunkWords * kStripLanes> weights;
  std::array<std::array<PanelSums<Word>, kMaxBandRows>, kMaxTaskPanels> sums;
};

struct PackedWeight {
  const std::byte* data = nullptr;
  Panels panels;
};

/// One strip of one chunk of a panel.
struct ChunkStrip {
  std::int64_t panel = 0;
  Range blocks;
  std::int64_t lane = 0;
};

/// Writes the operands of `steps` steps, which `decode(cells, part)` gives. Returns their end.
template <class Decoder, class Word, class Decode>
HWY_INLINE Word* write_operands(const std::byte* cells, std::int64_t steps, Word* operands,
                                const Decode& decode) {
  for (std::int64_t step = 0; step < steps; ++step) {
    NARROWGAUGE_UNROLL
    for (int part = 0; part < Decoder::kParts; ++part) {
      store_strip(decode(cells + step * kStepBytes<Decoder>, part), operands);
      operands += kStripLanes;
    }
  }
  return operands;
}

/// Writes a strip's operands, with their zero points and group scales applied.
template <class Decoder>
void decode_strip(const PackedWeight& weight, ChunkStrip where,
                  typename Decoder::Block::Word* operands) {
  const Panels& panels = weight.panels;
  for (std::int64_t block = where.blocks.first; block < where.blocks.end();) {
    const std::int64_t group = block / panels.group_blocks;
    const std::int64_t end = std::min(panels.group_end(group), where.blocks.end());
    const GroupHeader header(panels, weight.data + panels.scales_at(where.panel, group),
                             where.lane);
    const std::byte* first =
        weight.data + panels.block_at(where.panel, block) + where.lane * Decoder::kCellBytes;
    const std::int64_t steps = (end - block) * panels.block_bytes / kStepBytes<Decoder>;
    const auto write = [&](const auto& decode) {
      operands = write_operands<Decoder>(first, steps, operands, decode);
    };

    if constexpr (std::is_same_v<Decoder, IntegerDecoder>) {
      write([](const std::byte* cells, int part) { return Decoder::decode(cells, part); });
    } else if constexpr (std::is_same_v<Decoder, TwoLevelDecoder>) {
      const Decoder decoder(header.scales<std::int32_t>(), header.zeros<std::int32_t>());
      write([&](const std::byte* cells, int part) { return decoder.decode(cells, part); });
    } else {
      const Strip<float> scales = header.scales<float>();
      const auto codes = [](const std::byte* cells, int part) {
        return in_units<Decoder>(Decoder::decode(cells, part));
      };
      if (panels.zero_points == ZeroPoints::none) {
        write([&](const std::byte* cells, int part) { return times(codes(cells, part), scales); });
      } else {
        const Strip<float> zeros = header.zeros<float>();
        const Strip<float> offsets = header.offsets();
        write([&](const std::byte* cells, int part) {
          return multiply_add(minus(codes(cells, part), zeros), scales, offsets);
        });
      }
    }
    block = end;
  }
}

/// Only decoding depends on the format, so formats with the same kind of block share this code.
template <class Block>
class BlockedProduct {
 public:
  using Word = typename Block::Word;
  using Decode = void (*)(const PackedWeight&, ChunkStrip, Word*);

  [[nodiscard]] static ProductLoop::Needs needs(const Matmul::Problem& problem) {
    return {.bytes_per_row = Activations<Block>::bytes_per_row(problem),
            .bytes_per_thread = sizeof(Workspace<Block>)};
  }

  BlockedProduct(const Share& share, Decode decode)
      : share_(share),
        weight_{share.weight(), share.panels},
        decode_(decode),
        activations_(share),
        finisher_(share) {}

  void stage(std::int64_t row) const { activations_.stage(share_, row); }

  [[nodiscard]] std::int64_t tasks() const {
    const TaskGrid grid(share_);
    return grid.bands * grid.band_tasks;
  }

  void run(std::int64_t task, std::byte* workspace) const {
    const TaskGrid grid(share_);
    const std::int64_t row = task / grid.band_tasks * grid.band_rows;
    const std::int64_t panel = task % grid.band_tasks * grid.task_panels;
    run_task({row, std::min(grid.band_rows, share_.rows - row)},
             {panel, std::min(grid.task_panels, share_.panels.count - panel)},
             *reinterpret_cast<Workspace<Block>*>(workspace));
  }

 private:
  static constexpr std::int64_t kChunkColumns = Activations<Block>::kChunkBlocks * Block::kColumns;

  void run_task(Range rows, Range panels, Workspace<Block>& workspace) const {
    for (std::int64_t panel = 0; panel < panels.count; ++panel) {
      for (std::int64_t row = 0; row < rows.count; ++row) {
        workspace.sums[panel][row].channels.fill(activations_.starts()[rows.first + row]);
      }
    }
    const Panels& layout = weight_.panels;
    const std::int64_t chunk_blocks = kChunkColumns / layout.block_columns;
    for (std::int64_t block = 0; block < layout.blocks; block += chunk_blocks) {
      const Range blocks = {block, std::min(chunk_blocks, layout.blocks - block)};
      for (std::int64_t panel = panels.first; panel < panels.end(); ++panel) {
        const std::int64_t next_chunk = panel + 1 < panels.end()
                                            ? layout.block_at(panel + 1, block)
                                            : layout.block_at(panels.first, blocks.end());
        PanelSums<Word>& sums = workspace.sums[panel - panels.first].front();
        for (std::int64_t lane = 0; lane < kPanelChannels; lane += kStripLanes) {
          const ChunkStrip strip = {.panel = panel, .blocks = blocks, .lane = lane};
          decode_(weight_, strip, workspace.weights.data());
          add_strip(rows, strip, workspace.weights.data(), next_chunk, &sums.channels[lane]);
        }
      }
    }
    for (std::int64_t panel = 0; panel < panels.count; ++panel) {
      const auto sums = std::span(workspace.sums[panel]).first(rows.count);
      finisher_.finish<Word>(sums, rows.first, panels.first + panel);
    }
  }

  /// Meanwhile, it prefetches this strip's share of the weights at offset `next_chunk`.
  HWY_NOINLINE void add_strip(Range rows, const ChunkStrip& strip, const Word* weights,
                              std::int64_t next_chunk, Word* sums) const {
    const std::int64_t columns = weight_.panels.block_columns;
    const StripProduct<Word> product = {
        .rows = rows.count,
        .steps = strip.blocks.count * columns * Block::kWords / Block::kColumns,
        .left = activations_.block(rows.first, strip.blocks.first * columns / Block::kColumns)
                    .words.data(),
        .left_row_stride = Activations<Block>::kChunkWords,
        .right = weights};
    const std::int64_t share = strip.blocks.count * weight_.panels.block_bytes / kPanelStrips;
    const std::int64_t pace = ceil_div(share, product.steps * ceil_div(rows.count, kTileRows));
    const std::byte* weight = weight_.data;
    std::int64_t ahead = next_chunk + strip.lane / kStripLanes * share;
    multiply(
        product,
        [&](std::int64_t row, const Strip<Word>& values) {
          add_to(sums + row * kPanelChannels, values);
        },
        [&] {
          prefetch(weight, ahead, 1);
          ahead += pace;
        });
  }

  const Share& share_;
  PackedWeight weight_;
  Decode decode_;
  Activations<Block> activations_;
  Finisher finisher_;
};

template <class Decoder>
class DecodedProduct : public BlockedProduct<typename Decoder::Block> {
 public:
  explicit DecodedProduct(const Share& share)
      : BlockedProduct<typename Decoder::Block>(share, decode_strip<Decoder>) {}
};

class ManyRows final : public ProductKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.many_rows"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    return refuse_prologue(problem);
  }

 private:
  [[nodiscard]] const ProductLoop& loop(const Problem& problem) const override {
    return *with_decoder(problem, [&]<class Decoder>(std::type_identity<Decoder>) {
      return &LoopOf<DecodedProduct<Decoder>>::instance();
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
