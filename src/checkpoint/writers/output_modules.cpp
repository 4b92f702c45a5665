#include "checkpoint/writers/output_modules.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/check.h"
#include "formats/weight_draft.h"

namespace narrowgauge {
namespace {

constexpr std::string_view kExperts = "experts.";

/// Empty unless the name is that of a stack, or of one of its tensors.
std::string mixture_of(const std::string& stack) {
  const std::string parent = stack.substr(0, stack.rfind('.') + 1);
  return parent.ends_with(kExperts) ? parent.substr(0, parent.size() - kExperts.size()) : "";
}

Indices half_of(std::int64_t outputs, int half, bool interleaved) {
  Indices rows(outputs / 2);
  for (std::int64_t row = 0; row < std::ssize(rows); ++row) {
    rows[row] = interleaved ? 2 * row + half : half * std::ssize(rows) + row;
  }
  return rows;
}

}  // namespace

OutputModules::OutputModules(std::string model_type, const std::vector<PlannedModule>& planned)
    : model_type_(std::move(model_type)) {
  for (const PlannedModule& module : planned) {
    if (module.source.expert) {
      const std::string mixture = mixture_of(module.source.name);
      require(!mixture.empty(), "write: ", module.source.name, " is not a stack of experts");
      mixtures_.insert(mixture);
    }
  }
}

bool OutputModules::is_taken_apart(const std::string& tensor) const {
  return mixtures_.contains(mixture_of(tensor));
}

std::vector<Piece> OutputModules::pieces(const SourceModule& module, std::int64_t outputs) const {
  if (!module.expert) {
    return {{.name = name_of(module.name)}};
  }
  const ExpertNames names = expert_names(model_type_);
  const std::string expert =
      name_of(concat(mixture_of(module.name), kExperts, *module.expert, '.'));
  if (module.name.ends_with(concat('.', kDownStack))) {
    return {{.name = concat(expert, names.down)}};
  }
  require<CheckpointError>(module.name.ends_with(concat('.', kUpStack)), module.name,
                           " is neither of the two stacks that experts have");
  return {{.name = concat(expert, names.gate), .rows = half_of(outputs, 0, names.interleaved)},
          {.name = concat(expert, names.up), .rows = half_of(outputs, 1, names.interleaved)}};
}

std::string OutputModules::name_of(const std::string& name) const {
  const std::size_t start = name.rfind(kUsualMixture);
  const std::size_t end = start + kUsualMixture.size();
  if (start == std::string::npos || !mixtures_.contains(name.substr(0, end))) {
    return name;
  }
  return concat(name.substr(0, start), expert_names(model_type_).mixture, name.substr(end));
}

Scheme scheme_of_pieces(const Scheme& scheme, const std::vector<Piece>& pieces) {
  const std::int64_t block_rows = scheme.weights ? scheme.weights->block.rows : 1;
  const auto cuts_blocks = [block_rows](const Piece& piece) {
    const Indices& rows = piece.rows;
    return block_rows > 1 && !rows.empty() &&
           (rows.front() % block_rows != 0 || rows.back() - rows.front() >= std::ssize(rows));
  };
  return std::ranges::any_of(pieces, cuts_blocks) ? with_row_scales(scheme) : scheme;
}

QuantizedWeight piece_of(const QuantizedWeight& weight, const Piece& piece, const Scheme& scheme) {
  if (piece.rows.empty()) {
    return weight;
  }
  WeightDraft draft(weight);
  if (scheme != weight.scheme()) {
    draft.widen_to_rows();
  }
  draft.select_rows(piece.rows);
  return draft.finish();
}

}  // namespace narrowgauge
