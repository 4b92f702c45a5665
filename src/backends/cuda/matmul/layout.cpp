#include "backends/cuda/matmul/layout.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "backends/cuda/kernel_lists.h"
#include "formats/numbers.h"

namespace narrowgauge::cuda {
namespace {

using device::kPanelChannels;

/// A code, by its distance in bits from some byte.
struct BitPlace {
  std::byte* base;
  std::int64_t offset;
};

/// The destination must be zero.
template <int kBits>
void copy_code(BitPlace from, BitPlace to) {
  if constexpr (kBits < 8) {
    const std::byte code = (from.base[from.offset / 8] >> (from.offset % 8)) & std::byte{0x0F};
    to.base[to.offset / 8] |= code << (to.offset % 8);
  } else {
    std::memcpy(to.base + to.offset / 8, from.base + from.offset / 8, kBits / 8);
  }
}

/// Pairs up the places of a weight's values in its plain tensors and in its packed buffer, so that
/// packing and unpacking are one walk in two directions.
class Correspondence {
 public:
  Correspondence(const WeightSpec& spec, const WeightTensors& plain, const std::byte* packed)
      : spec_(spec),
        geometry_(spec),
        codes_(as_matrix(plain.codes, "codes")),
        scales_(plain.scales ? as_matrix(*plain.scales, "scales") : Matrix{}),
        packed_(const_cast<std::byte*>(packed)) {
    for (int channel = 0; channel < kPanelChannels; ++channel) {
      for (int column = 0; column < geometry_.tile.columns(); ++column) {
        code_offsets_.push_back(geometry_.tile.code_offset(channel, column));
      }
    }
  }

  template <bool kPacking>
  void copy_all() const {
#pragma omp parallel for schedule(static)
    for (std::int64_t panel = 0; panel < geometry_.panels; ++panel) {
      if constexpr (kPacking) {
        std::memset(packed_ + geometry_.tile_offset(panel, 0), 0, geometry_.tile_offset(1, 0));
      }
      const std::int64_t end = std::min(spec_.n, (panel + 1) * kPanelChannels);
      for (std::int64_t channel = panel * kPanelChannels; channel < end; ++channel) {
        copy_codes<kPacking>(channel);
        kPacking ? pack_scales(channel) : unpack_scales(channel);
      }
    }
  }

 private:
  template <bool kPacking>
  void copy_codes(std::int64_t channel) const {
    switch (geometry_.tile.code_bits) {
      case 4:
        return copy_codes_of<kPacking, 4>(channel);
      case 8:
        return copy_codes_of<kPacking, 8>(channel);
      case 16:
        return copy_codes_of<kPacking, 16>(channel);
      default:
        return copy_codes_of<kPacking, 32>(channel);
    }
  }

  template <bool kPacking, int kBits>
  void copy_codes_of(std::int64_t channel) const {
    const std::int64_t columns = geometry_.tile.columns();
    const int* offsets = &code_offsets_[channel % kPanelChannels * columns];
    std::byte* row = codes_.row(channel);
    for (std::int64_t block = 0; block < geometry_.blocks; ++block) {
      std::byte* tile = tile_of(channel, block);
      const std::int64_t count = std::min(columns, spec_.k - block * columns);
      for (std::int64_t i = 0; i < count; ++i) {
        const BitPlace plain = {row, (block * columns + i) * kBits};
        const BitPlace packed = {tile, offsets[i]};
        kPacking ? copy_code<kBits>(plain, packed) : copy_code<kBits>(packed, plain);
      }
    }
  }

  void pack_scales(std::int64_t channel) const {
    float& channel_scale = channel_scales()[channel];
    if (!spec_.has_group_scales()) {
      channel_scale = spec_.scheme.weights ? plain_scale(channel, 0) : 1;
      return;
    }
    channel_scale = common_power_of_two(channel);
    for (std::int64_t column = 0; column < spec_.k; column += geometry_.tile.group_columns) {
      const float scale = plain_scale(channel, column / group_size()) / channel_scale;
      store_number(packed_scale(channel, column), scale_type(), 0, scale);
    }
  }

  void unpack_scales(std::int64_t channel) const {
    const float channel_scale = channel_scales()[channel];
    if (spec_.has_group_scales()) {
      for (std::int64_t group = 0; group * group_size() < spec_.k; ++group) {
        const float scale =
            load_number(packed_scale(channel, group * group_size()), scale_type(), 0);
        store_number(scales_.row(channel), scale_type(), group, scale * channel_scale);
      }
    } else if (spec_.scheme.weights) {
      store_number(scales_.row(channel), scale_type(), 0, channel_scale);
    }
  }

  /// Small group scales would lose bits in f16, so they are raised, exactly, until the largest is
  /// about 1. The channel's scale takes the factor back.
  [[nodiscard]] float common_power_of_two(std::int64_t channel) const {
    float largest = 0;
    for (std::int64_t group = 0; group * group_size() < spec_.k; ++group) {
      largest = std::max(largest, std::abs(plain_scale(channel, group)));
    }
    return largest == 0 ? 1 : std::ldexp(1.0F, std::clamp(std::ilogb(largest), -64, 0));
  }

  [[nodiscard]] std::int64_t group_size() const {
    return spec_.scheme.weights->block.columns;
  }
  [[nodiscard]] DType scale_type() const {
    return spec_.scheme.weights->scale_type;
  }

  [[nodiscard]] float plain_scale(std::int64_t channel, std::int64_t group) const {
    return load_number(scales_.row(channel), scale_type(), group);
  }

  [[nodiscard]] std::byte* tile_of(std::int64_t channel, std::int64_t block) const {
    return packed_ + geometry_.tile_offset(channel / kPanelChannels, block);
  }

  [[nodiscard]] std::byte* packed_scale(std::int64_t channel, std::int64_t column) const {
    const device::WeightTile& tile = geometry_.tile;
    const auto group = static_cast<int>(column % tile.columns() / tile.group_columns);
    return tile_of(channel, column / tile.columns()) +
           tile.scale_offset(static_cast<int>(channel % kPanelChannels), group);
  }

  [[nodiscard]] float* channel_scales() const {
    return reinterpret_cast<float*>(packed_ + geometry_.channel_scales_offset());
  }

  const WeightSpec& spec_;
  PackedGeometry geometry_;
  Matrix codes_;
  Matrix scales_;
  std::byte* packed_;
  std::vector<int> code_offsets_;
};

class TiledLayout final : public WeightLayout {
 public:
  [[nodiscard]] std::int64_t packed_bytes(const WeightSpec& spec) const override {
    return PackedGeometry(spec).channel_scales_offset() + bytes_of(DType::f32, spec.n);
  }

  void pack(const QuantizedWeight& weight, std::span<std::byte> packed) const override {
    const WeightSpec spec = spec_of(weight);
    Correspondence(spec, {weight.codes(), weight.scales()}, packed.data()).copy_all<true>();
  }

  [[nodiscard]] QuantizedWeight unpack(const WeightSpec& spec,
                                       std::span<const std::byte> packed) const override {
    const WeightTensors plain = allocate_tensors(spec);
    Correspondence(spec, plain, packed.data()).copy_all<false>();
    return {spec.scheme, plain};
  }
};

}  // namespace

PackedGeometry::PackedGeometry(const WeightSpec& spec) {
  tile.code_bits = bit_width(spec.element);
  tile.decoded = spec.scheme.weights && !spec.scheme.activations;
  if (spec.has_group_scales()) {
    // A group that spans blocks has its scale repeated in each.
    const std::int64_t group_size = spec.scheme.weights->block.columns;
    tile.group_columns = static_cast<int>(std::gcd(group_size, tile.columns()));
    group_scale_type = spec.scheme.weights->scale_type;
  }
  tile.scale_bytes = bit_width(group_scale_type) / 8;
  panels = ceil_div(spec.n, kPanelChannels);
  blocks = ceil_div(spec.k, tile.columns());
}

const WeightLayout& weight_layout() {
  static const TiledLayout kLayout;
  return kLayout;
}

}  // namespace narrowgauge::cuda
