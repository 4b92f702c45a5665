#pragma once

#include "narrowgauge/mask.h"
#include "ops/mask.h"

namespace narrowgauge {

/// Checks the options. What a batch adds is left unset.
[[nodiscard]] Mask mask_of(const MaskOptions& options);

}  // namespace narrowgauge
