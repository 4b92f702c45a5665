#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/selection.h"
#include "layers/dispatch.h"
#include "layers/row_copy.h"
#include "layers/scratch_plan.h"
#include "layers/shares.h"
#include "ops/attention.h"

namespace narrowgauge {

/// Kernels number heads from 0, and block sparsity depends on that number. If a rank's first head
/// does not begin a period of the pattern, heads of zeros go around each group of its queries, so
/// that every true head has its own pattern. The longer rows lie in `Scratch::prologue`.
class IdleHeads {
 public:
  /// Empty if the share needs none.
  [[nodiscard]] static std::optional<IdleHeads> of(const Mask& mask, const HeadShare& share);

  /// For each head that the kernel sees, its number in the whole layer, or `kPadding`.
  [[nodiscard]] Indices numbers() const;

  /// The score's tables follow `numbers()`, and all else is as without idle heads.
  void attend(Context& context, const Attend::Problem& problem, Attend::Operands operands) const;
  void prepare(Preparation& preparation, const Attend::Problem& problem) const;

 private:
  /// The queries, the output or the log-sums.
  struct Widened {
    /// Of one group's true heads.
    RowCopy group;
    std::int64_t head_size = 0;
    ScratchPlan::Part part;
  };

  struct Layout {
    Widened queries;
    Widened output;
    Widened log_sums;
    std::int64_t bytes = 0;
  };

  enum class Direction : std::uint8_t { widen, narrow };

  IdleHeads(const HeadShare& share, std::int64_t period);

  [[nodiscard]] Attend::Problem widened(Attend::Problem problem) const;
  [[nodiscard]] Layout layout(const Attend::Problem& problem) const;
  void copy(Context& context, const Widened& rows, const Matrix& narrow, Direction direction) const;

  HeadShare share_;
  /// Before each group.
  std::int64_t leading_;
  /// A group with its idle heads.
  std::int64_t wide_group_;
};

}  // namespace narrowgauge
