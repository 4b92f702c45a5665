#include "layers/moe_split.h"

#include <numeric>
#include <string>
#include <utility>

#include "core/check.h"
#include "layers/shares.h"

namespace narrowgauge {
namespace {

/// A part of a weight of another shape would pass for sound.
void check_shapes(const ExpertReader& reader, std::int64_t experts, const Shape& shape,
                  std::string_view what) {
  for (std::int64_t expert = 0; reader && expert < experts; ++expert) {
    const auto [weight, bias] = reader(expert);
    require(weight.codes().shape() == shape, what, " of expert ", expert, " must have the shape ",
            shape, ", got ", weight.codes().shape());
    require(!bias || bias->shape() == Shape{shape.front()}, what, " of expert ", expert, " needs ",
            shape.front(), " biases, got ", bias ? bias->shape() : Shape{});
  }
}

/// `[F, H]`.
Shape checked_shape(const ExpertSources& sources, std::string_view name) {
  require(sources.count > 0, name, ": needs 1 to ", kMaxExperts, " experts, got 0");
  const Shape shape = sources.up(0).weight.codes().shape();
  check_shapes(sources.gate, sources.count, shape, concat(name, ": gate"));
  check_shapes(sources.up, sources.count, shape, concat(name, ": up"));
  check_shapes(sources.down, sources.count, {shape[1], shape[0]}, concat(name, ": down"));
  return shape;
}

ExpertReader reader_of_part(ExpertReader whole, const WeightPart& part) {
  if (!whole) {
    return nullptr;
  }
  return [whole = std::move(whole), part](std::int64_t expert) {
    ExpertWeight read = whole(expert);
    read.weight = part_of(read.weight, part);
    if (read.bias) {
      read.bias = read.bias->slice(0, part.outputs.first, part.outputs.end());
    }
    return read;
  };
}

void split_width(ExpertSources& sources, const std::shared_ptr<Collectives>& ranks,
                 std::string_view name) {
  const Shape shape = checked_shape(sources, name);
  if (!ranks) {
    return;
  }
  std::int64_t unit = 1;
  for (std::int64_t expert = 0; expert < sources.count; ++expert) {
    const QuantizedWeight down = sources.down(expert).weight;
    unit = std::lcm(unit, expert_input_unit(down.scheme(), down.tensors().groups.has_value(),
                                            down.tensors().input_scale.has_value()));
  }
  const std::vector<Interval> shares =
      inner_shares(shape[0], unit, ranks->ranks(), concat(name, ": an expert's inner features"));
  const Interval inner = shares.at(ranks->rank());
  const Interval hidden = {.count = shape[1]};
  sources.gate = reader_of_part(sources.gate, {.outputs = inner, .inputs = hidden});
  sources.up = reader_of_part(sources.up, {.outputs = inner, .inputs = hidden});
  sources.down = reader_of_part(sources.down, {.outputs = hidden, .inputs = inner});
  sources.split = InputSplit{.ranks = ranks, .shares = shares, .sums = false};
}

void keep_experts(ExpertSources& sources, const Interval& own) {
  for (ExpertReader* reader : {&sources.gate, &sources.up, &sources.down}) {
    if (*reader) {
      *reader = [all = *reader, own](std::int64_t expert) { return all(own.first + expert); };
    }
  }
  sources.foreign_before = own.first;
  sources.foreign_after = sources.count - own.end();
  sources.count = own.count;
}

}  // namespace

void keep_share(RoutedMlpDescription& description, const Parallel& parallel) {
  const MixtureShare& share = description.share = MixtureShare(parallel);
  if (share.groups().empty()) {
    return;
  }
  require(description.shared || !description.shared_gate,
          "Moe: a shared gate needs a shared expert, got none");
  split_width(description.experts, share.routed_ranks(), "Moe");
  keep_experts(description.experts, share.experts(description.experts.count, "Moe: the experts"));
  if (description.shared) {
    split_width(*description.shared, share.shared_ranks(), "Moe: shared");
  }
  if (!share.has_shared()) {
    description.shared.reset();
  }
}

}  // namespace narrowgauge
