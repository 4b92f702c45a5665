#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/weight_source.h"
#include "model/norm_plan.h"
#include "narrowgauge/model.h"

namespace narrowgauge {

/// The modules that become one projection.
struct Modules {
  /// Precedes each name.
  std::string parent;
  std::vector<std::string_view> names;
  /// The outputs of each. One module may also hold them all.
  std::vector<std::int64_t> outputs;
  std::int64_t inputs = 0;
  bool biased = false;
  /// Whether float weights are stored as `[K, N]`.
  bool transposed = false;
};

/// The two modules that have a row for each token.
struct Vocabulary {
  std::string embedding;
  std::string head;
  /// `[tokens, hidden size]`.
  Shape shape;
  /// Whether they may be stored as one, under either name.
  bool tied = false;
};

struct ProjectionPlan {
  std::string_view name;
  WeightSpec spec = {};
  /// The parts that are merged: interleaved if the epilogue is gated, else one after another.
  std::vector<TensorRequest> weights = {};
  /// One for each part, or none.
  std::vector<TensorRequest> biases = {};
  std::optional<NormPlan> norm = {};
  Epilogue epilogue = {};
  Math math = Math::exact;
};

/// Whether two projections in the same place of their blocks run the same kernels.
[[nodiscard]] bool same_format(const ProjectionPlan& first, const ProjectionPlan& second);

struct EmbeddingPlan {
  TensorRequest tokens;
  std::optional<TensorRequest> positions = {};
  DType dtype = DType::f32;
};

/// Decides what becomes of a checkpoint's modules, whatever the architecture that they belong to,
/// and keeps account of the tensors in use.
class ModulePlanner {
 public:
  ModulePlanner(const WeightSource& source, const LoadOptions& options, Device device,
                Vocabulary vocabulary);

  [[nodiscard]] DType checkpoint_dtype() const { return checkpoint_dtype_; }
  /// Of activations.
  [[nodiscard]] DType dtype() const { return dtype_; }

  /// Checks a float tensor and notes that it is used.
  DType claim(const TensorRequest& request);

  // The caller adds the norm and the epilogue.
  [[nodiscard]] ProjectionPlan projection(std::string_view name, const Modules& modules);
  [[nodiscard]] ProjectionPlan head();

  [[nodiscard]] EmbeddingPlan embedding(const std::optional<TensorRequest>& positions);

  // These two cover all that has been planned so far.
  [[nodiscard]] std::int64_t parameters() const;
  /// A tensor may go unused without a warning if its name ends in one of `ignored_endings`.
  [[nodiscard]] std::vector<std::string> warnings(
      std::span<const std::string_view> ignored_endings) const;

 private:
  [[nodiscard]] DType kept_type(DType stored) const;
  [[nodiscard]] WeightSpec spec(const std::optional<Scheme>& wanted, DType stored,
                                const Shape& shape) const;
  [[nodiscard]] TensorRequest vocabulary_table(const std::string& own,
                                               const std::string& twin) const;

  const WeightSource& source_;
  const LoadOptions& options_;
  Device device_;
  Vocabulary vocabulary_;
  DType checkpoint_dtype_;
  DType dtype_;
  /// The elements of each tensor in use.
  std::map<std::string, std::int64_t> claimed_;
};

}  // namespace narrowgauge
