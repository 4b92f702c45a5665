#pragma once

#include "ops/kernel.h"
#include "ops/linear_algebra.h"

namespace narrowgauge::cpu {

/// One kernel serves every instruction set: nearly all of a factorisation's arithmetic is in the
/// `AddProducts` between its calls.
[[nodiscard]] const Kernel<FactorRows>& factor_rows();

}  // namespace narrowgauge::cpu
