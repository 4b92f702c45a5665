#pragma once

#include "backends/cpu/panels.h"
#include "backends/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// The sums of one row over one panel.
template <class Word>
struct alignas(kCacheLine) PanelSums {
  std::array<Word, kPanelChannels> channels;
};

/// Turns sums into output.
class Finisher {
 public:
  Finisher(const Matmul::Problem& problem, const Matmul::Operands& operands)
      : problem_(problem), operands_(operands), panels_(problem.weight) {}

  /// `sums` are those of consecutive rows. Group scales are already in them; no other scales are.
  template <class Word>
  void finish(std::span<const PanelSums<Word>> sums, std::int64_t first_row,
              std::int64_t panel) const;

 private:
  /// Applies the activation or gating and the residual to the channels from `channel` on.
  void write(const Strip<float>& values, std::int64_t row, std::int64_t channel) const;

  const Matmul::Problem& problem_;
  const Matmul::Operands& operands_;
  Panels panels_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
