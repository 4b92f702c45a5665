#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/step_replays.h"
#include "narrowgauge/model.h"

namespace narrowgauge {

class Preparation;

/// A whole text, of which a sequence of the cache holds the beginning, or nothing.
struct Reading {
  std::int64_t sequence = 0;
  std::span<const std::int32_t> text;
};

/// A model with a cache and room for logits. It is shown whole texts, and runs what is new in them.
class CachedModel {
 public:
  struct Workload {
    CacheOptions cache;
    /// The first call of `read`.
    std::vector<Reading> prompts = {};
    /// Of the later ones.
    StepLimits steps = {};
  };

  CachedModel(Model model, Context& context, const Workload& workload, Preparation& preparation);

  [[nodiscard]] const ModelDescription& description() const { return model_.description(); }
  [[nodiscard]] KvCache& cache() { return cache_; }

  /// The tokens that are not in the cache, or all of them if the text has outgrown the rotation of
  /// the cached keys.
  [[nodiscard]] std::span<const std::int32_t> unread(const Reading& reading) const;

  /// Whether one step from one length to the other rotates as steps of single tokens do.
  [[nodiscard]] bool rotates_alike(std::int64_t shorter, std::int64_t longer) const;

  /// Runs the unread tokens, of which each text must have some. The logits are on the device, and
  /// last until the next call.
  Tensor read(std::span<const Reading> readings, LogitRows wanted = LogitRows::last);

 private:
  [[nodiscard]] Batch batch_of(std::span<const Reading> readings) const;

  Model model_;
  Context& context_;
  KvCache cache_;
  Tensor logits_;
  StepReplays replays_;
};

}  // namespace narrowgauge
