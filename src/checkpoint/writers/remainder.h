#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/writers/layout.h"
#include "checkpoint/writers/output_modules.h"
#include "checkpoint/writers/safetensors_writer.h"

namespace narrowgauge {

/// All of a source that a plan leaves alone, as floats and under its names in the output.
class Remainder {
 public:
  /// The source's tensors are checked now, and read only when they are written.
  Remainder(const std::filesystem::path& source, const OutputModules& names,
            const std::vector<PlannedModule>& planned);

  [[nodiscard]] const std::vector<OutgoingTensor>& tensors() const { return tensors_; }
  /// Its linear modules and stacks. The head counts even if it is tied, and has no tensor.
  [[nodiscard]] std::vector<std::string> modules() const;

 private:
  void add_experts(const OutgoingTensor& stack, const std::set<SourceModule>& planned);

  Checkpoint checkpoint_;
  const OutputModules& names_;
  /// The type that quantized modules are decoded to.
  DType model_type_;
  bool has_head_;
  std::vector<OutgoingTensor> tensors_;
};

/// A host tensor of the source's as those of the output: itself, or a stack's bias in pieces.
[[nodiscard]] std::vector<OutgoingTensor> outgoing_tensors(const std::string& name,
                                                           const Tensor& tensor,
                                                           const OutputModules& names);

[[nodiscard]] bool is_head(const std::string& module);

}  // namespace narrowgauge
