#pragma once

#include <cmath>

#include "backends/cpu/simd/numbers.h"
#include "ops/cache_append.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// The rotation of one token, which all of its heads share.
class Turn {
 public:
  Turn(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands,
       std::int64_t token)
      : rotation_(problem.rotation), distance_(rotation_.distance()) {
    const BatchTables& batch = operands.batch;
    const RotationTables& tables = operands.rotation;
    const std::int64_t length = rotation_.extension ? batch.lengths[batch.sequence_of[token]] : 0;
    std::int64_t pair = 0;
    for (std::int64_t start = 0; start < rotation_.width; start += 2 * distance_) {
      for (std::int64_t channel = start; channel < start + distance_; ++channel, ++pair) {
        const std::int64_t axis = rotation_.axes > 1 ? tables.pair_axes[pair] : 0;
        const auto position = static_cast<float>(batch.positions[axis * problem.tokens + token]);
        set_angle(channel, position * rotation_.frequency(tables.frequencies, pair, length));
      }
    }
  }

  void apply(const Numbers<std::byte>& head) const {
    const Numbers channels = head.slice(rotation_.first_channel, rotation_.width);
    if (distance_ == 1) {
      turn_neighbours(channels);
      return;
    }
    for (std::int64_t start = 0; start < rotation_.width; start += 2 * distance_) {
      turn_halves(channels, start);
    }
  }

 private:
  using Table = std::array<float, Heads::kMaxLatentSize + kLanes>;

  void set_angle(std::int64_t first_of_pair, float angle) {
    const float cosine = rotation_.amplitude * std::cos(angle);
    const float sine = rotation_.amplitude * std::sin(angle);
    own_[first_of_pair] = cosine;
    own_[first_of_pair + distance_] = cosine;
    partner_[first_of_pair] = -sine;
    partner_[first_of_pair + distance_] = sine;
  }

  void turn_neighbours(const Numbers<std::byte> channels) const {
    for (std::int64_t channel = 0; channel < channels.size(); channel += kLanes) {
      const Floats x = channels.load(channel);
      const Floats partners = hn::Reverse2(kF32, x);
      channels.store(channel, x * load(&own_[channel]) + partners * load(&partner_[channel]));
    }
  }

  /// Pairs the `distance_` channels from `start` with the next so many.
  void turn_halves(const Numbers<std::byte>& channels, std::int64_t start) const {
    const Numbers first = channels.slice(start, distance_);
    const Numbers second = channels.slice(start + distance_, distance_);
    for (std::int64_t pair = 0; pair < first.size(); pair += kLanes) {
      const Floats x = first.load(pair);
      const Floats y = second.load(pair);
      const Floats own = load(&own_[start + pair]);
      const Floats partner = load(&partner_[start + pair]);
      first.store(pair, x * own + y * partner);
      second.store(pair, y * own - x * partner);
    }
  }

  const Rotation& rotation_;
  std::int64_t distance_;
  /// What each rotated channel takes of its own value, and of its partner's.
  Table own_ = {};
  Table partner_ = {};
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
