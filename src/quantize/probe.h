#pragma once

#include <cstdint>
#include <optional>

#include "layers/row_norm.h"
#include "quantize/methods/input_statistics.h"

namespace narrowgauge {

/// Gathers the statistics of what a layer shows at one tap.
class Probe {
 public:
  struct Description {
    std::int64_t columns = 0;
    InputStatistics::Detail detail = InputStatistics::Detail::columns;
    /// Applied to the rows first.
    std::optional<NormWeights> norm = {};
  };

  Probe(Context& context, const Description& description);

  void see(const Activations& rows);

  [[nodiscard]] InputStatistics& statistics() { return statistics_; }

 private:
  InputStatistics statistics_;
  std::optional<RowNorm> norm_;
};

}  // namespace narrowgauge
