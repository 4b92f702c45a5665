#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ops/attention_tables.h"
#include "ops/paged_batch.h"

namespace narrowgauge::test {

/// The keys or the values of a cache, on the host.
struct HostPool {
  /// `[slots, size]`, of numbers or of codes.
  Tensor rows;
  /// Only with codes.
  std::vector<float> scales = {};
};

struct AttentionResults {
  Tensor output;
  /// Poison, unless the problem writes them.
  Tensor log_sums;
};

/// All that an `Attend` reads besides its tables, on the host.
struct AttentionInputs {
  Tensor queries;
  HostPool keys;
  HostPool values;
  /// What the output and the log sums hold beforehand, if they are merged.
  AttentionResults earlier;
};

/// The seeded operands of a case of `Attend`. Slots that no new token sees, and their scales, are
/// NaN where the type has one.
class AttentionData {
 public:
  explicit AttentionData(const AttentionCase& entry);

  [[nodiscard]] AttentionResults run(Rig& rig) const { return run(rig, case_.problem, inputs_); }

  /// The same attention on the reference, over a plain fp32 cache of what the codes stand for.
  [[nodiscard]] AttentionResults run_plain() const;

  /// The same again, once `change` has had the inputs.
  [[nodiscard]] AttentionResults run_plain_after(
      const std::function<void(AttentionInputs&)>& change) const;

  /// The same again, with every value replaced by its magnitude.
  [[nodiscard]] AttentionResults run_plain_on_magnitudes() const;

  /// The most that a score is off if FP8 tensor cores multiply the codes of its query and key.
  [[nodiscard]] double score_error_in_e4m3() const;

 private:
  [[nodiscard]] AttentionResults run(Rig& rig, const Attend::Problem& problem,
                                     const AttentionInputs& inputs) const;
  [[nodiscard]] AttentionResults run_plain(const AttentionInputs& inputs) const;
  [[nodiscard]] AttentionInputs plain_inputs() const;

  const AttentionCase& case_;
  PagedBatch batch_;
  AttentionTables tables_;
  AttentionInputs inputs_;
};

}  // namespace narrowgauge::test
