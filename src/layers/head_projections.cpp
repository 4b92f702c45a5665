#include "layers/head_projections.h"

#include <utility>

#include "formats/selection.h"

namespace narrowgauge {
namespace {

Tensor counting_to(std::int64_t last, Device device) {
  return upload(index_tensor(index_range(0, last + 1, last + 1)), device);
}

}  // namespace

HeadProjections::HeadProjections(const PackedWeights::Stack& heads, Device device)
    : HeadProjections(PackedWeights::stack(heads, device).value()) {}

HeadProjections::HeadProjections(const PackedWeights& weights)
    : stack_(weights, {}), offsets_(counting_to(rows_of(weights.packed), stack_.device())) {
  for (std::int64_t head = 0; head < rows_of(weights.packed); ++head) {
    PackedWeights own = weights;
    own.packed = weights.packed.slice(0, head, head + 1);
    heads_.emplace_back(std::move(own), ProjectionOptions{});
  }
}

HeadProjections HeadProjections::clone() const {
  return HeadProjections(stack_.clone().weights());
}

/// Each token reads all the weights again, which only a GPU makes up for with far fewer launches.
bool HeadProjections::goes_by_token(std::int64_t tokens) const {
  constexpr std::int64_t kLeastHeadsPerToken = 4;
  const std::int64_t heads = std::ssize(heads_);
  const bool saves_launches = !stack_.device().is_host() && tokens * kLeastHeadsPerToken <= heads;
  return heads <= kMaxExperts && (tokens == 1 || saves_launches);
}

CallShape HeadProjections::token_call(CallShape call) const {
  call.rows = {.count = std::ssize(heads_), .experts = std::ssize(heads_)};
  return call;
}

void HeadProjections::forward(Context& context, const CallShape& call, const HeadRows& input,
                              const HeadRows& output) const {
  if (goes_by_token(call.rows.count)) {
    const auto* offsets = static_cast<const std::int32_t*>(offsets_.data());
    for (std::int64_t token = 0; token < call.rows.count; ++token) {
      stack_.forward(context, token_call(call),
                     {.input = input.of_token(token, call.input),
                      .output = output.of_token(token, call.output),
                      .ranges = {.starts = offsets, .ends = offsets + 1}});
    }
    return;
  }
  for (std::int64_t head = 0; head < std::ssize(heads_); ++head) {
    heads_[head].forward(
        context, call,
        {.input = input.of_head(head, call.input), .output = output.of_head(head, call.output)});
  }
}

void HeadProjections::prepare(Preparation& preparation, const CallShape& call) const {
  Matmul::Problem problem =
      stack_.problem(goes_by_token(call.rows.count) ? token_call(call) : call);
  for (const bool aligned : {true, false}) {
    problem.input_aligned = aligned;
    preparation.add<Matmul>(problem);
  }
}

}  // namespace narrowgauge
