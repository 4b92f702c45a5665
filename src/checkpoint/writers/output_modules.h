#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/expert_names.h"
#include "checkpoint/writers/checkpoint_writer.h"
#include "formats/selection.h"

namespace narrowgauge {

/// Some rows of a source's module, as a module of the output.
struct Piece {
  std::string name;
  /// Empty for all.
  Indices rows = {};
};

/// What the source's modules become. They keep their names, except that a block's stacks are taken
/// apart if the plan has any of them. A layout may then have them joined again.
class OutputModules {
 public:
  OutputModules(std::string model_type, const std::vector<PlannedModule>& planned);

  /// Of a stack, or of its bias.
  [[nodiscard]] bool is_taken_apart(const std::string& tensor) const;
  /// Whether float stacks are `[experts, K, N]`.
  [[nodiscard]] bool has_transposed_stacks() const { return expert_names(model_type_).transposed; }

  /// One, or an expert's gate and up.
  [[nodiscard]] std::vector<Piece> pieces(const SourceModule& module, std::int64_t outputs) const;

  /// Of any other module or tensor.
  [[nodiscard]] std::string name_of(const std::string& name) const;

 private:
  std::string model_type_;
  /// What precedes "experts." where stacks are taken apart.
  std::set<std::string> mixtures_;
};

/// Blocks of several rows become a scale for each row, unless every piece has whole blocks.
[[nodiscard]] Scheme scheme_of_pieces(const Scheme& scheme, const std::vector<Piece>& pieces);

/// In the scheme that `scheme_of_pieces` gave.
[[nodiscard]] QuantizedWeight piece_of(const QuantizedWeight& weight, const Piece& piece,
                                       const Scheme& scheme);

}  // namespace narrowgauge
