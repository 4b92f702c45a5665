#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "layers/attention_core.h"
#include "layers/batch_rows.h"
#include "layers/head_widths.h"
#include "layers/projection_stage.h"
#include "layers/scratch_plan.h"
#include "layers/stream_norm.h"

namespace narrowgauge {

/// A `JointStream`, checked and on a device: all that happens to its tokens before they attend, and
/// after.
class JointSide {
 public:
  /// A call's part of `Scratch::model`.
  struct Layout {
    ScratchPlan::Part normalised;
    ScratchPlan::Part projected;
    ScratchPlan::Part exchanged;
    ScratchPlan::Part pages;
    ScratchPlan::Part attended;
    ScratchPlan::Part log_sums;
    ScratchPlan::Part undivided;
  };

  /// Its arguments, checked.
  struct Call {
    AttentionBatch batch;
    CheckedRows x;
    std::optional<CheckedRows> y = {};
    Layout layout = {};

    [[nodiscard]] DType dtype() const { return x.tensor.dtype(); }
  };

  /// The whole batch with its keys and values, and the rows with which this rank attends.
  struct Begun {
    LayerBatch batch = {};
    AttentionCore::AttendRows rows = {};
  };

  /// `name` is that of the stream, for errors.
  JointSide(std::string_view name, const JointStream& stream, const JointOptions& options);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const AttentionCore& core() const { return core_; }
  [[nodiscard]] bool has_queries() const { return parts_ != CacheAppend::Parts::keys_and_values; }
  [[nodiscard]] bool has_keys() const { return parts_ != CacheAppend::Parts::queries; }

  /// Adds the call's scratch to the plan.
  [[nodiscard]] Call checked(const JointRows& rows, DType dtype, ScratchPlan& plan) const;

  [[nodiscard]] Begun begin(Context& context, const Call& call, std::byte* scratch) const;

  /// From the attended rows to `y`.
  void finish(Context& context, const Call& call, std::byte* scratch) const;

  /// Adds those two steps, and their scratch to the plan.
  void prepare(Preparation& preparation, const AttentionLimits& limits, ScratchPlan& plan) const;

  /// Those that its pages may have.
  [[nodiscard]] std::vector<CacheFormat> formats(const AttentionLimits& limits) const;

 private:
  [[nodiscard]] std::int64_t out_features() const;
  void check_widths(const JointOptions& options) const;

  [[nodiscard]] ExchangeCall exchange(std::int64_t all_rows, DType dtype) const;
  [[nodiscard]] AttentionRows own_rows(const Call& call, std::byte* scratch) const;
  [[nodiscard]] Layout lay_out(ScratchPlan& plan, std::int64_t all_rows, std::int64_t page_bytes,
                               DType dtype) const;
  /// The pass that writes `y`, unless the output projection does.
  [[nodiscard]] std::optional<Prologue::Problem> last_pass(std::int64_t rows, DType dtype) const;

  std::string name_;
  Device device_;
  CacheAppend::Parts parts_;
  AttentionCore core_;
  HeadWidths widths_;
  CacheLayer needs_;
  ProjectionStage inputs_;
  std::optional<StreamNorm> input_norm_;
  std::optional<Linear> output_;
  bool residual_;
  /// The inverse of the divisor, for each feature.
  std::optional<Tensor> multipliers_;
};

}  // namespace narrowgauge
