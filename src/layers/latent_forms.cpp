#include "layers/latent_forms.h"

#include <cmath>
#include <utility>
#include <vector>

#include "layers/attention_impl.h"
#include "layers/latent_expansion.h"
#include "layers/row_copy.h"

namespace narrowgauge {
namespace {

/// For heads that end with the shared channels.
AttentionOptions options_for(const Heads& heads, const LatentDefinition& definition) {
  const LatentSizes& sizes = definition.sizes;
  AttentionOptions options = {.heads = heads,
                              .rope = definition.options.rope,
                              .score = definition.options.score,
                              .mask = definition.options.mask};
  options.score.scale = options.score.scale.value_or(1 / std::sqrt(sizes.head()));
  if (options.rope) {
    options.rope->first_channel += heads.size - sizes.shared;
  }
  return options;
}

AttentionOptions absorbed_options(const LatentDefinition& definition) {
  const LatentSizes& sizes = definition.sizes;
  const Heads heads = {.query = sizes.heads,
                       .key_value = 1,
                       .size = sizes.latent_key(),
                       .narrow_values = sizes.rank};
  AttentionOptions options = options_for(heads, definition);
  options.latent = true;
  return options;
}

Heads expanded_heads(const LatentSizes& sizes) {
  return {.query = sizes.heads,
          .key_value = sizes.heads,
          .size = sizes.head(),
          .narrow_values = sizes.value};
}

template <class MatrixOf>
HeadProjections head_projections(const LatentDefinition& definition, const MatrixOf& matrix_of) {
  std::vector<Projection> heads;
  for (std::int64_t head = 0; head < definition.sizes.heads; ++head) {
    heads.emplace_back(float_weight(matrix_of(head), definition.dtype), definition.device);
  }
  return HeadProjections(std::move(heads));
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

AbsorbedForm::Layout::Layout(const LatentSizes& sizes, std::int64_t rows, DType dtype)
    : queries(plan.add(rows, bytes_of(dtype, sizes.heads * sizes.latent_key()))),
      results(plan.add(rows, bytes_of(dtype, sizes.heads * sizes.rank))) {}

AbsorbedForm::AbsorbedForm(const LatentDefinition& definition)
    : sizes_(definition.sizes),
      attention_(absorbed_options(definition), definition.device),
      into_latent_(
          head_projections(definition,
                           [&](std::int64_t head) {
                             return matrix_of_head(definition.expansion.keys, head).transposed();
                           })),
      out_of_latent_(head_projections(definition, [&](std::int64_t head) {
        return matrix_of_head(definition.expansion.values, head);
      })) {}

void AbsorbedForm::forward(Context& context, const AttentionStep& step,
                           const LatentRows& rows) const {
  const std::int64_t count = step.batch.rows();
  const DType dtype = rows.output.dtype();
  const Layout layout(sizes_, count, dtype);
  std::byte* scratch = context.impl().scratch(Scratch::parts, layout.plan.bytes());
  const HeadRows given = {dense_rows(rows.queries), sizes_.head()};
  const HeadRows queries = {layout.queries.in(scratch), sizes_.latent_key()};
  const HeadRows results = {layout.results.in(scratch), sizes_.rank};
  const auto as_tensor = [&](const HeadRows& heads) {
    return Tensor::view(heads.rows.data, dtype, {count, sizes_.heads * heads.head_columns},
                        {.device = context.device()});
  };

  into_latent_.forward(context, dense_call(count, dtype), given, queries);
  const RowCopy shared = {.rows = count * sizes_.heads, .columns = sizes_.shared, .dtype = dtype};
  shared.run(context, ends_of_heads(given, sizes_.shared, dtype), nullptr,
             ends_of_heads(queries, sizes_.shared, dtype));
  attention_.forward(context, step, {.queries = as_tensor(queries), .keys = rows.latent_keys},
                     as_tensor(results));
  out_of_latent_.forward(context, dense_call(count, dtype), results,
                         {dense_rows(rows.output), sizes_.value});
}

void AbsorbedForm::prepare(Preparation& preparation, const Context& context,
                           const AttentionLimits& limits) const {
  const DType dtype = limits.dtype;
  attention_.impl().prepare(preparation, context, limits);
  preparation.reserve(Scratch::parts, Layout(sizes_, limits.rows, dtype).plan.bytes());
  into_latent_.prepare(preparation, dense_call(limits.rows, dtype));
  out_of_latent_.prepare(preparation, dense_call(limits.rows, dtype));
  for (std::int64_t rows = 1; rows <= limits.rows; ++rows) {
    const RowCopy shared = {.rows = rows * sizes_.heads, .columns = sizes_.shared, .dtype = dtype};
    preparation.add<Prologue>(shared.problem(/*gathered=*/false));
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
      attention_(options_for(expanded_heads(sizes_), definition), definition.device),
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
  preparation.reserve(Scratch::parts, bytes_of(limits.dtype, limits.rows * expansion_.spec().n));
  expansion_.prepare(preparation, dense_call(limits.rows, limits.dtype));
}

}  // namespace narrowgauge
