#pragma once

#include "model/plan.h"

namespace narrowgauge {

/// Makes the plan of a whole model that of this rank's share. If some rank's cannot be made, it
/// throws on all of them. It exchanges nothing.
void keep_share(DecoderPlan& plan, const Parallel& parallel);

}  // namespace narrowgauge
