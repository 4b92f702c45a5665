#include "backends/cuda/matmul/layout.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "backends/cuda/kernel_lists.h"
#include "core/parallel.h"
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

Matrix matrix_or_null(const std::optional<Tensor>& tensor) {
  return tensor ? as_matrix(*tensor, "a weight's tensor") : Matrix{};
}

/// The fp32 arrays `[n]` after the tiles. Kernels read the first. With outer scales it is a
/// product, and its two factors follow so that they can be unpacked.
enum class ChannelArray : std::uint8_t { scales, powers_of_two, outer_scales };

bool has_outer_scales(const WeightSpec& spec) {
  return spec.scheme.weights && spec.scheme.weights->outer_block;
}

/// Pairs up the places of a weight's values in its plain tensors and in its packed buffer, so that
/// packing and unpacking are one walk in two directions.
class Correspondence {
 public:
  Correspondence(const WeightSpec& spec, const WeightTensors& plain, const std::byte* packed)
      : spec_(spec),
        geometry_(spec),
        codes_(as_matrix(plain.codes, "codes")),
        scales_(matrix_or_null(plain.scales)),
        zeros_(matrix_or_null(plain.zeros)),
        outer_scales_(matrix_or_null(plain.outer_scales)),
        packed_(const_cast<std::byte*>(packed)) {
    for (int channel = 0; channel < kPanelChannels; ++channel) {
      for (int column = 0; column < geometry_.tile.columns(); ++column) {
        code_offsets_.push_back(geometry_.tile.code_offset(channel, column));
      }
    }
  }

  template <bool kPacking>
  void copy_all() const {
    const Workload panels = {.items = geometry_.panels, .item_cost = kPanelChannels * spec_.k};
    parallel_for(panels, [&](std::int64_t panel) {
      if constexpr (kPacking) {
        std::memset(packed_ + geometry_.tile_offset(panel, 0), 0, geometry_.tile_offset(1, 0));
      }
      const std::int64_t end = std::min(spec_.n, (panel + 1) * kPanelChannels);
      for (std::int64_t channel = panel * kPanelChannels; channel < end; ++channel) {
        copy_codes<kPacking>(channel);
        kPacking ? pack_scales(channel) : unpack_scales(channel);
        copy_zeros<kPacking>(channel);
      }
    });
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

  /// Calls `visit(group, tile, slot)` on each place where the tiles hold a group's side values.
  template <class Visit>
  void for_each_slot(std::int64_t channel, Visit visit) const {
    const device::WeightTile& tile = geometry_.tile;
    for (std::int64_t column = 0; column < spec_.k; column += tile.group_columns) {
      visit(column / spec_.group_size(), tile_of(channel, column / tile.columns()),
            static_cast<int>(column % tile.columns() / tile.group_columns));
    }
  }

  template <bool kPacking>
  void copy_zeros(std::int64_t channel) const {
    if (!geometry_.zero_type) {
      return;
    }
    const int bytes = geometry_.tile.zero_bytes;
    for_each_slot(channel, [&](std::int64_t group, std::byte* tile, int slot) {
      std::byte* plain = zeros_.row(channel) + group * bytes;
      std::byte* packed = tile + geometry_.tile.zero_offset(in_panel(channel), slot);
      std::memcpy(kPacking ? packed : plain, kPacking ? plain : packed, bytes);
    });
  }

  void pack_scales(std::int64_t channel) const {
    if (!geometry_.scale_type) {
      at(ChannelArray::scales, channel) = spec_.scheme.weights ? plain_scale(channel, 0) : 1;
      return;
    }
    const int exponent = geometry_.has_unit_scales() ? common_exponent(channel) : 0;
    for_each_slot(channel, [&](std::int64_t group, std::byte* tile, int slot) {
      std::byte* packed = tile + geometry_.tile.scale_offset(in_panel(channel), slot);
      const float scale = plain_scale(channel, group);
      if (scale_type() == DType::e8m0) {
        *packed = static_cast<std::byte>(exponent - std::ilogb(scale));
      } else {
        store_number(packed, packed_scale_type(), 0, std::ldexp(scale, -exponent));
      }
    });

    const float power_of_two = std::ldexp(1.0F, exponent);
    at(ChannelArray::scales, channel) = power_of_two;
    if (has_outer_scales(spec_)) {
      const float outer = *outer_scales_.row<float>(channel);
      at(ChannelArray::scales, channel) *= outer;
      at(ChannelArray::powers_of_two, channel) = power_of_two;
      at(ChannelArray::outer_scales, channel) = outer;
    }
  }

  void unpack_scales(std::int64_t channel) const {
    if (!geometry_.scale_type) {
      if (spec_.scheme.weights) {
        store_number(scales_.row(channel), scale_type(), 0, at(ChannelArray::scales, channel));
      }
      return;
    }
    ChannelArray powers = ChannelArray::scales;
    if (has_outer_scales(spec_)) {
      powers = ChannelArray::powers_of_two;
      *outer_scales_.row<float>(channel) = at(ChannelArray::outer_scales, channel);
    }
    const float power_of_two = at(powers, channel);
    for_each_slot(channel, [&](std::int64_t group, const std::byte* tile, int slot) {
      const std::byte* packed = tile + geometry_.tile.scale_offset(in_panel(channel), slot);
      const float scale = scale_type() == DType::e8m0
                              ? std::ldexp(power_of_two, -std::to_integer<int>(*packed))
                              : load_number(packed, packed_scale_type(), 0) * power_of_two;
      store_number(scales_.row(channel), scale_type(), group, scale);
    });
  }

  /// The exponent that takes a channel's largest group scale to just 1 or below, or as near to that
  /// as leaves the smallest all its bits. A group of zeros has some filler for a scale, often 1,
  /// which would push the others down; it need only stay finite in f16 under the largest gain.
  [[nodiscard]] int common_exponent(std::int64_t channel) const {
    constexpr float kFillerRoom = 512;
    // Beside tokens' group scales nothing is folded, and equal scales must be packed alike.
    const bool has_room = scale_type() != DType::e8m0 && spec_.token_group_columns() == 0;
    float largest = 0;
    float smallest = std::numeric_limits<float>::max();
    for (std::int64_t group = 0; group * spec_.group_size() < spec_.k; ++group) {
      if (const float scale = std::abs(plain_scale(channel, group)); scale > 0) {
        const bool is_filler = has_room && scale > largest && is_all_zeros(channel, group);
        largest = std::max(largest, is_filler ? scale / kFillerRoom : scale);
        smallest = std::min(smallest, scale);
      }
    }
    if (largest == 0) {
      return 0;
    }
    if (scale_type() == DType::e8m0) {
      return std::ilogb(largest);
    }
    const int least_normal = packed_scale_type() == DType::f16 ? -14 : -126;
    const int exact_up_to = std::clamp(std::ilogb(smallest) - least_normal, 0, 127);
    return std::clamp(std::ilogb(largest) + 1, -126, exact_up_to);
  }

  [[nodiscard]] bool is_all_zeros(std::int64_t channel, std::int64_t group) const {
    const float zero = geometry_.zero_type ? load_number(zeros_.row(channel), DType::i8, group) : 0;
    const std::int64_t end = std::min(spec_.k, (group + 1) * spec_.group_size());
    for (std::int64_t column = group * spec_.group_size(); column < end; ++column) {
      if (load_number(codes_.row(channel), spec_.element, column) != zero) {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] DType scale_type() const { return spec_.scheme.weights->scale_type; }

  [[nodiscard]] DType packed_scale_type() const {
    return geometry_.scale_type.value_or(DType::f32);
  }

  [[nodiscard]] float plain_scale(std::int64_t channel, std::int64_t group) const {
    return load_number(scales_.row(channel), scale_type(), group);
  }

  static int in_panel(std::int64_t channel) { return static_cast<int>(channel % kPanelChannels); }

  [[nodiscard]] std::byte* tile_of(std::int64_t channel, std::int64_t block) const {
    return packed_ + geometry_.tile_offset(channel / kPanelChannels, block);
  }

  [[nodiscard]] float& at(ChannelArray array, std::int64_t channel) const {
    auto* arrays = reinterpret_cast<float*>(packed_ + geometry_.channel_scales_offset());
    return arrays[static_cast<int>(array) * spec_.n + channel];
  }

  const WeightSpec& spec_;
  PackedGeometry geometry_;
  Matrix codes_;
  Matrix scales_;
  Matrix zeros_;
  Matrix outer_scales_;
  std::byte* packed_;
  std::vector<int> code_offsets_;
};

class TiledLayout final : public WeightLayout {
 public:
  [[nodiscard]] std::int64_t packed_bytes(const WeightSpec& spec) const override {
    return PackedGeometry(spec).channel_scales_offset() +
           bytes_of(DType::f32, spec.n * (has_outer_scales(spec) ? 3 : 1));
  }

  void pack(const QuantizedWeight& weight, std::span<std::byte> packed) const override {
    const WeightSpec spec = spec_of(weight);
    Correspondence(spec, weight.tensors(), packed.data()).copy_all<true>();
  }

  [[nodiscard]] QuantizedWeight unpack(const WeightSpec& spec,
                                       std::span<const std::byte> packed) const override {
    const WeightTensors plain = allocate_tensors(spec);
    Correspondence(spec, plain, packed.data()).copy_all<false>();
    return {spec.scheme, plain};
  }
};

device::CodeOrder order_of(const WeightSpec& spec) {
  const std::optional<DType> operand = spec.code_operand();
  if (!spec.scheme.weights) {
    return device::CodeOrder::lines;
  }
  if (!operand) {
    return device::CodeOrder::pairs;
  }
  // Only decoded codes can take their scales in with them.
  if (spec.element == operand && spec.scheme.weights->scale_type != DType::e8m0) {
    return device::CodeOrder::lines;
  }
  return operand == DType::i8 ? device::CodeOrder::quads : device::CodeOrder::double_pairs;
}

}  // namespace

PackedGeometry::PackedGeometry(const WeightSpec& spec) {
  tile.code_bits = bit_width(spec.element);
  tile.order = order_of(spec);
  if (const std::optional<Quantization>& weights = spec.scheme.weights) {
    if (spec.has_group_scales()) {
      // Folding needs scales of at most 1, and f16 lacks the range to bring every row's down to
      // that.
      const bool may_fold = tile.order == device::CodeOrder::double_pairs;
      scale_type = may_fold && weights->scale_type == DType::f16 ? DType::f32 : weights->scale_type;
      tile.scale_bytes = bit_width(*scale_type) / 8;
    }
    if (weights->zero_points != ZeroPoints::none) {
      zero_type = weights->zero_points == ZeroPoints::integer ? DType::i8 : weights->scale_type;
      tile.zero_bytes = bit_width(*zero_type) / 8;
    }
    if (scale_type || zero_type) {
      // A group that spans blocks has its values repeated in each.
      tile.group_columns = static_cast<int>(std::gcd(weights->block.columns, tile.columns()));
    }
  }
  panels = ceil_div(spec.n, kPanelChannels);
  blocks = ceil_div(spec.k, tile.columns());
}

const WeightLayout& weight_layout() {
  static const TiledLayout kLayout;
  return kLayout;
}

}  // namespace narrowgauge::cuda
