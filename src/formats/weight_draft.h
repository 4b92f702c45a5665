#pragma once

#include <cstdint>
#include <vector>

#include "formats/selection.h"
#include "formats/weight_spec.h"

namespace narrowgauge {

/// The same format, with scales and outer scales for every row.
[[nodiscard]] Scheme with_row_scales(Scheme scheme);

/// A weight on its way to another shape, which is checked once, at the end. Each step replaces the
/// tensors that it changes, so the original is never written to.
struct WeightDraft {
  Scheme scheme;
  WeightTensors tensors;

  explicit WeightDraft(const QuantizedWeight& weight)
      : scheme(weight.scheme()), tensors(weight.tensors()) {}

  /// Gives each row a copy of the scales, zeros and outer scale that it shares with others.
  void widen_to_rows();

  /// Keeps blocks of several rows if they stay together. Padding rows are zero.
  void select_rows(const Indices& rows);

  /// Selects columns of the scales and the zeros.
  void select_groups(const Indices& groups);

  /// Selects inputs, after their groups. Padding is zero, but for the offset of a group it joins.
  void select_columns(const Indices& columns);

  [[nodiscard]] QuantizedWeight finish() const { return {scheme, tensors}; }
};

/// `WeightDraft::select_rows`, as the only step.
[[nodiscard]] QuantizedWeight with_rows(const QuantizedWeight& weight, const Indices& rows);

}  // namespace narrowgauge
