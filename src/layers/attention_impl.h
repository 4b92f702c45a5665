#pragma once

#include <optional>
#include <string_view>

#include "layers/attention_batch_impl.h"
#include "layers/attention_call.h"
#include "narrowgauge/attention.h"

namespace narrowgauge {

class Attention::Impl {
 public:
  Impl(const AttentionOptions& options, Device device);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const AttentionCore& core() const { return core_; }
  [[nodiscard]] const CacheLayer& cache_layer() const { return cache_layer_; }
  [[nodiscard]] bool is_cross() const { return core_.mask().extent == MaskExtent::cross; }

  /// The parts that `forward` works on.
  [[nodiscard]] CacheAppend::Parts forward_parts() const;

  /// Throws unless a call on these parts suits the step. Returns its form, for an output that is
  /// aligned and comes without log-sums.
  AttentionCall::Form check(const Context& context, const AttentionStep& step, DType dtype,
                            CacheAppend::Parts parts) const;

  void run(Context& context, const AttentionStep& step, const AttentionCall::Form& form,
           const AttentionRows& rows) const;

  /// Throws unless the limits are sound, and adds every call within them.
  void prepare(Preparation& preparation, const Context& context,
               const AttentionLimits& limits) const;

 private:
  [[nodiscard]] AttentionBatch::Impl::Caller caller(const AttentionStep& step, DType dtype) const;
  [[nodiscard]] bool shifts(const BatchShape& shape) const;
  void check_context(const Context& context) const;
  void check_form(BatchForm form, CacheAppend::Parts parts) const;

  Device device_;
  AttentionCore core_;
  CacheLayer cache_layer_;
  /// Set if positions shift, and there are sink tokens for that to matter.
  std::optional<Window> shifted_window_;
};

}  // namespace narrowgauge
