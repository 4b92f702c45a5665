#include "backends/cpu/panels.h"

#include <omp.h>

#include <array>
#include <cstring>

#include "backends/cpu/parallel.h"
#include "core/matrix.h"

namespace narrowgauge::cpu {

Panels::Panels(const WeightSpec& spec)
    : count(ceil_div(spec.n, kPanelChannels)),
      blocks(ceil_div(spec.k, kBlockColumns)),
      group_blocks(std::max<std::int64_t>(blocks, 1)),
      block_bytes(bytes_of(spec.element, kPanelChannels * kBlockColumns)) {
  if (const auto& quantization = spec.scheme.weights) {
    scale_type = quantization->scale_type;
    scales_bytes = bytes_of(scale_type, kPanelChannels);
    if (spec.has_group_scales()) {
      group_blocks = std::min(group_blocks, quantization->block.columns / kBlockColumns);
      groups = ceil_div(blocks, group_blocks);
    }
  }
  panel_bytes = groups * scales_bytes + blocks * block_bytes;
}

namespace {

/// Calls `body` with a value of the unsigned type that is as wide as a cell of `element`.
template <class Body>
void with_cell(DType element, const Body& body) {
  if (sign_bits(element) != 0 || bit_width(element) == 32) {
    body(std::uint32_t{});
  } else if (bit_width(element) == 16) {
    body(std::uint16_t{});
  } else {
    body(std::uint8_t{});
  }
}

/// One channel's codes within a block, in the order of the columns.
template <class Cell>
class Run {
 public:
  explicit Run(DType element)
      : steps_(bytes_of(element, kBlockColumns) / std::int64_t{sizeof(Cell)}),
        flip_(static_cast<Cell>(sign_bits(element))) {}

  /// `first` is the channel's cell in the block's first step.
  void scatter(const std::byte* codes, std::byte* first) const {
    for (std::int64_t step = 0; step < steps_; ++step) {
      move(codes + step * kCellBytes, first + step * kPanelChannels * kCellBytes);
    }
  }

  void gather(const std::byte* first, std::byte* codes) const {
    for (std::int64_t step = 0; step < steps_; ++step) {
      move(first + step * kPanelChannels * kCellBytes, codes + step * kCellBytes);
    }
  }

  static constexpr std::int64_t kCellBytes = sizeof(Cell);

 private:
  void move(const std::byte* source, std::byte* destination) const {
    Cell cell = 0;
    std::memcpy(&cell, source, sizeof(cell));
    cell ^= flip_;
    std::memcpy(destination, &cell, sizeof(cell));
  }

  std::int64_t steps_;
  Cell flip_;
};

/// Moves panels between a weight's tensors and its packed buffer.
class PanelMover {
 public:
  explicit PanelMover(const QuantizedWeight& weight)
      : spec_(spec_of(weight)),
        panels_(spec_),
        run_bytes_(bytes_of(spec_.element, kBlockColumns)),
        scale_bytes_(panels_.scales_bytes / kPanelChannels),
        codes_(as_matrix(weight.codes(), "the weight's codes")),
        scales_(weight.scales() ? as_matrix(*weight.scales(), "the weight's scales") : Matrix{}) {}

  [[nodiscard]] std::int64_t panels() const { return panels_.count; }

  template <class Cell>
  void pack(std::int64_t panel, std::byte* packed) const {
    const Run<Cell> run(spec_.element);
    for (std::int64_t block = 0; block < panels_.blocks; ++block) {
      std::byte* cells = packed + panels_.block_at(panel, block);
      for (std::int64_t lane = 0; lane < kPanelChannels; ++lane) {
        const std::int64_t channel = panel * kPanelChannels + lane;
        if (channel < spec_.n && columns(block) == kBlockColumns) {
          run.scatter(codes(channel, block), cells + lane * run.kCellBytes);
        } else {
          run.scatter(padded_codes(channel, block).data(), cells + lane * run.kCellBytes);
        }
      }
    }
    for (std::int64_t group = 0; group < scale_groups(); ++group) {
      std::byte* scales = packed + panels_.scales_at(panel, group);
      std::fill_n(scales, panels_.scales_bytes, std::byte{0});
      for (std::int64_t lane = 0; lane < channels(panel); ++lane) {
        const std::byte* source = scale(panel * kPanelChannels + lane, group);
        std::copy_n(source, scale_bytes_, scales + lane * scale_bytes_);
      }
    }
  }

  template <class Cell>
  void unpack(std::int64_t panel, const std::byte* packed) const {
    const Run<Cell> run(spec_.element);
    for (std::int64_t lane = 0; lane < channels(panel); ++lane) {
      const std::int64_t channel = panel * kPanelChannels + lane;
      for (std::int64_t block = 0; block < panels_.blocks; ++block) {
        RunBuffer buffer;
        run.gather(packed + panels_.block_at(panel, block) + lane * run.kCellBytes, buffer.data());
        std::copy_n(buffer.data(), bytes_of(spec_.element, columns(block)), codes(channel, block));
      }
      for (std::int64_t group = 0; group < scale_groups(); ++group) {
        const std::byte* scales = packed + panels_.scales_at(panel, group);
        std::copy_n(scales + lane * scale_bytes_, scale_bytes_, scale(channel, group));
      }
    }
  }

 private:
  using RunBuffer = std::array<std::byte, kBlockColumns * sizeof(float)>;

  [[nodiscard]] std::int64_t channels(std::int64_t panel) const {
    return std::min(kPanelChannels, spec_.n - panel * kPanelChannels);
  }

  [[nodiscard]] std::int64_t columns(std::int64_t block) const {
    return std::min(kBlockColumns, spec_.k - block * kBlockColumns);
  }

  [[nodiscard]] std::int64_t scale_groups() const { return scale_bytes_ > 0 ? panels_.groups : 0; }

  [[nodiscard]] std::byte* codes(std::int64_t channel, std::int64_t block) const {
    return codes_.row(channel) + block * run_bytes_;
  }

  [[nodiscard]] std::byte* scale(std::int64_t channel, std::int64_t group) const {
    return scales_.row(channel) + group * scale_bytes_;
  }

  [[nodiscard]] RunBuffer padded_codes(std::int64_t channel, std::int64_t block) const {
    RunBuffer buffer = {};
    if (channel < spec_.n) {
      const std::int64_t bytes = bytes_of(spec_.element, columns(block));
      std::copy_n(codes(channel, block), bytes, buffer.data());
      if (spec_.element == DType::i4 && columns(block) % 2 == 1) {
        buffer[bytes - 1] &= std::byte{0x0F};
      }
    }
    return buffer;
  }

  WeightSpec spec_;
  Panels panels_;
  std::int64_t run_bytes_;
  std::int64_t scale_bytes_;
  Matrix codes_;
  Matrix scales_;
};

class PanelLayout final : public WeightLayout {
 public:
  [[nodiscard]] std::int64_t packed_bytes(const WeightSpec& spec) const override {
    const Panels panels(spec);
    return panels.count * panels.panel_bytes;
  }

  void pack(const QuantizedWeight& weight, std::span<std::byte> packed) const override {
    const PanelMover mover(weight);
    with_cell(weight.codes().dtype(), [&]<class Cell>(Cell) {
      parallel_stream(omp_get_max_threads(), mover.panels(),
                      [&](std::int64_t panel) { mover.pack<Cell>(panel, packed.data()); });
    });
  }

  [[nodiscard]] QuantizedWeight unpack(const WeightSpec& spec,
                                       std::span<const std::byte> packed) const override {
    QuantizedWeight weight(spec.scheme, allocate_tensors(spec));
    const PanelMover mover(weight);
    with_cell(spec.element, [&]<class Cell>(Cell) {
      parallel_stream(omp_get_max_threads(), mover.panels(),
                      [&](std::int64_t panel) { mover.unpack<Cell>(panel, packed.data()); });
    });
    return weight;
  }
};

}  // namespace

const WeightLayout& panel_layout() {
  static const PanelLayout layout;
  return layout;
}

}  // namespace narrowgauge::cpu
