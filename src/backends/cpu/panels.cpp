#include "backends/cpu/panels.h"

#include <omp.h>

#include <array>
#include <cstring>
#include <vector>

#include "backends/cpu/parallel.h"
#include "core/matrix.h"

namespace narrowgauge::cpu {

Panels::Panels(const WeightSpec& spec)
    : count(ceil_div(spec.n, kPanelChannels)), has_group_scales(spec.has_group_scales()) {
  if (spec.element == DType::e2m1 || (has_group_scales && spec.group_size() % kBlockColumns != 0)) {
    block_columns = kShortBlockColumns;
  }
  blocks = ceil_div(spec.k, block_columns);
  block_bytes = bytes_of(spec.element, kPanelChannels * block_columns);
  group_blocks = std::min(blocks, ceil_div(spec.group_size(), block_columns));
  groups = ceil_div(blocks, group_blocks);

  if (const auto& quantization = spec.scheme.weights) {
    scale_type = quantization->scale_type;
    zero_points = quantization->zero_points;
    scales_bytes = bytes_of(scale_type, kPanelChannels);
    header_bytes = scales_bytes;
    if (zero_points != ZeroPoints::none) {
      header_bytes += zero_points == ZeroPoints::integer ? kPanelChannels : scales_bytes;
    }
    outer_scales_bytes = quantization->outer_block ? bytes_of(DType::f32, kPanelChannels) : 0;
  }
  panel_bytes = groups * header_bytes + blocks * block_bytes + outer_scales_bytes;
}

namespace {

/// Calls `body` with a value of the unsigned type that is as wide as a cell of `element`.
template <class Body>
void with_cell(DType element, const Body& body) {
  if (element == DType::i8 || bit_width(element) == 4 || bit_width(element) == 32) {
    body(std::uint32_t{});
  } else if (bit_width(element) == 16) {
    body(std::uint16_t{});
  } else {
    body(std::uint8_t{});
  }
}

/// Exchanges the bits under `mask` with those `distance` above them.
constexpr std::uint32_t swap_bits(std::uint32_t word, std::uint32_t mask, int distance) {
  const std::uint32_t difference = (word ^ (word >> distance)) & mask;
  return word ^ difference ^ (difference << distance);
}

/// From the order 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7.
constexpr std::uint32_t interleave_nibbles(std::uint32_t word) {
  return swap_bits(swap_bits(word, 0x0000FF00, 8), 0x00F000F0, 4);
}

constexpr std::uint32_t deinterleave_nibbles(std::uint32_t word) {
  return swap_bits(swap_bits(word, 0x00F000F0, 4), 0x0000FF00, 8);
}

/// One channel's codes within a block, in the order of the columns.
template <class Cell>
class Run {
 public:
  static constexpr std::int64_t kCellBytes = sizeof(Cell);

  Run(DType element, std::int64_t bytes)
      : steps_(bytes / kCellBytes), flip_(sign_bits(element)), nibbles_(bit_width(element) == 4) {}

  /// `first` is the channel's cell in the block's first step.
  void scatter(const std::byte* codes, std::byte* first) const {
    for (std::int64_t step = 0; step < steps_; ++step) {
      const std::uint32_t cell = read(codes + step * kCellBytes);
      write(nibbles_ ? interleave_nibbles(cell) : cell, first + step * kPanelChannels * kCellBytes);
    }
  }

  void gather(const std::byte* first, std::byte* codes) const {
    for (std::int64_t step = 0; step < steps_; ++step) {
      const std::uint32_t cell = read(first + step * kPanelChannels * kCellBytes);
      write(nibbles_ ? deinterleave_nibbles(cell) : cell, codes + step * kCellBytes);
    }
  }

 private:
  [[nodiscard]] std::uint32_t read(const std::byte* source) const {
    Cell cell = 0;
    std::memcpy(&cell, source, sizeof(cell));
    return cell ^ flip_;
  }

  static void write(std::uint32_t bits, std::byte* destination) {
    const auto cell = static_cast<Cell>(bits);
    std::memcpy(destination, &cell, sizeof(cell));
  }

  std::int64_t steps_;
  std::uint32_t flip_;
  bool nibbles_;
};

/// Scales, zero points or outer scales: a value for each channel and group.
struct ChannelTable {
  Matrix values;
  std::int64_t value_bytes = 0;
  std::int64_t groups = 0;
  /// From the start of the group.
  std::int64_t offset = 0;

  [[nodiscard]] std::byte* at(std::int64_t channel, std::int64_t group) const {
    return values.row(channel) + group * value_bytes;
  }
};

std::vector<ChannelTable> tables_of(const WeightTensors& tensors, const Panels& panels) {
  std::vector<ChannelTable> tables;
  const auto add = [&](const std::optional<Tensor>& tensor, std::int64_t offset) {
    if (tensor) {
      tables.push_back({.values = as_matrix(*tensor, "the weight's scales and zero points"),
                        .value_bytes = bytes_of(tensor->dtype(), 1),
                        .groups = columns_of(*tensor),
                        .offset = offset});
    }
  };
  add(tensors.scales, 0);
  add(tensors.zeros, panels.scales_bytes);
  add(tensors.outer_scales, panels.outer_scales_at(0));
  return tables;
}

/// Moves panels between a weight's tensors and its packed buffer.
class PanelMover {
 public:
  PanelMover(const WeightSpec& spec, const WeightTensors& tensors)
      : spec_(spec),
        panels_(spec_),
        run_bytes_(panels_.block_bytes / kPanelChannels),
        codes_(as_matrix(tensors.codes, "the weight's codes")),
        tables_(tables_of(tensors, panels_)) {}

  [[nodiscard]] std::int64_t panels() const { return panels_.count; }

  template <class Cell>
  void pack(std::int64_t panel, std::byte* packed) const {
    const Run<Cell> run(spec_.element, run_bytes_);
    for (std::int64_t block = 0; block < panels_.blocks; ++block) {
      std::byte* cells = packed + panels_.block_at(panel, block);
      for (std::int64_t lane = 0; lane < kPanelChannels; ++lane) {
        const std::int64_t channel = panel * kPanelChannels + lane;
        if (channel < spec_.n && columns(block) == panels_.block_columns) {
          run.scatter(codes(channel, block), cells + lane * run.kCellBytes);
        } else {
          run.scatter(padded_codes(channel, block).data(), cells + lane * run.kCellBytes);
        }
      }
    }
    for (const ChannelTable& table : tables_) {
      for (std::int64_t group = 0; group < table.groups; ++group) {
        std::byte* values = packed + panels_.scales_at(panel, group) + table.offset;
        std::fill_n(values, kPanelChannels * table.value_bytes, std::byte{0});
        for (std::int64_t lane = 0; lane < channels(panel); ++lane) {
          const std::byte* source = table.at(panel * kPanelChannels + lane, group);
          std::copy_n(source, table.value_bytes, values + lane * table.value_bytes);
        }
      }
    }
  }

  template <class Cell>
  void unpack(std::int64_t panel, const std::byte* packed) const {
    for (std::int64_t lane = 0; lane < channels(panel); ++lane) {
      const std::int64_t channel = panel * kPanelChannels + lane;
      unpack_channel<Cell>(channel, packed, channel);
    }
  }

  /// Into `row` of the tensors.
  template <class Cell>
  void unpack_channel(std::int64_t channel, const std::byte* packed, std::int64_t row) const {
    const Run<Cell> run(spec_.element, run_bytes_);
    const std::int64_t panel = channel / kPanelChannels;
    const std::int64_t lane = channel % kPanelChannels;
    for (std::int64_t block = 0; block < panels_.blocks; ++block) {
      RunBuffer buffer;
      run.gather(packed + panels_.block_at(panel, block) + lane * run.kCellBytes, buffer.data());
      std::copy_n(buffer.data(), bytes_of(spec_.element, columns(block)), codes(row, block));
    }
    for (const ChannelTable& table : tables_) {
      for (std::int64_t group = 0; group < table.groups; ++group) {
        const std::byte* values = packed + panels_.scales_at(panel, group) + table.offset;
        std::copy_n(values + lane * table.value_bytes, table.value_bytes, table.at(row, group));
      }
    }
  }

 private:
  using RunBuffer = std::array<std::byte, kBlockColumns * sizeof(float)>;

  [[nodiscard]] std::int64_t channels(std::int64_t panel) const {
    return std::min(kPanelChannels, spec_.n - panel * kPanelChannels);
  }

  [[nodiscard]] std::int64_t columns(std::int64_t block) const {
    return std::min(panels_.block_columns, spec_.k - block * panels_.block_columns);
  }

  [[nodiscard]] std::byte* codes(std::int64_t channel, std::int64_t block) const {
    return codes_.row(channel) + block * run_bytes_;
  }

  [[nodiscard]] RunBuffer padded_codes(std::int64_t channel, std::int64_t block) const {
    RunBuffer buffer = {};
    if (channel < spec_.n) {
      const std::int64_t bytes = bytes_of(spec_.element, columns(block));
      std::copy_n(codes(channel, block), bytes, buffer.data());
      if (bit_width(spec_.element) == 4 && columns(block) % 2 == 1) {
        buffer[bytes - 1] &= std::byte{0x0F};
      }
    }
    return buffer;
  }

  WeightSpec spec_;
  Panels panels_;
  std::int64_t run_bytes_;
  Matrix codes_;
  std::vector<ChannelTable> tables_;
};

class PanelLayout final : public WeightLayout {
 public:
  [[nodiscard]] std::int64_t packed_bytes(const WeightSpec& spec) const override {
    const Panels panels(spec);
    return panels.count * panels.panel_bytes;
  }

  void pack(const QuantizedWeight& weight, std::span<std::byte> packed) const override {
    const PanelMover mover(spec_of(weight), weight.tensors());
    with_cell(weight.codes().dtype(), [&]<class Cell>(Cell) {
      parallel_stream(omp_get_max_threads(), mover.panels(),
                      [&](std::int64_t panel) { mover.pack<Cell>(panel, packed.data()); });
    });
  }

  [[nodiscard]] QuantizedWeight unpack(const WeightSpec& spec,
                                       std::span<const std::byte> packed) const override {
    const WeightTensors tensors = allocate_tensors(spec);
    const PanelMover mover(spec, tensors);
    with_cell(spec.element, [&]<class Cell>(Cell) {
      parallel_stream(omp_get_max_threads(), mover.panels(),
                      [&](std::int64_t panel) { mover.unpack<Cell>(panel, packed.data()); });
    });
    return {spec.scheme, tensors};
  }

  [[nodiscard]] std::int64_t panel_rows() const override { return kPanelChannels; }

  [[nodiscard]] QuantizedWeight unpack_row(const WeightSpec& spec,
                                           std::span<const std::byte> packed,
                                           std::int64_t row) const override {
    WeightSpec one_row = spec;
    one_row.n = 1;
    const WeightTensors tensors = allocate_tensors(one_row);
    const PanelMover mover(one_row, tensors);
    with_cell(spec.element,
              [&]<class Cell>(Cell) { mover.unpack_channel<Cell>(row, packed.data(), 0); });
    return {spec.scheme, tensors};
  }
};

}  // namespace

const WeightLayout& panel_layout() {
  static const PanelLayout layout;
  return layout;
}

}  // namespace narrowgauge::cpu
