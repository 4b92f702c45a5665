#include "layers/dispatch.h"

#include <algorithm>
#include <optional>
#include <type_traits>
#include <utility>

#include "core/check.h"
#include "layers/staging.h"

namespace narrowgauge {
namespace {

template <class Op>
constexpr bool kCanStage = std::is_same_v<Op, Matmul>;

/// A kernel, and its answer to a problem.
template <class Op>
struct Offer {
  const Kernel<Op>* kernel = nullptr;
  Refusal refusal = {};
  /// If the answer is to what is left after a prologue, the problem whose prologue that is.
  std::optional<typename Op::Problem> staged = {};
};

template <class Op>
Offer<Op> ask(const Kernel<Op>* kernel, const typename Op::Problem& problem,
              const Hardware& hardware) {
  const Refusal refusal = kernel->refusal(problem, hardware);
  if constexpr (kCanStage<Op>) {
    const bool gathers_first = kernel->prefers_gathered_rows(problem);
    if ((refusal || gathers_first) && !problem.input_quantized()) {
      Matmul::Problem staged = problem;
      staged.gathers_first = gathers_first;
      return {.kernel = kernel,
              .refusal = kernel->refusal(staged.after_prologue(), hardware),
              .staged = staged};
    }
  }
  return {.kernel = kernel, .refusal = refusal};
}

template <class Op>
KernelList<Op> candidates(const Hardware& hardware, std::string_view forced) {
  const KernelList<Op> kernels = backend_of(hardware.kind).template kernels<Op>();
  if (forced.empty()) {
    return kernels;
  }
  const auto found = std::ranges::find(kernels, forced, &Kernel<Op>::name);
  if (found == kernels.end()) {
    std::vector<std::string_view> names;
    for (const Kernel<Op>* kernel : kernels) {
      names.push_back(kernel->name());
    }
    throw InvalidArgument(concat(Op::kName, ": unknown kernel '", forced, "' for ", hardware.name,
                                 "; choose from ", comma_separated(names)));
  }
  return {found, 1};
}

/// The first offer that is not a refusal. Allocates only to throw.
template <class Op>
Offer<Op> select(const typename Op::Problem& problem, const Hardware& hardware,
                 std::string_view forced) {
  const KernelList<Op> kernels = candidates<Op>(hardware, forced);
  for (const Kernel<Op>* kernel : kernels) {
    if (const Offer<Op> offer = ask(kernel, problem, hardware); !offer.refusal) {
      return offer;
    }
  }
  std::string message = concat(Op::kName, ": no kernel takes this problem on ", hardware.name);
  for (const Kernel<Op>* kernel : kernels) {
    message +=
        concat("; ", kernel->name(), ": ", ask(kernel, problem, hardware).refusal.value_or(""));
  }
  throw InvalidArgument(message);
}

}  // namespace

template <class Op>
void run(Context& context, const typename Op::Problem& problem,
         const typename Op::Operands& operands, std::string_view forced) {
  if (problem.empty()) {
    return;
  }
  const Hardware& hardware = context.impl().hardware();
  const Offer<Op> offer = select<Op>(problem, hardware, forced);
  const auto launch = [&](const typename Op::Problem& accepted, const typename Op::Operands& data) {
    const std::int64_t scratch_bytes = offer.kernel->scratch_bytes(accepted, hardware);
    offer.kernel->run(accepted, data, context.impl().execution(scratch_bytes));
  };
  if constexpr (kCanStage<Op>) {
    if (offer.staged) {
      launch(offer.staged->after_prologue(), stage(context, *offer.staged, operands));
      return;
    }
  }
  launch(problem, operands);
}

template <class Op>
KernelChoice choose(const typename Op::Problem& problem, const Hardware& hardware,
                    std::string_view forced) {
  const Offer<Op> chosen = select<Op>(problem, hardware, forced);
  KernelChoice choice = {.kernel = std::string(chosen.kernel->name()),
                         .stages_input = chosen.staged.has_value(),
                         .refusals = {}};
  for (const Kernel<Op>* kernel : candidates<Op>(hardware, forced)) {
    const Refusal refusal = ask(kernel, problem, hardware).refusal;
    if (!refusal) {
      break;
    }
    choice.refusals.push_back(
        {.kernel = std::string(kernel->name()), .reason = std::string(*refusal)});
  }
  return choice;
}

bool stages_input(const Matmul::Problem& problem, const Hardware& hardware,
                  std::string_view forced) {
  return select<Matmul>(problem, hardware, forced).staged.has_value();
}

Preparation::Preparation(Hardware hardware) : hardware_(std::move(hardware)) {}

template <class Op>
void Preparation::add(const typename Op::Problem& problem, std::string_view forced) {
  if (problem.empty()) {
    return;
  }
  const Offer<Op> offer = select<Op>(problem, hardware_, forced);
  typename Op::Problem accepted = problem;
  if constexpr (kCanStage<Op>) {
    if (offer.staged) {
      prepare_stage(*this, *offer.staged);
      accepted = offer.staged->after_prologue();
    }
  }
  reserve(Scratch::kernel, offer.kernel->scratch_bytes(accepted, hardware_));
  for (Program& program : offer.kernel->programs(accepted, hardware_)) {
    programs_.insert(std::move(program));
  }
}

void Preparation::reserve(Scratch area, std::int64_t bytes) {
  std::int64_t& reserved = scratch_bytes_.at(static_cast<std::size_t>(area));
  reserved = std::max(reserved, bytes);
}

void Preparation::finish(Context& context) const {
  for (std::size_t area = 0; area < scratch_bytes_.size(); ++area) {
    context.impl().scratch(static_cast<Scratch>(area), scratch_bytes_[area]);
  }
  context.impl().runtime().load(std::vector(programs_.begin(), programs_.end()));
}

#define NARROWGAUGE_DISPATCH(Op)                                                              \
  template void run<Op>(Context&, const Op::Problem&, const Op::Operands&, std::string_view); \
  template KernelChoice choose<Op>(const Op::Problem&, const Hardware&, std::string_view);    \
  template void Preparation::add<Op>(const Op::Problem&, std::string_view)

NARROWGAUGE_DISPATCH(Prologue);
NARROWGAUGE_DISPATCH(Matmul);
NARROWGAUGE_DISPATCH(CacheAppend);
NARROWGAUGE_DISPATCH(Attend);
NARROWGAUGE_DISPATCH(Embedding);
NARROWGAUGE_DISPATCH(Sampling);
NARROWGAUGE_DISPATCH(BlockQuantize);
NARROWGAUGE_DISPATCH(BlockDequantize);
NARROWGAUGE_DISPATCH(GroupNorm);
NARROWGAUGE_DISPATCH(CacheMove);
NARROWGAUGE_DISPATCH(Route);
NARROWGAUGE_DISPATCH(NarrowRoutes);
NARROWGAUGE_DISPATCH(Combine);
NARROWGAUGE_DISPATCH(MeasureColumns);
NARROWGAUGE_DISPATCH(AddProducts);
NARROWGAUGE_DISPATCH(GatherSymmetric);
NARROWGAUGE_DISPATCH(FactorRows);
NARROWGAUGE_DISPATCH(ScoreRounding);
NARROWGAUGE_DISPATCH(RoundInputs);

}  // namespace narrowgauge
