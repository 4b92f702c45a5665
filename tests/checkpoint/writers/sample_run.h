#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/files.h"
#include "checkpoint/writers/checkpoint_writer.h"

namespace narrowgauge::test {

/// A source of two blocks with one module each, and what a quantizer would make of it.
struct SampleRun {
  static constexpr std::int64_t kOutputs = 160;
  static constexpr std::int64_t kInputs = 256;

  /// One format for each block.
  explicit SampleRun(const std::vector<ModuleFormat>& formats);

  [[nodiscard]] static std::string module(std::int64_t block);

  /// From where an interrupted run left off, if the options resume it.
  void write(const OutputOptions& options) const;

  TemporaryFolder source;
  OutputPlan plan;
  std::vector<OutputPart> parts;
};

/// With the calibrated values that the format asks for.
[[nodiscard]] QuantizedWeight in_format(const Tensor& values, const ModuleFormat& format);

/// The bytes of every file under a folder, by its path from there. Those of folders end in '/'.
using FolderContents = std::map<std::string, std::string>;
[[nodiscard]] FolderContents contents_of(const std::filesystem::path& folder);

}  // namespace narrowgauge::test
