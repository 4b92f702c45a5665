#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/cache_scales.h"
#include "checkpoint/writers/output_options.h"
#include "narrowgauge/quantized_weight.h"

// Writing a quantized copy of a checkpoint, one part at a time, in a layout that other engines
// load: compressed-tensors, or else a producer's.
namespace narrowgauge {

/// A linear module, as the source names it.
struct SourceModule {
  std::string name;
  /// If that is a stack. All of a block's experts belong in one part.
  std::optional<std::int64_t> expert = {};

  auto operator<=>(const SourceModule&) const = default;
};

struct ModuleFormat {
  /// Empty for floats. No layout has act-order's `groups` or input multipliers.
  Scheme scheme = {};
  /// Activations can have one if their scale is per tensor. NVFP4's must have one.
  bool has_input_scale = false;

  bool operator==(const ModuleFormat&) const = default;
};

struct PlannedModule {
  SourceModule source;
  /// `[N, K]`.
  Shape shape;
  ModuleFormat format = {};
};

struct PlannedCache {
  /// e4m3 or i8.
  DType codes = DType::e4m3;
  bool has_scales_by_head = false;
};

/// What will be written, so that a layout can be chosen or refused before any work.
struct OutputPlan {
  /// All that the parts will bring. Leave out those that stay unchanged floats: they are copied,
  /// or decoded if the source is quantized. A tied head may be named, and is then untied.
  std::vector<PlannedModule> modules;
  std::int64_t parts = 0;
  std::optional<PlannedCache> cache = {};
  /// Whatever else decides the result: {"method", "gptq"}. A run is resumed only if these, the
  /// rest of the plan and the source's files are the same.
  std::map<std::string, std::string> settings = {};
};

using NamedTensors = std::map<std::string, Tensor>;

/// All tensors are on the host.
struct OutputPart {
  /// Each in its planned format, and `[N, K]` however the source stores it. vLLM wants q, k and v
  /// to share their input scale and NVFP4's outer scale, and so too gate and up.
  std::map<SourceModule, QuantizedWeight> modules = {};
  /// Norms and biases that replace the source's, in its shapes. They keep their type.
  NamedTensors tensors = {};
  /// By the parent of the key and value projections.
  std::map<std::string, CacheScales> cache_scales = {};
  /// What the caller needs to go on after this part. It is not in the checkpoint.
  NamedTensors state = {};
};

/// The inputs of one module, or the two numbers of inputs that an expert's modules have.
using Widths = std::set<std::int64_t>;

struct StorableScheme {
  Scheme scheme;
  /// If its groups are not those that were wanted.
  std::optional<std::string> warning = {};
};

/// The scheme to quantize modules of so many inputs to, so that other engines decode them as we
/// do. Float scales get the model's type, into which AWQ's alpha is folded. A group that does not
/// divide the inputs shrinks to one that does, or else covers the row; so do blocks of FP8.
[[nodiscard]] StorableScheme storable_scheme(const Scheme& wanted, const Widths& inputs,
                                             DType model_type);

/// Until `finish` returns, the output folder is as it was, and no folder loads that is incomplete.
/// Failures of the disk throw `CheckpointError`, and leave the finished parts for a later run.
class CheckpointWriter {
 public:
  /// Throws `InvalidArgument` if no layout holds the plan, or if the folder may not be written.
  CheckpointWriter(const std::filesystem::path& source, OutputPlan plan,
                   const OutputOptions& options);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  /// "compressed-tensors", "mxfp4", "fp8" or "qserve".
  [[nodiscard]] std::string layout() const;
  /// About engines that will not load the result.
  [[nodiscard]] std::vector<std::string> warnings() const;

  /// Including those of the run that is resumed.
  [[nodiscard]] std::int64_t finished_parts() const;
  /// The `state` of the last of them, read from its file.
  [[nodiscard]] NamedTensors saved_state() const;

  /// The next part. It is on the disk when this returns.
  void write(const OutputPart& part);

  /// Copies all that no part has replaced, with the tokenizer and the config, and moves the
  /// result into place.
  void finish();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace narrowgauge
