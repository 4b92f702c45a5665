#include "layers/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>

#include "core/check.h"
#include "formats/join.h"
#include "formats/numbers.h"
#include "formats/selection.h"
#include "layers/parameters.h"
#include "layers/row_copy.h"
#include "layers/scratch_plan.h"

namespace narrowgauge {
namespace {

constexpr std::array kFloatTypes = {DType::f32, DType::f16, DType::bf16};

Epilogue checked_activation(const ExpertSources& sources, std::string_view name) {
  const Epilogue& activation = sources.activation;
  require(1 <= sources.count && sources.all() <= kMaxExperts, name, ": needs 1 to ", kMaxExperts,
          " experts, got ", sources.all());
  if (const std::optional<ClampedGate>& clamp = activation.clamped_gate) {
    require(activation.gated && activation.activation == Activation::silu, name,
            ": a clamped gate needs gated experts whose activation is silu");
    require(clamp->limit > 0 && std::isfinite(clamp->alpha), name,
            ": a clamped gate needs a positive limit and a finite alpha, got ", clamp->limit,
            " and ", clamp->alpha);
  }
  return activation;
}

/// Holds weights to one shape, which is that of the first unless it is given.
class ShapeCheck {
 public:
  explicit ShapeCheck(std::string_view name, Shape shape = {})
      : name_(name), shape_(std::move(shape)) {}

  /// With its bias in fp32.
  [[nodiscard]] ExpertWeight read(const ExpertReader& reader, std::string_view part,
                                  std::int64_t expert) {
    ExpertWeight given = reader(expert);
    const std::string what = concat(name_, ": ", part, " of expert ", expert);
    const Shape& shape = given.weight.codes().shape();
    require(given.weight.out_features() > 0, what, " needs at least one row, got ", shape);
    if (shape_.empty()) {
      shape_ = shape;
    }
    require(shape == shape_, what, " must have the shape ", shape_, ", got ", shape);
    if (given.bias) {
      given.bias = host_floats(*given.bias, what + ": the bias", {shape.front()});
    }
    return given;
  }

 private:
  std::string_view name_;
  Shape shape_;
};

/// A row of the gate and one of up in turn, if their formats allow it.
std::optional<ExpertWeight> interleaved(const ExpertWeight& gate, const ExpertWeight& up) {
  if (!why_kept_apart(std::array{gate.weight, up.weight}).empty()) {
    return std::nullopt;
  }
  ExpertWeight both = {.weight = interleave(gate.weight, up.weight)};
  if (gate.bias || up.bias) {
    const std::int64_t rows = both.weight.out_features();
    both.bias = filled(rows, 0);
    for (std::int64_t row = 0; row < rows; ++row) {
      if (const std::optional<Tensor>& bias = row % 2 == 0 ? gate.bias : up.bias) {
        floats_in(*both.bias)[row] = floats_in(*bias)[row / 2];
      }
    }
  }
  return both;
}

template <class Read>
std::optional<ExpertProjection> build_product(const ExpertSources& sources, const Read& read,
                                              Device device, const ProjectionOptions& options) {
  return ExpertProjection::build({.experts = sources.count,
                                  .read = read,
                                  .repeats_first = sources.repeats_first,
                                  .math = options.math,
                                  .allocator = sources.allocator,
                                  .foreign_before = sources.foreign_before,
                                  .foreign_after = sources.foreign_after},
                                 device, options);
}

ExpertProjection build_down(const ExpertSources& sources, const Shape& shape, Device device,
                            const Experts::Options& options) {
  ShapeCheck check(options.name, shape);
  const auto read = [&](std::int64_t expert) { return check.read(sources.down, "down", expert); };
  return build_product(
             sources, read, device,
             {.math = options.math, .limits = sources.down_limits, .split = sources.split})
      .value();
}

Tensor parting_order(std::int64_t inner_size) {
  Indices order(2 * inner_size);
  for (std::int64_t column = 0; column < std::ssize(order); ++column) {
    order[column] = column % inner_size * 2 + column / inner_size;
  }
  return index_tensor(order);
}

Tensor ones_in_each_type(std::int64_t columns) {
  Tensor table =
      zero_filled(DType::u8, {std::ssize(kFloatTypes), aligned_row_bytes(DType::f32, columns)});
  const Matrix rows = as_matrix(table, "ones");
  const std::vector<float> ones(columns, 1);
  for (std::int64_t row = 0; row < std::ssize(kFloatTypes); ++row) {
    store_numbers(rows.row(row), kFloatTypes.at(row), ones);
  }
  return table;
}

}  // namespace

UpdatedTokens UpdatedTokens::among(std::int64_t start, std::int64_t count) const {
  return {.first = std::clamp<std::int64_t>(first - start, 0, count),
          .end = std::clamp<std::int64_t>(end - start, 0, count),
          .updates = updates};
}

/// The activation is the first product's epilogue, unless something must come between them: an
/// update, or a gate that is a product of its own. It is then a pass over two halves, the argument
/// and what multiplies the result, which without a gate is ones.
class Experts::Pass {
 public:
  Pass(const Experts& experts, const Call& call, bool updates_up)
      : experts_(experts), call_(call), fuses_(!updates_up && !experts.first_.gate) {
    const std::int64_t rows = call.rows.count;
    inner_ = plan_.add(rows, experts.inner_size(), call.dtype);
    narrowed_ = plan_.add(2, call.rows.experts, DType::i32);
    if (!fuses_) {
      halves_ = plan_.add(rows, 2 * experts.inner_size(), call.dtype);
    }
    if (!fuses_ && interleaves()) {
      interleaved_ = plan_.add(rows, 2 * experts.inner_size(), call.dtype);
    }
  }

  void run(Context& context, const Operands& operands) const {
    std::byte* scratch = context.impl().scratch(Scratch::layer, plan_.bytes());
    Route::Operands routes = operands.routes;
    routes.offsets += experts_.foreign_before_;
    const ExpertRanges ranges = call_.rows.experts != 0 ? routes.ranges() : ExpertRanges{};
    const CallOperands up = {.input = operands.tokens,
                             .gather = routes.row_tokens,
                             .output = (fuses_ ? inner_ : halves_).in(scratch),
                             .ranges = ranges,
                             .row_experts = routes.row_experts};
    const CallOperands down = {.input = inner_.in(scratch),
                               .output = operands.output,
                               .ranges = ranges,
                               .row_experts = routes.row_experts};

    // Each run of tokens narrows the ranges to its own rows, so the base is read once for all.
    const auto update = [&](auto target, const CallShape& shape, CallOperands product) {
      const Matrix narrowed = narrowed_.in(scratch);
      product.ranges = {narrowed.row<std::int32_t>(0), narrowed.row<std::int32_t>(1)};
      for (const UpdatedTokens& all : operands.updated) {
        const UpdatedTokens tokens = all.among(operands.first_token, call_.rows.sources);
        const std::optional<LowRankUpdate>& change = tokens.updates->*target;
        if (change && tokens.first < tokens.end) {
          narrow(context, routes, tokens, narrowed);
          change->apply(context, shape, product);
        }
      }
    };

    if (fuses_) {
      experts_.first_.up.forward(context, up_call(), up);
    } else {
      write_halves(context, up, interleaved_.in(scratch));
      update(&RoutedUpdates::up, up_call(), up);
      narrowgauge::run<Prologue>(context, activating(),
                                 {.input = {.values = up.output}, .output = down.input});
    }
    experts_.down_.forward(context, down_call(), down);
    update(&RoutedUpdates::down, down_call(), down);
  }

  void prepare(Preparation& preparation, const RoutedUpdates* updates) const {
    preparation.reserve(Scratch::layer, plan_.bytes());
    experts_.first_.up.prepare(preparation, up_call());
    experts_.down_.prepare(preparation, down_call());
    if (const std::optional<ExpertProjection>& gate = experts_.first_.gate) {
      gate->prepare(preparation, up_call());
    } else if (!fuses_) {
      preparation.add<Prologue>(interleaves() ? parting() : ones().problem(false));
    }
    if (!fuses_) {
      preparation.add<Prologue>(activating());
    }
    if (updates == nullptr) {
      return;
    }
    preparation.add<NarrowRoutes>({.experts = call_.rows.experts});
    if (updates->up) {
      updates->up->prepare(preparation, up_call());
    }
    if (updates->down) {
      updates->down->prepare(preparation, down_call());
    }
  }

  [[nodiscard]] CallShape up_call() const {
    return {.rows = call_.rows,
            .input = call_.dtype,
            .output = call_.dtype,
            .skips_norm = call_.skips_norm,
            .skips_activation = !fuses_};
  }

  [[nodiscard]] CallShape down_call() const {
    return {.rows = call_.rows.in_place(), .input = call_.dtype, .output = call_.dtype};
  }

 private:
  [[nodiscard]] bool interleaves() const { return experts_.gated() && !experts_.first_.gate; }

  [[nodiscard]] Prologue::Problem parting() const {
    const std::int64_t columns = 2 * experts_.inner_size();
    return {.rows = {.count = call_.rows.count},
            .columns = columns,
            .input = call_.dtype,
            .column_map = {.reordered_from = columns}};
  }

  [[nodiscard]] RowCopy ones() const {
    return {.rows = call_.rows.count, .columns = experts_.inner_size(), .dtype = call_.dtype};
  }

  [[nodiscard]] Prologue::Problem activating() const {
    return {.rows = {.count = call_.rows.count},
            .columns = experts_.inner_size(),
            .input = call_.dtype,
            .gate = experts_.activation_.activation,
            .clamped_gate = experts_.activation_.clamped_gate};
  }

  void write_halves(Context& context, CallOperands operands, const Matrix& interleaved) const {
    const FirstProducts& products = experts_.first_;
    const Tensor& table = experts_.halving_table_;
    const Matrix first = operands.output;
    const Matrix second = from_column(first, experts_.inner_size(), call_.dtype);
    const auto multiply = [&](const ExpertProjection& product, const Matrix& output) {
      operands.output = output;
      product.forward(context, up_call(), operands);
    };
    if (products.gate) {
      multiply(*products.gate, first);
      multiply(products.up, second);
    } else if (interleaves()) {
      multiply(products.up, interleaved);
      const Input input = {.values = interleaved,
                           .order = static_cast<const std::int32_t*>(table.data())};
      narrowgauge::run<Prologue>(context, parting(), {.input = input, .output = first});
    } else {
      multiply(products.up, first);
      const std::int64_t type = std::ranges::find(kFloatTypes, call_.dtype) - kFloatTypes.begin();
      ones().run(context, {.data = as_matrix(table, "ones").row(type)}, nullptr, second);
    }
  }

  void narrow(Context& context, const Route::Operands& routes, const UpdatedTokens& tokens,
              const Matrix& narrowed) const {
    narrowgauge::run<NarrowRoutes>(context, {.experts = call_.rows.experts},
                                   {.offsets = routes.offsets,
                                    .row_tokens = routes.row_tokens,
                                    .first_token = static_cast<std::int32_t>(tokens.first),
                                    .end_token = static_cast<std::int32_t>(tokens.end),
                                    .starts = narrowed.row<std::int32_t>(0),
                                    .ends = narrowed.row<std::int32_t>(1)});
  }

  const Experts& experts_;
  Call call_;
  bool fuses_;
  ScratchPlan plan_;
  ScratchPlan::Part inner_;
  ScratchPlan::Part narrowed_;
  ScratchPlan::Part halves_;
  ScratchPlan::Part interleaved_;
};

Experts::Experts(const ExpertSources& sources, Device device, const Options& options)
    : count_(sources.count),
      all_(sources.all()),
      foreign_before_(sources.foreign_before),
      activation_(checked_activation(sources, options.name)),
      first_(build_first(sources, device, options)),
      down_(build_down(sources, {first_.up.front().spec().k, first_outputs()}, device, options)),
      whole_inner_size_(sources.split ? sources.split->shares.back().end() : inner_size()),
      halving_table_(upload(gated() ? parting_order(inner_size()) : ones_in_each_type(inner_size()),
                            device)) {}

Experts::FirstProducts Experts::build_first(const ExpertSources& sources, Device device,
                                            const Options& options) {
  ProjectionOptions product = {.norm = options.norm,
                               .epilogue = sources.activation,
                               .math = options.math,
                               .limits = sources.up_limits};
  ShapeCheck check(options.name);
  const auto gate = [&](std::int64_t expert) { return check.read(sources.gate, "gate", expert); };
  const auto up = [&](std::int64_t expert) { return check.read(sources.up, "up", expert); };
  if (!sources.gate) {
    return {.gate = {}, .up = build_product(sources, up, device, product).value()};
  }
  const auto both = [&](std::int64_t expert) {
    const ExpertWeight first = gate(expert);
    return interleaved(first, up(expert));
  };
  if (std::optional<ExpertProjection> joined = build_product(sources, both, device, product)) {
    return {.gate = {}, .up = std::move(*joined)};
  }
  product.epilogue = {};
  return {.gate = build_product(sources, gate, device, product),
          .up = build_product(sources, up, device, product).value()};
}

std::int64_t Experts::first_outputs() const {
  return first_.up.front().problem({}).output_columns();
}

Experts Experts::clone() const {
  Experts copy = *this;
  if (first_.gate) {
    copy.first_.gate = first_.gate->clone();
  }
  copy.first_.up = first_.up.clone();
  copy.down_ = down_.clone();
  return copy;
}

void Experts::forward(Context& context, const Call& call, const Operands& operands) const {
  const bool updates_up = std::ranges::any_of(
      operands.updated, [](const UpdatedTokens& tokens) { return tokens.updates->up.has_value(); });
  Pass(*this, call, updates_up).run(context, operands);
}

void Experts::prepare(Preparation& preparation, const Call& call,
                      const RoutedUpdates* updates) const {
  Pass(*this, call, updates != nullptr && updates->up).prepare(preparation, updates);
}

Experts::Kernels Experts::explain(const Call& call, const Hardware& hardware) const {
  const Pass pass(*this, call, false);
  return {.up = first_.up.explain(pass.up_call(), hardware),
          .down = down_.explain(pass.down_call(), hardware)};
}

}  // namespace narrowgauge
