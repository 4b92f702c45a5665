#pragma once

#include <cstddef>
#include <cstdint>

#include "layers/exchanges.h"
#include "layers/scratch_plan.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

/// Places in scratch for some rows of this rank, and for as many of every rank, one after another.
class GatheredRows {
 public:
  /// Of each rank. One that has fewer rows or columns leaves the rest unwritten.
  struct Part {
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    DType dtype = DType::f32;
  };

  GatheredRows(Collectives& ranks, const Part& part, ScratchPlan& plan)
      : ranks_(ranks),
        rows_(part.rows),
        own_(plan.add(part.rows, part.columns, part.dtype)),
        all_(plan.add(ranks.ranks() * part.rows, part.columns, part.dtype)) {}

  [[nodiscard]] Matrix own(std::byte* scratch) const { return own_.in(scratch); }

  [[nodiscard]] Matrix from_rank(std::int64_t rank, std::byte* scratch) const {
    return from_row(all_.in(scratch), rank * rows_);
  }

  void gather(Context& context, std::byte* scratch) const {
    all_gather_rows(context, ranks_, {own(scratch), all_.in(scratch), rows_});
  }

 private:
  Collectives& ranks_;
  std::int64_t rows_;
  ScratchPlan::Part own_;
  ScratchPlan::Part all_;
};

}  // namespace narrowgauge
