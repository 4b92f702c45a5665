#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "layers/gathered_rows.h"
#include "layers/row_copy.h"
#include "layers/row_norm.h"
#include "layers/scratch_plan.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

/// A norm of rows of which each rank has a run of columns. It gathers whole rows, in
/// `Scratch::prologue`, and so has the statistics of one process.
class SplitNorm {
 public:
  /// The runs are equally long. If they add up to more than a row, adjacent ranks have the same.
  struct Columns {
    /// Null if this rank has whole rows.
    std::shared_ptr<Collectives> group;
    std::int64_t own = 0;
  };

  SplitNorm(const RowNorm::Description& whole, Columns columns, std::string_view what,
            Device device);

  /// The output is apart from the input.
  void forward(Context& context, const Activations& input, const Matrix& output) const;

  /// Adds exactly this call.
  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const;

 private:
  struct Layout {
    GatheredRows gathered;
    ScratchPlan::Part whole;
    ScratchPlan::Part normalised;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] Layout layout(std::int64_t rows, DType dtype) const;

  RowNorm norm_;
  std::int64_t whole_columns_;
  Columns columns_;
};

}  // namespace narrowgauge
