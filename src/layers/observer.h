#pragma once

#include <cstdint>
#include <functional>

#include "layers/activations.h"

namespace narrowgauge {

/// A place inside an attention layer or an MLP.
enum class Tap : std::uint8_t {
  /// What the first products read. They apply their norm themselves, so it is still to come.
  input,
  /// The same for the queries of latent attention, if those are compressed.
  latent_query,
  // As a cache gets them, but not from latent attention.
  keys,
  values,
  /// What the last product reads.
  inner,
};

/// Is shown rows in stream order, and only for the length of the call. They need not be aligned. It
/// may run operations, but no layer that takes `Scratch::layer`.
using Observer = std::function<void(Tap, const Activations&)>;

}  // namespace narrowgauge
