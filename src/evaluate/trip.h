#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "evaluate/evaluation.h"
#include "model/sweep.h"

namespace narrowgauge {

/// A checkpoint whose weights are read only as each block is needed.
class PlannedModel {
 public:
  /// The options must name a device.
  explicit PlannedModel(const Subject& subject);
  PlannedModel(const PlannedModel&) = delete;
  PlannedModel& operator=(const PlannedModel&) = delete;
  ~PlannedModel() = default;

  [[nodiscard]] const Checkpoint& source() const { return source_; }
  [[nodiscard]] const DecoderPlan& plan() const { return plan_; }
  [[nodiscard]] std::int64_t blocks() const { return std::ssize(plan_.blocks); }

 private:
  PlannedModel(const Subject& subject, const DecoderConfig& config);

  Checkpoint source_;
  /// Refers to the source.
  DecoderPlan plan_;
};

/// What has been found of one model, over all trips so far.
struct Tally {
  struct Layer {
    RelativeError own;
    RelativeError accumulated;
  };

  const PlannedModel* model = nullptr;
  TokenScores scores = {};
  /// Empty, or the embedding, two for each block, and the head.
  std::vector<Layer> layers = {};
};

/// Takes some sequences through all the models and the reference, which may be null, and adds to
/// the tallies. `on_step` is called after each block and each head of each model.
void make_trip(Context& context, const TokenSequences& sequences, const PlannedModel* reference,
               std::vector<Tally>& tallies, const std::function<void()>& on_step);

}  // namespace narrowgauge
