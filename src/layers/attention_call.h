#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "layers/attention_core.h"
#include "layers/extra_tables.h"
#include "layers/row_copy.h"
#include "layers/scratch_plan.h"

namespace narrowgauge {

/// The launches of one call of an `Attention`, and their layout in `Scratch::layer`: between
/// the exchanges with other ranks, it packs padded rows, appends, attends once or twice, and pads
/// the result.
class AttentionCall {
 public:
  /// All that decides those.
  struct Form {
    /// Without pointers.
    LayerBatch batch;
    DType dtype = DType::f32;
    CacheAppend::Parts parts = CacheAppend::Parts::all;
    /// For an uncached batch.
    std::int64_t page_bytes = 0;
    /// The rows of a padded batch.
    std::optional<std::int64_t> padded_rows = {};
    bool shifted = false;
    bool log_sums = false;
    /// Whether `Matrix::is_aligned` holds for the output.
    bool aligned = true;
  };

  struct Operands {
    /// The caller's, but for the prepared queries.
    AttentionRows rows = {};
    PaddedRows padding = {};
    WindowShift shift = {};
  };

  AttentionCall(const AttentionCore& core, const Form& form);

  void prepare(Preparation& preparation) const;

  /// Grows the context's scratch to what the call takes, and finds an uncached batch's pages there.
  [[nodiscard]] std::byte* page_memory(Context& context) const;

  void run(Context& context, const LayerBatch& batch, const Operands& operands) const;

 private:
  /// Rows that may pass through scratch.
  struct Staged {
    std::int64_t columns = 0;
    DType dtype = DType::f32;
    ScratchPlan::Part part = {};

    [[nodiscard]] RowCopy copy(std::int64_t rows) const { return {rows, columns, dtype}; }
  };

  [[nodiscard]] std::int64_t tokens() const { return form_.batch.traits.shape.tokens; }
  [[nodiscard]] bool attends() const { return form_.parts != CacheAppend::Parts::keys_and_values; }
  [[nodiscard]] bool stages_output() const { return form_.padded_rows || !form_.aligned; }
  [[nodiscard]] Matrix place(Context& context, const Staged& rows) const;

  [[nodiscard]] ExchangeCall exchange() const;
  [[nodiscard]] CacheAppend::Problem append_problem(CacheAppend::Parts parts) const;
  [[nodiscard]] Attend::Problem attend_problem(Attend::LogSums log_sums) const;
  [[nodiscard]] Attend::LogSums first_log_sums() const;

  [[nodiscard]] Matrix packed(Context& context, const Staged& rows, const Matrix& given,
                              const Operands& operands) const;
  void run_whole(Context& context, const LayerBatch& batch, const Operands& operands) const;
  void append(Context& context, const LayerBatch& batch, const Operands& operands) const;
  void attend(Context& context, LayerBatch batch, const Operands& operands) const;
  void deliver(Context& context, const Staged& rows, const Matrix& destination,
               const Operands& operands) const;

  const AttentionCore& core_;
  Form form_;
  ScratchPlan plan_;
  ScratchPlan::Part pages_;
  ScratchPlan::Part exchanged_;
  // Those that the call does without have no columns.
  Staged queries_;
  Staged sink_queries_;
  Staged keys_;
  Staged values_;
  Staged output_;
  Staged log_sums_;
};

}  // namespace narrowgauge
