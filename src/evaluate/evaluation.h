#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "evaluate/token_scores.h"
#include "narrowgauge/model.h"

namespace narrowgauge {

/// A model, and how to load it.
struct Subject {
  std::filesystem::path folder;
  LoadOptions options = {};
};

/// Both are a `RelativeError` of what leaves the layer.
struct LayerError {
  /// "embedding", "block N attention", "block N mlp" or "head".
  std::string name;
  /// When it is given the reference's input.
  double own = 0;
  /// When it is given its own model's.
  double accumulated = 0;
};

struct Quality {
  /// Those that are predicted: all but the first of each sequence.
  std::int64_t tokens = 0;
  double perplexity = 0;
  std::optional<Agreement> agreement = {};
  std::vector<LayerError> layers = {};
};

struct EvaluationOptions {
  /// Needs a reference with as many blocks, of the same width.
  bool by_layer = false;
  /// The most memory for hidden states. More text than that takes another trip through the models.
  std::int64_t state_bytes = std::int64_t{2} << 30;
  /// It may throw to abandon the work.
  std::function<void(std::int64_t done, std::int64_t total)> progress = {};
};

class PlannedModel;

/// Scores models on a text, with one block of one model in memory at a time. All run on the device,
/// in the type and on the threads that the first model gets; by default that is any GPU.
class Evaluation {
 public:
  /// Reads no weights yet.
  Evaluation(const std::vector<Subject>& models, const std::optional<Subject>& reference);
  Evaluation(const Evaluation&) = delete;
  Evaluation& operator=(const Evaluation&) = delete;
  ~Evaluation();

  /// Of each model, and then of the reference.
  [[nodiscard]] std::vector<ModelDescription> descriptions() const;

  /// One for each model. Each sequence starts with no context.
  [[nodiscard]] std::vector<Quality> run(const std::vector<std::vector<std::int32_t>>& sequences,
                                         const EvaluationOptions& options) const;

 private:
  std::vector<std::unique_ptr<const PlannedModel>> models_;
  std::unique_ptr<const PlannedModel> reference_;
  int threads_ = 0;
};

}  // namespace narrowgauge
