#include "checkpoint/writers/remainder.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "checkpoint/readers/producers.h"
#include "checkpoint/writers/plain_tensors.h"
#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

constexpr std::string_view kWeight = ".weight";
constexpr std::string_view kStackBias = "_bias";

std::string without(const std::string& name, std::string_view ending) {
  return name.ends_with(ending) ? name.substr(0, name.size() - ending.size()) : name;
}

bool is_table(const std::string& module) {
  constexpr auto kTables = std::to_array({"embed_tokens", "wte", "wpe"});
  return std::ranges::any_of(kTables, [&](const char* end) { return module.ends_with(end); });
}

}  // namespace

Remainder::Remainder(const std::filesystem::path& source, const OutputModules& names,
                     const std::vector<PlannedModule>& planned)
    : checkpoint_(source),
      names_(names),
      model_type_(read_model_type(read_config(source))),
      has_head_(std::ranges::none_of(
          planned, [](const PlannedModule& module) { return is_head(module.source.name); })) {
  std::set<SourceModule> replaced;
  for (const PlannedModule& module : planned) {
    replaced.insert(module.source);
  }
  const std::string family = read_config(source)["model_type"].text("");
  for (OutgoingTensor& tensor : plain_tensors(checkpoint_, family, {model_type_}).tensors) {
    const std::string name = tensor.name;
    if (names_.is_taken_apart(name) && name.ends_with(kStackBias)) {
      const Tensor biases = checkpoint_.files().at(name).load();
      std::ranges::move(outgoing_tensors(name, biases, names_), std::back_inserter(tensors_));
    } else if (names_.is_taken_apart(name)) {
      add_experts(tensor, replaced);
    } else if (!name.ends_with(kWeight) || !replaced.contains({without(name, kWeight)})) {
      tensor.name = names_.name_of(name);
      tensors_.push_back(std::move(tensor));
    }
  }
}

void Remainder::add_experts(const OutgoingTensor& stack, const std::set<SourceModule>& planned) {
  require<CheckpointError>(stack.shape.size() == 3, checkpoint_.locate(stack.name),
                           " must be a stack of experts, but has shape ", stack.shape);
  const bool transposed = names_.has_transposed_stacks();
  const std::int64_t n = stack.shape[transposed ? 2 : 1];
  const std::int64_t k = stack.shape[transposed ? 1 : 2];
  for (std::int64_t expert = 0; expert < stack.shape[0]; ++expert) {
    const SourceModule module = {.name = stack.name, .expert = expert};
    if (planned.contains(module)) {
      continue;
    }
    const StoredWeight weight =
        checkpoint_.weight({.module = stack.name,
                            .shape = Shape{n, k},
                            .transposed = transposed,
                            .weight_only = true,
                            .place = StackPlace{.expert = expert, .experts = stack.shape[0]}});
    const bool is_quantized = weight.spec.scheme.weights.has_value();
    const DType type = is_quantized ? model_type_ : weight.spec.element;
    for (const Piece& piece : names_.pieces(module, n)) {
      const Indices rows = piece.rows.empty() ? index_range(0, n, n) : piece.rows;
      const auto produce = [=](const ByteSink& sink) {
        const QuantizedWeight stored = weight.read();
        const Tensor values = is_quantized
                                  ? narrowed(weight.plain_values(stored), type, weight.location)
                                  : stored.codes();
        sink(bytes_in(take_rows(values, rows)));
      };
      const Shape shape = {std::ssize(rows), k};
      tensors_.push_back({.name = concat(piece.name, kWeight),
                          .type_name = stored_name_of(type),
                          .shape = shape,
                          .bytes = dense_bytes(type, shape),
                          .produce = produce});
    }
  }
}

std::vector<std::string> Remainder::modules() const {
  std::vector<std::string> modules;
  for (const OutgoingTensor& tensor : tensors_) {
    const std::string module = without(tensor.name, kWeight);
    const bool is_matrix = tensor.shape.size() == 2 && module != tensor.name;
    const bool is_stack = tensor.shape.size() == 3 && module.ends_with("_proj");
    if ((is_matrix && !is_table(module)) || is_stack) {
      modules.push_back(module);
    }
  }
  if (has_head_ && std::ranges::none_of(modules, is_head)) {
    modules.emplace_back("lm_head");
  }
  return modules;
}

std::vector<OutgoingTensor> outgoing_tensors(const std::string& name, const Tensor& tensor,
                                             const OutputModules& names) {
  if (!names.is_taken_apart(name)) {
    return {outgoing(names.name_of(name), tensor)};
  }
  require<CheckpointError>(name.ends_with(kStackBias) && tensor.shape().size() == 2, "tensor \"",
                           name, "\" must be the biases of a stack, but has shape ",
                           tensor.shape());
  std::vector<OutgoingTensor> biases;
  const std::int64_t n = columns_of(tensor);
  for (std::int64_t expert = 0; expert < rows_of(tensor); ++expert) {
    const Tensor row = tensor.slice(0, expert, expert + 1);
    for (const Piece& piece : names.pieces({without(name, kStackBias), expert}, n)) {
      const Tensor bias = take_columns(row, piece.rows.empty() ? index_range(0, n, n) : piece.rows);
      biases.push_back(outgoing(piece.name + ".bias", reshaped(bias, {bias.elements()})));
    }
  }
  return biases;
}

bool is_head(const std::string& module) {
  return module.ends_with("lm_head");
}

}  // namespace narrowgauge
