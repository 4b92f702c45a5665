#include "layers/routed_mlp.h"

#include <algorithm>

#include "core/check.h"
#include "formats/numbers.h"
#include "layers/arguments.h"
#include "layers/parameters.h"
#include "layers/partial_sums.h"
#include "layers/scratch_plan.h"

namespace narrowgauge {
namespace {

/// Makes the checks that need no expert, before any is read.
Experts build_routed(const RoutedMlpDescription& description, Device device) {
  if (description.router) {
    check_routing(description.router->routing, description.experts.all());
  }
  require(description.shared || !description.shared_gate || !description.share.has_shared(),
          "Moe: a shared gate needs a shared expert, got none");
  return {description.experts,
          device,
          {.name = "Moe", .norm = description.norm, .math = description.math}};
}

std::optional<Experts> build_shared(const RoutedMlpDescription& description,
                                    const Experts& routed) {
  if (!description.shared) {
    return std::nullopt;
  }
  Experts shared(*description.shared, routed.device(),
                 {.name = "Moe: shared", .norm = description.norm, .math = description.math});
  require(shared.hidden_size() == routed.hidden_size(), "Moe: the shared expert must take the ",
          routed.hidden_size(), " features of the others, got ", shared.hidden_size());
  return shared;
}

std::optional<NormWeights> upload_norm(const std::optional<NormWeights>& norm, Device device) {
  if (!norm) {
    return std::nullopt;
  }
  const auto parameters = [&](const Tensor& vector) {
    return upload(convert(vector, norm->norm.parameters), device);
  };
  return NormWeights{.norm = norm->norm,
                     .weight = parameters(norm->weight),
                     .bias = norm->bias ? std::optional(parameters(*norm->bias)) : std::nullopt};
}

/// The rows from `first` on, of a matrix that may be absent.
Matrix rows_from(const Matrix& matrix, std::int64_t first) {
  return matrix.data != nullptr ? Matrix{matrix.row(first), matrix.row_bytes} : matrix;
}

}  // namespace

class RoutedMlp::Pass {
 public:
  Pass(const RoutedMlp& layer, const Call& call, const Hardware& hardware)
      : layer_(layer),
        call_(call),
        slots_(layer.slots(call)),
        hidden_size_(layer.experts_.hidden_size()),
        needs_logits_(!call.given_slots || layer.router_.gates_shared()) {
    // If the norm is to be a pass of its own, one serves all the products.
    copies_input_ = !call.aligned ||
                    (layer.norm_ && needs_logits_ &&
                     layer.router_.product()->stages_input(router_call(call.tokens), hardware));

    const auto add_tokens = [&](bool needed) {
      return plan_.add(needed ? call.tokens : 0, hidden_size_, call.dtype);
    };
    const auto add_words = [&](std::int64_t count) { return plan_.add(1, count, DType::i32); };
    const std::int64_t rows = routing().rows();
    input_ = add_tokens(copies_input_);
    logits_ = plan_.add(call.tokens, layer.router_.logits(), DType::f32);
    ids_ = add_words(rows);
    weights_ = add_words(rows);
    slot_rows_ = add_words(rows);
    offsets_ = add_words(layer.experts_.all() + 1);
    row_tokens_ = add_words(rows);
    row_experts_ = add_words(rows);
    rows_ = plan_.add(rows, hidden_size_, call.dtype);
    shared_ = add_tokens(layer.shared_.has_value());
    mixture_ = add_tokens(layer.norm_after_.has_value());
    terms_ = plan_.add(layer.is_split() ? call.tokens : 0, partial_sums().row_bytes());
  }

  /// Works on the tokens of `operands` from `first` on.
  void run(Context& context, const Operands& operands, std::int64_t first) const {
    std::byte* scratch = context.impl().scratch(Scratch::experts, plan_.bytes());
    const Matrix tokens = aligned_input(context, operands, first, scratch);
    if (needs_logits_) {
      write_logits(context, tokens, logits_.in(scratch), operands.updated, first);
    }
    const Route::Operands routes = routes_in(scratch, operands, first);
    narrowgauge::run<Route>(context, routing(), routes);

    if (layer_.share_.lacks_experts()) {
      // No product writes the rows of other ranks' experts.
      const Matrix rows = rows_.in(scratch);
      context.impl().runtime().fill({rows.data, rows.row(routing().rows())}, {},
                                    context.impl().stream());
    }
    layer_.experts_.forward(context, routed_call(),
                            {.tokens = tokens,
                             .output = rows_.in(scratch),
                             .routes = routes,
                             .updated = operands.updated,
                             .first_token = first});
    Combine::Operands sum = {.rows = rows_.in(scratch),
                             .slot_rows = routes.slot_rows,
                             .weights = routes.weights,
                             .residual = rows_from(operands.residual, first),
                             .output = rows_from(operands.output, first)};
    if (layer_.shared_) {
      sum.shared = shared_.in(scratch);
      layer_.shared_->forward(context, shared_call(), {.tokens = tokens, .output = sum.shared});
    }
    if (layer_.router_.gates_shared()) {
      sum.shared_logits = routes.logits;
      sum.shared_logits.data += bytes_of(DType::f32, layer_.router_.logits() - 1);
    }
    combine(context, sum, scratch);
  }

  void prepare(Preparation& preparation, const RoutedUpdates* updates) const {
    preparation.reserve(Scratch::experts, plan_.bytes());
    if (copies_input_) {
      preparation.add<Prologue>(copying());
    }
    if (needs_logits_) {
      preparation.add<Matmul>(layer_.router_.product()->problem(router_call(call_.tokens)));
    }
    if (updates != nullptr && updates->router) {
      updates->router->prepare(preparation, router_call(call_.tokens));
    }
    preparation.add<Route>(routing());
    layer_.experts_.prepare(preparation, routed_call(), updates);
    if (layer_.shared_) {
      layer_.shared_->prepare(preparation, shared_call());
    }
    preparation.add<Combine>(combining());
    if (layer_.is_split()) {
      preparation.add<Combine>(partial_sums().rounding());
    }
    if (layer_.norm_after_) {
      preparation.add<Prologue>(norm_after(*layer_.norm_after_));
    }
  }

  [[nodiscard]] Experts::Call routed_call() const {
    return {.rows = {.count = routing().rows(),
                     .gathered = true,
                     .experts = layer_.experts_.count(),
                     .sources = call_.tokens,
                     .other_experts = layer_.experts_.all() - layer_.experts_.count()},
            .dtype = call_.dtype,
            .skips_norm = copies_input_};
  }

 private:
  [[nodiscard]] Experts::Call shared_call() const {
    return {.rows = {.count = call_.tokens}, .dtype = call_.dtype, .skips_norm = copies_input_};
  }

  [[nodiscard]] CallShape router_call(std::int64_t tokens) const {
    return {.rows = {.count = tokens},
            .input = call_.dtype,
            .output = DType::f32,
            .skips_norm = copies_input_};
  }

  [[nodiscard]] Prologue::Problem copying() const {
    return {.rows = {.count = call_.tokens},
            .columns = hidden_size_,
            .input = call_.dtype,
            .norm = layer_.norm_ ? std::optional(layer_.norm_->norm) : std::nullopt};
  }

  [[nodiscard]] Route::Problem routing() const {
    return {.tokens = call_.tokens,
            .experts = layer_.experts_.all(),
            .slots = slots_,
            .routing = call_.given_slots ? std::nullopt : layer_.router_.routing()};
  }

  [[nodiscard]] Combine::Problem combining() const {
    return {.tokens = call_.tokens,
            .slots = slots_,
            .columns = hidden_size_,
            .input = call_.dtype,
            .output = layer_.is_split() ? DType::f32 : call_.dtype};
  }

  [[nodiscard]] PartialSums partial_sums() const {
    return {.rows = call_.tokens, .columns = hidden_size_, .dtype = call_.dtype};
  }

  [[nodiscard]] Prologue::Problem norm_after(const NormWeights& norm) const {
    return {.rows = {.count = call_.tokens},
            .columns = hidden_size_,
            .input = call_.dtype,
            .norm = norm.norm,
            .adds_after_norm = true};
  }

  [[nodiscard]] Matrix aligned_input(Context& context, const Operands& operands, std::int64_t first,
                                     std::byte* scratch) const {
    Input input = {.values = rows_from(operands.input, first)};
    if (!copies_input_) {
      return input.values;
    }
    if (const std::optional<NormWeights>& norm = layer_.norm_) {
      input.norm_weight = norm->weight.data();
      input.norm_bias = data_of<void>(norm->bias);
    }
    narrowgauge::run<Prologue>(context, copying(), {.input = input, .output = input_.in(scratch)});
    return input_.in(scratch);
  }

  void write_logits(Context& context, const Matrix& tokens, const Matrix& logits,
                    std::span<const UpdatedTokens> updated, std::int64_t first) const {
    layer_.router_.product()->forward(context, router_call(call_.tokens),
                                      {.input = tokens, .output = logits});
    for (const UpdatedTokens& all : updated) {
      const UpdatedTokens own = all.among(first, call_.tokens);
      if (const std::optional<LowRankUpdate>& update = own.updates->router) {
        update->apply(
            context, router_call(own.end - own.first),
            {.input = rows_from(tokens, own.first), .output = rows_from(logits, own.first)});
      }
    }
  }

  [[nodiscard]] Route::Operands routes_in(std::byte* scratch, const Operands& operands,
                                          std::int64_t first) const {
    const auto words = [scratch](const ScratchPlan::Part& part) {
      return part.in(scratch).row<std::int32_t>(0);
    };
    const bool is_callers = operands.ids != nullptr;
    return {.logits = logits_.in(scratch),
            .selection_bias = layer_.router_.selection_bias(),
            .ids = is_callers ? operands.ids + first * slots_ : words(ids_),
            .weights =
                is_callers ? operands.weights + first * slots_ : weights_.in(scratch).row<float>(0),
            .slot_rows = words(slot_rows_),
            .offsets = words(offsets_),
            .row_tokens = words(row_tokens_),
            .row_experts = words(row_experts_)};
  }

  void add_up(Context& context, const Combine::Operands& sum, std::byte* scratch) const {
    if (!layer_.is_split()) {
      narrowgauge::run<Combine>(context, combining(), sum);
      return;
    }
    Combine::Operands own = sum;
    own.residual = {};
    own.output = terms_.in(scratch);
    narrowgauge::run<Combine>(context, combining(), own);
    for (Collectives* ranks : layer_.share_.groups()) {
      partial_sums().add_up(context, *ranks, own.output);
    }
    partial_sums().round(context, own.output, sum.residual, sum.output);
  }

  /// A norm after comes between the sum and the residual, so it takes over the latter.
  void combine(Context& context, Combine::Operands sum, std::byte* scratch) const {
    const std::optional<NormWeights>& norm = layer_.norm_after_;
    if (!norm) {
      add_up(context, sum, scratch);
      return;
    }
    const Matrix mixture = mixture_.in(scratch);
    const Prologue::Operands after = {
        .input = {.values = mixture, .norm_weight = norm->weight.data(), .residual = sum.residual},
        .output = sum.output};
    sum.residual = {};
    sum.output = mixture;
    add_up(context, sum, scratch);
    narrowgauge::run<Prologue>(context, norm_after(*norm), after);
  }

  const RoutedMlp& layer_;
  Call call_;
  std::int64_t slots_;
  std::int64_t hidden_size_;
  bool needs_logits_;
  /// Whether a first pass aligns the input, and applies the norm.
  bool copies_input_ = false;

  ScratchPlan plan_;
  ScratchPlan::Part input_;
  ScratchPlan::Part logits_;
  ScratchPlan::Part ids_;
  ScratchPlan::Part weights_;
  ScratchPlan::Part slot_rows_;
  ScratchPlan::Part offsets_;
  ScratchPlan::Part row_tokens_;
  ScratchPlan::Part row_experts_;
  ScratchPlan::Part rows_;
  ScratchPlan::Part shared_;
  ScratchPlan::Part mixture_;
  ScratchPlan::Part terms_;
};

RoutedMlp::RoutedMlp(const RoutedMlpDescription& description, Device device)
    : experts_(build_routed(description, device)),
      shared_(build_shared(description, experts_)),
      router_({.experts = experts_.all(),
               .hidden_size = experts_.hidden_size(),
               .weights = description.router,
               .shared_gate = description.shared_gate,
               .norm = description.norm},
              device),
      norm_(upload_norm(description.norm, device)),
      norm_after_(upload_norm(description.norm_after, device)),
      scratch_bytes_(description.scratch_bytes),
      share_(description.share) {}

RoutedMlp RoutedMlp::clone() const {
  RoutedMlp copy = *this;
  copy.experts_ = experts_.clone();
  if (shared_) {
    copy.shared_ = shared_->clone();
  }
  copy.router_ = router_.clone();
  return copy;
}

std::int64_t RoutedMlp::slots(const Call& call) const {
  return call.given_slots ? *call.given_slots : router_.routing().value().top_k;
}

std::int64_t RoutedMlp::tokens_at_a_time(const Call& call) const {
  const auto row_bytes = [&call](const Experts& experts) {
    return aligned_row_bytes(call.dtype, experts.hidden_size()) +
           aligned_row_bytes(call.dtype, experts.whole_inner_size());
  };
  // All ranks must arrive at the same number, and not all have the shared expert.
  const bool counts_shared = shared_ && !share_.lacks_experts();
  const std::int64_t token_bytes = slots(call) * row_bytes(experts_) +
                                   (counts_shared ? row_bytes(*shared_) : 0) +
                                   bytes_of(DType::f32, router_.logits());
  return std::max<std::int64_t>(scratch_bytes_ / token_bytes, 1);
}

void RoutedMlp::forward(Context& context, const Call& call, const Operands& operands) const {
  const std::int64_t step = tokens_at_a_time(call);
  Call batch = call;
  for (std::int64_t first = 0; first < call.tokens; first += step) {
    batch.tokens = std::min(step, call.tokens - first);
    const Pass pass(*this, batch, context.impl().hardware());
    context.impl().run_series([&] { pass.run(context, operands, first); });
  }
}

void RoutedMlp::forward(Context& context, const Activations& hidden) const {
  forward(context, {.tokens = hidden.rows, .dtype = hidden.dtype},
          {.input = hidden.values, .residual = hidden.values, .output = hidden.values});
}

void RoutedMlp::prepare(Preparation& preparation, const Call& call,
                        const RoutedUpdates* updates) const {
  const std::int64_t step = tokens_at_a_time(call);
  Call batch = call;
  for (const std::int64_t tokens : {call.tokens >= step ? step : 0, call.tokens % step}) {
    batch.tokens = tokens;
    if (tokens > 0) {
      Pass(*this, batch, preparation.hardware()).prepare(preparation, updates);
    }
  }
}

void RoutedMlp::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  prepare(preparation, {.tokens = rows, .dtype = dtype});
}

Experts::Kernels RoutedMlp::explain(const Call& call, const Hardware& hardware) const {
  Call batch = call;
  batch.tokens = std::min(call.tokens, tokens_at_a_time(call));
  return experts_.explain(Pass(*this, batch, hardware).routed_call(), hardware);
}

}  // namespace narrowgauge
