#pragma once

#include "backends/cpu/product_kernel.h"
#include "backends/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// The sums of one row over one panel.
template <class Word>
struct alignas(kCacheLine) PanelSums {
  std::array<Word, kPanelChannels> channels;
};

/// With zeros, GCC would make `std::fill` a string instruction, which is slow to start.
template <class Word>
HWY_INLINE void fill_panel(Word value, Word* channels) {
  NARROWGAUGE_UNROLL
  for (std::int64_t lane = 0; lane < kPanelChannels; lane += kLanes) {
    store(splat(value), channels + lane);
  }
}

/// Turns a share's sums into output.
class Finisher {
 public:
  explicit Finisher(const Share& share)
      : share_(share), problem_(share.problem), operands_(share.operands) {}

  /// `sums` are those of consecutive rows. The weight's zero points and all scales that vary along
  /// K are already in them.
  template <class Word>
  void finish(std::span<const PanelSums<Word>> sums, std::int64_t first_row,
              std::int64_t panel) const;

 private:
  using PanelFloats = std::array<float, kPanelChannels>;

  /// The scales of a weight without groups, or the outer ones of a weight with them.
  [[nodiscard]] PanelFloats channel_scales(std::int64_t panel) const;

  /// A panel's part of an array like the bias, or zeros if that is null.
  [[nodiscard]] PanelFloats part_of(const float* array, std::int64_t panel) const;

  /// Integer sums less what the token's zero point has added, which may take them beyond int32.
  template <class Result>
  [[nodiscard]] PanelSums<Result> centred(const PanelSums<std::int32_t>& sums, std::int64_t row,
                                          std::int64_t panel) const;

  /// The sums as floats, centred if they need it.
  template <class Word>
  [[nodiscard]] PanelSums<float> as_floats(const PanelSums<Word>& sums, std::int64_t row,
                                           std::int64_t panel) const;

  [[nodiscard]] std::int64_t channels(std::int64_t panel) const {
    return std::min(kPanelChannels, problem_.weight.n - panel * kPanelChannels);
  }

  /// Applies the activation or gating and the residual to the channels from `channel` on.
  void write(const Strip<float>& values, std::int64_t row, std::int64_t channel) const;

  const Share& share_;
  const Matmul::Problem& problem_;
  const Matmul::Operands& operands_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
