#pragma once

#include <numbers>

#include "backends/cpu/simd/numbers.h"
#include "ops/cache_append.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

inline constexpr hn::ScalableTag<double> kF64;
using Doubles = Vector<double>;

/// Half of what is left of an fp32 angle after its whole turns: at most a right angle either way.
HWY_INLINE Doubles reduced_half(Doubles angle) {
  // 1 / 2pi in two parts. The first has 29 bits, so its product with the angle is exact.
  constexpr double kTurnsHigh = 0x1.45f306dp-3;
  constexpr double kTurnsLow = 0x1.9391054a7f09dp-32;
  const Doubles turns = angle * hn::Set(kF64, kTurnsHigh);
  const Doubles rest = hn::MulAdd(angle, hn::Set(kF64, kTurnsLow), turns - hn::Round(turns));
  return (rest - hn::Round(rest)) * hn::Set(kF64, std::numbers::pi);
}

/// The Taylor series of cos x up to an even power, or that of sin x / x for an odd one.
template <int kPower>
HWY_INLINE Doubles alternating_series(Doubles x) {
  const Doubles one = hn::Set(kF64, 1.0);
  Doubles sum = one;
  NARROWGAUGE_UNROLL
  for (int power = kPower; power > 1; power -= 2) {
    sum = hn::NegMulAdd(x * x * hn::Set(kF64, 1.0 / (power * (power - 1))), sum, one);
  }
  return sum;
}

/// The rotation of one token, which all of its heads share.
class Turn {
 public:
  Turn(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands,
       std::int64_t token)
      : rotation_(problem.rotation), distance_(rotation_.distance()) {
    const BatchTables& batch = operands.batch;
    const RotationTables& tables = operands.rotation;
    const std::int64_t length = rotation_.extension ? batch.lengths[batch.sequence_of[token]] : 0;
    Table angles;
    std::int64_t count = 0;
    for (std::int64_t pair = 0; pair < rotation_.pairs(); ++pair) {
      const std::int64_t axis = rotation_.axes > 1 ? tables.pair_axes[pair] : 0;
      const auto position = static_cast<float>(batch.positions[axis * problem.tokens + token]);
      const float angle = position * rotation_.frequency(tables.frequencies, pair, length);
      if (distance_ == 1) {
        angles[count++] = -angle;
      }
      angles[count++] = angle;
    }
    store(splat(0.0F), &angles[count]);
    fill_tables(angles, count);
  }

  HWY_INLINE void apply(const Numbers<std::byte>& head) const {
    const Numbers channels = head.slice(rotation_.first_channel, rotation_.width);
    if (distance_ == 1) {
      turn_neighbours(channels);
      return;
    }
    for (std::int64_t pair = 0; pair < rotation_.pairs(); pair += distance_) {
      turn_halves(channels.slice(2 * pair, 2 * distance_), pair);
    }
  }

 private:
  /// An entry for each pair or, if pairs are neighbours, for each channel. A vector may be loaded
  /// from any of them.
  using Table = std::array<float, Heads::kMaxLatentSize + kLanes>;

  /// In fp64, which keeps all of fp32's precision at any position.
  void fill_tables(const Table& angles, std::int64_t count) {
    const hn::Rebind<float, decltype(kF64)> narrow;
    const Doubles amplitude = hn::Set(kF64, rotation_.amplitude);
    store(splat(0.0F), &cosines_[count]);
    store(splat(0.0F), &sines_[count]);
    for (std::int64_t index = 0; index < count; index += HWY_LANES(double)) {
      const Doubles half = reduced_half(hn::PromoteTo(kF64, hn::LoadU(narrow, &angles[index])));
      const Doubles sine = half * alternating_series<13>(half);
      const Doubles cosine = alternating_series<14>(half);
      const Doubles scaled = (sine + sine) * amplitude;
      hn::StoreU(hn::DemoteTo(narrow, amplitude - scaled * sine), narrow, &cosines_[index]);
      hn::StoreU(hn::DemoteTo(narrow, scaled * cosine), narrow, &sines_[index]);
    }
  }

  HWY_INLINE void turn_neighbours(const Numbers<std::byte> channels) const {
    for (std::int64_t channel = 0; channel < channels.size(); channel += kLanes) {
      const Floats x = channels.load(channel);
      const Floats partners = hn::Reverse2(kF32, x);
      channels.store(channel, x * load(&cosines_[channel]) + partners * load(&sines_[channel]));
    }
  }

  /// Pairs the first half of `channels` with the second.
  HWY_INLINE void turn_halves(const Numbers<std::byte>& channels, std::int64_t first_pair) const {
    const Numbers first = channels.slice(0, distance_);
    const Numbers second = channels.slice(distance_, distance_);
    for (std::int64_t pair = 0; pair < first.size(); pair += kLanes) {
      const Floats x = first.load(pair);
      const Floats y = second.load(pair);
      const Floats cosine = load(&cosines_[first_pair + pair]);
      const Floats sine = load(&sines_[first_pair + pair]);
      first.store(pair, x * cosine - y * sine);
      second.store(pair, y * cosine + x * sine);
    }
  }

  const Rotation& rotation_;
  std::int64_t distance_;
  /// Both times the amplitude.
  Table cosines_;
  Table sines_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
