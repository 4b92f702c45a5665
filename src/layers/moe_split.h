#pragma once

#include "layers/routed_mlp.h"

namespace narrowgauge {

/// Makes the description of a whole mixture that of this rank's share. Its experts are in memory,
/// and have gates of their own if any. All ranks check all of them, so that all refuse alike.
void keep_share(RoutedMlpDescription& description, const Parallel& parallel);

}  // namespace narrowgauge
