#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/peft_folder.h"
#include "checkpoint/weight_source.h"
#include "model/module_share.h"
#include "model/norm_plan.h"
#include "narrowgauge/model.h"

namespace narrowgauge {

/// The modules that become one projection.
struct Modules {
  /// Precedes each name.
  std::string parent;
  std::vector<std::string_view> names;
  /// The outputs of each. One module may also hold them all.
  std::vector<std::int64_t> outputs = {};
  std::int64_t inputs = 0;
  bool biased = false;
  /// Whether float weights are stored as `[K, N]`.
  bool transposed = false;
  /// If they are stacks of experts.
  std::optional<StackPlace> place = {};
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

/// What an adapter adds to a product.
struct UpdatePlan {
  struct Part {
    StoredLora lora;
    std::int64_t first_output = 0;
    /// Unless the module is whole.
    std::optional<ModuleShare> share = {};
  };

  /// That its matrices are kept in.
  DType dtype = DType::f32;
  std::vector<Part> parts = {};
  /// Whether it is added to the weight, rather than run beside it.
  bool merges = false;

  /// Of all parts together.
  [[nodiscard]] std::int64_t rank() const;
};

/// Modules that are merged into one matrix product.
struct ProductPlan {
  /// The last parts of their names: "q_proj+k_proj".
  std::string name;
  /// As it will run.
  WeightSpec spec;
  std::vector<StoredWeight> parts;
  /// The full name of each part.
  std::vector<std::string> modules = {};
  /// If those are stacks.
  std::optional<StackPlace> place = {};
  /// One for each part, or none.
  std::vector<TensorRequest> biases = {};
  /// Whether the parts are quantized and used as stored, rather than rounded to `spec`.
  bool keeps_codes = false;
  std::optional<UpdatePlan> update = {};
  /// What this rank has of each part, or none if it has all. `spec` is of that.
  std::vector<ModuleShare> shares = {};

  /// Of the whole modules.
  [[nodiscard]] const InputSide& input() const;
  [[nodiscard]] ModuleShare share(std::size_t part) const;
};

struct ProjectionPlan {
  std::string_view name;
  /// One, unless the modules' formats keep them apart.
  std::vector<ProductPlan> products = {};
  std::optional<NormPlan> norm = {};
  Epilogue epilogue = {};
  Math math = Math::exact;
  std::optional<InputSplit> split = {};

  /// No product can apply a gate that is apart from up, or an activation that an adapter precedes.
  [[nodiscard]] Epilogue product_epilogue() const {
    const bool gates_apart = epilogue.gated && products.size() > 1;
    return gates_apart || products.front().update ? Epilogue{} : epilogue;
  }
};

/// For a message: "a, b, c and 4 more".
[[nodiscard]] std::string first_few(const std::vector<std::string>& names);

// Whether two that have the same place in their blocks run the same kernels.
[[nodiscard]] bool same_format(const ProductPlan& first, const ProductPlan& second);
[[nodiscard]] bool same_format(const ProjectionPlan& first, const ProjectionPlan& second);

struct EmbeddingPlan {
  StoredWeight tokens;
  /// The rows of those that this rank has.
  Interval own_tokens = {};
  std::optional<StoredWeight> positions = {};
  DType dtype = DType::f32;
  /// Whether the tokens' rows are read from the head, and whether they stay quantized.
  bool is_head = false;
  bool is_packed = false;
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
  TensorRequest claim(TensorRequest request);

  /// Whether the source has a weight for this module or stack, in any form.
  [[nodiscard]] bool is_stored(const std::string& module) const;

  // The caller adds the norm and the epilogue.
  [[nodiscard]] ProjectionPlan projection(std::string_view name, const Modules& modules);
  [[nodiscard]] ProjectionPlan head();
  /// One module that runs as floats, however it is stored and whatever the scheme.
  [[nodiscard]] ProjectionPlan unquantized(std::string_view name, const Modules& module);

  [[nodiscard]] EmbeddingPlan embedding(const std::optional<TensorRequest>& positions);

  /// Of the attention that a projection belongs to.
  [[nodiscard]] StoredCacheScales cache_scales(const std::string& module, std::int64_t heads);

  // These three cover all that has been planned so far.
  [[nodiscard]] std::int64_t parameters() const;
  /// Leaves out a tensor whose name contains one of `ignored`.
  [[nodiscard]] std::vector<std::string> unused_tensors(std::span<const std::string> ignored) const;
  /// Throws if the config declares a quantization that no module has.
  [[nodiscard]] std::vector<std::string> warnings(std::span<const std::string> ignored) const;

 private:
  [[nodiscard]] StoredWeight claim_weight(const WeightRequest& request);
  [[nodiscard]] ProductPlan product(WeightRequest request, const std::optional<Scheme>& wanted);
  [[nodiscard]] ProductPlan product(const Modules& modules, std::size_t index,
                                    const std::optional<Scheme>& wanted);
  [[nodiscard]] DType kept_type(const WeightSpec& stored) const;
  [[nodiscard]] WeightRequest vocabulary_table(const std::string& own,
                                               const std::string& twin) const;
  [[nodiscard]] WeightRequest token_table() const;

  const WeightSource& source_;
  const LoadOptions& options_;
  Device device_;
  Vocabulary vocabulary_;
  DType checkpoint_dtype_;
  DType dtype_;

  std::set<std::string> used_;
  /// Of each module or tensor in use.
  std::map<std::string, std::int64_t> parameters_;
  std::set<std::string> warnings_;
  /// The locations of float weights that the config says are quantized.
  std::vector<std::string> unexpected_floats_;
  bool finds_quantized_ = false;
};

}  // namespace narrowgauge
