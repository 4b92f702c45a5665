#include "layers/latent_forms.h"

#include <cmath>

#include "layers/attention_impl.h"
#include "layers/latent_expansion.h"

namespace narrowgauge {
namespace {

/// For heads that end with the shared channels.
AttentionOptions options_for(const Heads& heads, const LatentDefinition& definition) {
  const LatentSizes& sizes = definition.sizes;
  AttentionOptions options = {.heads = heads,
                              .rope = definition.options.rope,
                              .score = definition.options.score,
                              .mask = definition.options.mask,
                              .parallel = definition.options.parallel};
  options.score.scale = options.score.scale.value_or(1 / std::sqrt(sizes.head()));
  if (options.rope) {
    options.rope->first_channel += heads.size - sizes.shared;
  }
  return options;
}

/// Of all tensor ranks.
std::int64_t all_heads(const LatentDefinition& definition) {
  const std::shared_ptr<Collectives>& group = definition.options.parallel.tensor;
  return definition.sizes.heads * (group ? group->ranks() : 1);
}

Heads expanded_heads(const LatentDefinition& definition) {
  const LatentSizes& sizes = definition.sizes;
  return {.query = all_heads(definition),
          .key_value = all_heads(definition),
          .size = sizes.head(),
          .narrow_values = sizes.value};
}

template <class MatrixOf>
HeadProjections head_projections(const LatentDefinition& definition, const MatrixOf& matrix_of) {
  const auto read = [&](std::int64_t head) {
    return ExpertWeight{.weight = float_weight(matrix_of(head), definition.dtype)};
  };
  return {{.experts = definition.sizes.heads, .read = read}, definition.device};
}

Matrix dense_rows(const Tensor& tensor) {
  return as_matrix(tensor, "latent attention: rows");
}

/// The last channels of each head of dense rows, with a row for each head of each token.
Matrix ends_of_heads(const HeadRows& heads, std::int64_t channels, DType dtype) {
  return {heads.rows.data + bytes_of(dtype, heads.head_columns - channels),
          bytes_of(dtype, heads.head_columns)};
}

}  // namespace

AttentionOptions Absorption::options(const LatentDefinition& definition) {
  const LatentSizes& sizes = definition.sizes;
  const Heads heads = {.query = all_heads(definition),
                       .key_value = 1,
                       .size = sizes.latent_key(),
                       .narrow_values = sizes.rank};
  AttentionOptions options = options_for(heads, definition);
  options.latent = true;
  return options;
}

Absorption::Layout::Layout(const LatentSizes& sizes, const CallShape& call)
    : queries(plan.add(call.rows.count, bytes_of(call.input, sizes.heads * sizes.latent_key()))),
      results(plan.add(call.rows.count, sizes.heads * sizes.rank, call.input)) {}

Absorption::Absorption(const LatentDefinition& definition)
    : sizes_(definition.sizes),
      into_latent_(
          head_projections(definition,
                           [&](std::int64_t head) {
                             return matrix_of_head(definition.expansion.keys, head).transposed();
                           })),
      out_of_latent_(head_projections(definition, [&](std::int64_t head) {
        return matrix_of_head(definition.expansion.values, head);
      })) {}

Absorption Absorption::clone() const {
  Absorption copy = *this;
  copy.into_latent_ = into_latent_.clone();
  copy.out_of_latent_ = out_of_latent_.clone();
  return copy;
}

RowCopy Absorption::shared_channels(const CallShape& call) const {
  return {.rows = call.rows.count * sizes_.heads, .columns = sizes_.shared, .dtype = call.input};
}

Absorption::Rows Absorption::into_latent(Context& context, const CallShape& call,
                                         const Matrix& queries) const {
  const Layout layout(sizes_, call);
  std::byte* scratch = context.impl().scratch(Scratch::parts, layout.plan.bytes());
  const HeadRows given = {queries, sizes_.head()};
  const HeadRows absorbed = {layout.queries.in(scratch), sizes_.latent_key()};
  into_latent_.forward(context, call, given, absorbed);
  shared_channels(call).run(context, ends_of_heads(given, sizes_.shared, call.input), nullptr,
                            ends_of_heads(absorbed, sizes_.shared, call.input));
  return {.queries = absorbed.rows, .results = layout.results.in(scratch)};
}

void Absorption::out_of_latent(Context& context, const CallShape& call, const Rows& rows,
                               const Matrix& output) const {
  out_of_latent_.forward(context, call, {rows.results, sizes_.rank}, {output, sizes_.value});
}

void Absorption::prepare(Preparation& preparation, const CallShape& call) const {
  preparation.reserve(Scratch::parts, Layout(sizes_, call).plan.bytes());
  into_latent_.prepare(preparation, call);
  preparation.add<Prologue>(shared_channels(call).problem(/*gathered=*/false));
  out_of_latent_.prepare(preparation, call);
}

AbsorbedForm::AbsorbedForm(const LatentDefinition& definition)
    : attention_(Absorption::options(definition), definition.device), absorption_(definition) {}

void AbsorbedForm::forward(Context& context, const AttentionStep& step,
                           const LatentRows& rows) const {
  const LatentSizes& sizes = absorption_.sizes();
  const CallShape call = dense_call(step.batch.rows(), rows.output.dtype());
  const auto as_tensor = [&](const Matrix& heads, std::int64_t head_columns) {
    const std::int64_t stride = heads.row_bytes / bytes_of(call.input, 1);
    return Tensor::view(heads.data, call.input, {call.rows.count, sizes.heads * head_columns},
                        {.device = context.device(), .strides = {stride, 1}});
  };

  const Absorption::Rows latent = absorption_.into_latent(context, call, dense_rows(rows.queries));
  attention_.forward(
      context, step,
      {.queries = as_tensor(latent.queries, sizes.latent_key()), .keys = rows.latent_keys},
      as_tensor(latent.results, sizes.rank));
  absorption_.out_of_latent(context, call, latent, dense_rows(rows.output));
}

void AbsorbedForm::prepare(Preparation& preparation, const Context& context,
                           const AttentionLimits& limits) const {
  attention_.impl().prepare(preparation, context, limits);
  const std::int64_t most_rows = attention_.impl().core().split().most_rows(limits.rows);
  for (std::int64_t rows = 1; rows <= most_rows; ++rows) {
    absorption_.prepare(preparation, dense_call(rows, limits.dtype));
  }
}

bool ExpandedForm::suits(const LatentDefinition& definition) {
  const LatentSizes& sizes = definition.sizes;
  const std::optional<Window>& window = definition.options.mask.window;
  return sizes.value <= sizes.head() && sizes.head() <= Heads::kMaxSize &&
         !(window && window->shifts_positions);
}

ExpandedForm::ExpandedForm(const LatentDefinition& definition)
    : sizes_(definition.sizes),
      attention_(options_for(expanded_heads(definition), definition), definition.device),
      expansion_(
          float_weight(whole_expansion(definition.expansion, sizes_.shared), definition.dtype),
          definition.device) {}

void ExpandedForm::forward(Context& context, const AttentionBatch& batch,
                           const LatentRows& rows) const {
  const DType dtype = rows.output.dtype();
  const Shape shape = {batch.rows(), expansion_.spec().n};
  const Tensor expanded =
      Tensor::view(context.impl().scratch(Scratch::parts, dense_bytes(dtype, shape)), dtype, shape,
                   {.device = context.device()});
  expansion_.forward(context, dense_call(batch.rows(), dtype),
                     {.input = dense_rows(rows.latent_keys), .output = dense_rows(expanded)});

  const std::int64_t key_columns = sizes_.heads * sizes_.head();
  attention_.forward(context, {.batch = batch},
                     {.queries = rows.queries,
                      .keys = expanded.slice(1, 0, key_columns),
                      .values = expanded.slice(1, key_columns, shape[1])},
                     rows.output);
}

void ExpandedForm::prepare(Preparation& preparation, const Context& context,
                           AttentionLimits limits) const {
  limits.cache = nullptr;
  limits.keys = 0;
  attention_.impl().prepare(preparation, context, limits);
  const std::int64_t rows = attention_.impl().core().split().most_rows(limits.rows);
  preparation.reserve(Scratch::parts, bytes_of(limits.dtype, rows * expansion_.spec().n));
  expansion_.prepare(preparation, dense_call(rows, limits.dtype));
}

}  // namespace narrowgauge
