#include "checkpoint/writers/expert_joiner.h"

#include <algorithm>
#include <map>
#include <utility>

#include "checkpoint/expert_stack.h"
#include "core/check.h"
#include "core/parallel.h"

namespace narrowgauge {
namespace {

/// One tensor of a stack, as the experts' own.
struct StackParts {
  /// For each expert: its gate and up, or its down.
  std::int64_t modules = 1;
  bool interleaved = false;
  bool transposed = false;
  /// By the expert's number times `modules`, plus 1 for up.
  std::map<std::int64_t, OutgoingTensor> parts = {};

  [[nodiscard]] const OutgoingTensor& first() const { return parts.begin()->second; }
  [[nodiscard]] std::int64_t experts() const { return std::ssize(parts) / modules; }
  [[nodiscard]] std::int64_t rows() const { return modules * first().shape.front(); }
};

/// A block's, by their names.
using Stacks = std::map<std::string, StackParts>;

std::string stack_name(const ExpertPath& path, const ExpertNames& names) {
  return concat(path.parent, path.module == names.down ? kDownStack : kUpStack);
}

void add_part(Stacks& stacks, const ExpertPath& path, const ExpertNames& names,
              OutgoingTensor tensor) {
  StackParts& stack = stacks[stack_name(path, names) + stack_suffix(path.suffix)];
  stack.modules = path.module == names.down ? 1 : 2;
  stack.interleaved = names.interleaved;
  stack.transposed = names.transposed && path.suffix == ".weight" && tensor.shape.size() == 2;
  const std::int64_t place = path.expert * stack.modules + (path.module == names.up ? 1 : 0);
  stack.parts.emplace(place, std::move(tensor));
}

bool is_whole(const StackParts& stack) {
  const OutgoingTensor& first = stack.first();
  const auto is_alike = [&first](const auto& entry) {
    return entry.second.type_name == first.type_name && entry.second.shape == first.shape;
  };
  const std::int64_t places = stack.parts.rbegin()->first + 1;
  return places == stack.experts() * stack.modules && places == std::ssize(stack.parts) &&
         !first.shape.empty() && first.bytes > 0 && std::ranges::all_of(stack.parts, is_alike);
}

std::vector<std::byte> produced_bytes(const OutgoingTensor& tensor) {
  std::vector<std::byte> bytes;
  bytes.reserve(tensor.bytes);
  tensor.produce([&bytes](std::span<const std::byte> piece) {
    bytes.insert(bytes.end(), piece.begin(), piece.end());
  });
  return bytes;
}

std::vector<std::byte> joined_rows(const StackParts& stack, std::int64_t expert) {
  const std::int64_t rows = stack.first().shape.front();
  const std::int64_t row_bytes = stack.first().bytes / rows;
  std::vector<std::byte> joined(stack.rows() * row_bytes);
  for (std::int64_t module = 0; module < stack.modules; ++module) {
    const std::vector own = produced_bytes(stack.parts.at(expert * stack.modules + module));
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t to =
          stack.interleaved ? row * stack.modules + module : module * rows + row;
      std::copy_n(&own[row * row_bytes], row_bytes, &joined[to * row_bytes]);
    }
  }
  return joined;
}

std::vector<std::byte> transposed_bytes(std::span<const std::byte> matrix, std::int64_t rows,
                                        std::int64_t columns) {
  const std::int64_t width = std::ssize(matrix) / (rows * columns);
  std::vector<std::byte> result(matrix.size());
  parallel_for({.items = columns, .item_cost = rows}, [&](std::int64_t column) {
    for (std::int64_t row = 0; row < rows; ++row) {
      std::copy_n(&matrix[(row * columns + column) * width], width,
                  &result[(column * rows + row) * width]);
    }
  });
  return result;
}

OutgoingTensor as_stack(const std::string& name, const StackParts& stack) {
  Shape shape = stack.first().shape;
  shape.front() = stack.rows();
  if (stack.transposed) {
    std::ranges::reverse(shape);
  }
  shape.insert(shape.begin(), stack.experts());
  const auto produce = [stack](const ByteSink& sink) {
    for (std::int64_t expert = 0; expert < stack.experts(); ++expert) {
      std::vector<std::byte> bytes = joined_rows(stack, expert);
      if (stack.transposed) {
        bytes = transposed_bytes(bytes, stack.rows(), stack.first().shape.back());
      }
      sink(bytes);
    }
  };
  return {.name = name,
          .type_name = stack.first().type_name,
          .shape = shape,
          .bytes = stack.first().bytes * std::ssize(stack.parts),
          .produce = produce};
}

void add_block(std::vector<OutgoingTensor>& tensors, const Stacks& stacks) {
  const bool joins = std::ranges::all_of(stacks, is_whole, &Stacks::value_type::second);
  for (const auto& [name, stack] : stacks) {
    if (joins) {
      tensors.push_back(as_stack(name, stack));
      continue;
    }
    for (const auto& [place, part] : stack.parts) {
      tensors.push_back(part);
    }
  }
}

}  // namespace

ExpertJoiner::ExpertJoiner(const std::string& model_type, const std::vector<std::string>& apart)
    : names_(expert_names(model_type)) {
  for (const std::string& module : apart) {
    if (const std::optional<ExpertPath> path = expert_path_in(module)) {
      parents_apart_.insert(path->parent);
    }
  }
}

std::string ExpertJoiner::name_of(const std::string& module) const {
  const std::optional<ExpertPath> path = joined_path(module);
  return path ? stack_name(*path, names_) : module;
}

std::vector<OutgoingTensor> ExpertJoiner::join(std::vector<OutgoingTensor> tensors) const {
  std::vector<OutgoingTensor> joined;
  std::map<std::string, Stacks> blocks;
  for (OutgoingTensor& tensor : tensors) {
    if (const std::optional<ExpertPath> path = joined_path(tensor.name)) {
      add_part(blocks[path->parent], *path, names_, std::move(tensor));
    } else {
      joined.push_back(std::move(tensor));
    }
  }
  for (const auto& [parent, stacks] : blocks) {
    add_block(joined, stacks);
  }
  return joined;
}

std::optional<ExpertPath> ExpertJoiner::joined_path(const std::string& name) const {
  std::optional<ExpertPath> path = expert_path_in(name);
  if (!path || parents_apart_.contains(path->parent)) {
    return std::nullopt;
  }
  const bool has_stack =
      path->module == names_.gate || path->module == names_.up || path->module == names_.down;
  return has_stack ? path : std::nullopt;
}

}  // namespace narrowgauge
