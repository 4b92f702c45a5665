#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "quantize/module_formats.h"
#include "quantize/own_text.h"

namespace narrowgauge {

struct QuantizerOptions {
  Recipe recipe = {};
  OutputOptions output = {};
  /// The calibration text. Without any, the model writes `own_text` if the recipe needs some.
  TokenSequences samples = {};
  OwnText own_text = {};
  /// By default the first GPU, or else the CPU.
  std::optional<Device> device = {};
  // As in `LoadOptions`.
  std::optional<DType> dtype = {};
  int threads = 0;
};

struct QuantizerReport {
  Device device;
  DType dtype = DType::f32;
  /// As `CheckpointWriter` has it.
  std::string layout = {};
  /// The number of modules of each quantized scheme, by its name.
  std::map<std::string, std::int64_t> schemes = {};
  /// Both 0 if nothing is calibrated.
  std::int64_t samples = 0;
  std::int64_t tokens = 0;
  /// The blocks, and the head if it is quantized.
  std::int64_t parts = 0;
  /// Those that an interrupted run had finished.
  std::int64_t resumed_parts = 0;
  std::vector<std::string> unreached_experts = {};
  std::vector<std::string> warnings = {};
};

/// Writes a quantized copy of a model, with one block in memory at a time.
class ModelQuantizer {
 public:
  using Progress = std::function<void(std::int64_t done, std::int64_t total)>;

  /// Makes every check that it can before any work.
  ModelQuantizer(const std::filesystem::path& folder, QuantizerOptions options);

  /// `run` may add to its experts and its warnings.
  [[nodiscard]] const QuantizerReport& report() const { return report_; }

  /// Has the model write its calibration text, if that is needed and has not been done.
  void write_text(const Progress& progress);

  /// Call it once. `progress` counts the parts that are on the disk, and may throw to stop.
  void run(const Progress& progress);

 private:
  [[nodiscard]] OutputPlan plan_output();
  [[nodiscard]] std::vector<Module> planned_modules();
  void plan_calibration(const OutputPlan& output);
  void restore(const Sweep& sweep);
  void write_part(std::int64_t index, Sweep* sweep);

  QuantizerOptions options_;
  Checkpoint source_;
  DecoderPlan plan_;
  ModuleFormats formats_;
  Context context_;
  QuantizerReport report_;
  std::optional<CheckpointWriter> writer_;
};

}  // namespace narrowgauge
