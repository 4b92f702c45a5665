#pragma once

#include <cstdint>
#include <optional>

#include "layers/routed_mlp.h"
#include "narrowgauge/moe.h"

namespace narrowgauge {

struct Moe::Impl {
  RoutedMlp mlp;

  /// Checks the arguments, and readies every call of up to so many tokens.
  void prepare(Context& context, const RoutedMlp::Call& largest,
               const RoutedUpdates* updates) const;
};

struct MoeAdapter::Impl {
  /// The one that it was built for.
  Moe layer;
  RoutedUpdates updates;
};

/// A view of one index of a tensor's first axis, without that axis.
[[nodiscard]] Tensor expert_of(const Tensor& stacked, std::int64_t expert);

}  // namespace narrowgauge
