#include "layers/joint_side.h"

#include "layers/attention_batch_impl.h"
#include "layers/attention_limits.h"
#include "layers/exchanges.h"
#include "layers/linear_impl.h"
#include "layers/parameters.h"

namespace narrowgauge {
namespace {

using Parts = CacheAppend::Parts;

constexpr std::string_view kOperation = "joint attention";

Parts parts_of(JointStream::Role role) {
  switch (role) {
    case JointStream::Role::queries:
      return Parts::queries;
    case JointStream::Role::keys_and_values:
      return Parts::keys_and_values;
    default:
      return Parts::all;
  }
}

Device device_of(const JointStream& stream, std::string_view name) {
  require(!stream.inputs.empty(), name, " needs an input projection");
  return stream.inputs.front().device();
}

AttentionOptions attention_options(const JointStream& stream, const JointOptions& options) {
  return {.heads = options.heads,
          .norm = stream.norm,
          .score = {.scale = options.scale},
          .mask = {.extent = options.causal ? MaskExtent::causal : MaskExtent::all},
          .parallel = options.parallel};
}

}  // namespace

JointSide::JointSide(std::string_view name, const JointStream& stream, const JointOptions& options)
    : name_(concat(kOperation, ": ", name)),
      device_(device_of(stream, name_)),
      parts_(parts_of(stream.role)),
      core_(attention_options(stream, options), device_),
      widths_(core_.projected_heads(), parts_, /*latent=*/false),
      needs_{.key_value_heads = core_.heads().key_value,
             .key_size = core_.heads().size,
             .value_size = core_.heads().narrow_values},
      inputs_(stream.inputs, {}, device_),
      output_(stream.output),
      residual_(options.residual) {
  check_widths(options);
  if (stream.input_norm) {
    const Collectives* context = options.parallel.context.get();
    if (stream.input_norm->groups && context != nullptr) {
      throw InvalidArgument(concat(name_, "'s norm in ", *stream.input_norm->groups,
                                   " groups spans all tokens, and cannot be split among ",
                                   context->ranks(), " context ranks"));
    }
    input_norm_.emplace(*stream.input_norm, inputs_.in_features(), device_);
  }
  check_positive(options.divisor, "joint attention: the divisor");
  if (options.divisor != 1) {
    multipliers_ = upload(filled(out_features(), 1 / options.divisor), device_);
  }
}

void JointSide::check_widths(const JointOptions& options) const {
  const std::string owner = core_.split().name(name_);
  widths_.check_inputs(owner, inputs_.out_features());
  if (output_) {
    require(has_queries(), name_, " has no queries, and so no output projection");
    require(output_->device() == device_, name_, "'s projections must be on one device, got ",
            device_, " and ", output_->device());
    core_.split().check_output(owner, *output_);
    widths_.check_output(owner, output_->in_features());
  }
  require(!options.residual || (output_ && out_features() == inputs_.in_features()), name_,
          " needs an output projection to its ", inputs_.in_features(),
          " input features, for those to be added");
}

JointSide::Call JointSide::checked(const JointRows& rows, DType dtype, ScratchPlan& plan) const {
  const AttentionBatch::Impl& batch = rows.batch.impl();
  const BatchTraits& traits = batch.traits();
  require(batch.device() == device_, name_, " was built for ", device_, ", but its batch is on ",
          batch.device());
  core_.split().check_batch(name_, rows.batch);
  require(traits.form == BatchForm::uncached && !batch.extras().padding(), name_,
          "'s batch must be uncached, with packed rows");
  require(traits.custom == Mask::Custom::none && !traits.prefixed, name_,
          "'s batch may have a key_mask, but no other mask, prefix or parents");
  require(rows.y.has_value() == has_queries(), name_,
          has_queries() ? " has queries, and needs y" : " has no queries, and takes no y");
  if (input_norm_) {
    input_norm_->check(traits.shape);
  }

  const BatchRows checks = {.batch = rows.batch, .dtype = dtype, .device = device_};
  Call call = {.batch = rows.batch,
               .x = checks.input(rows.x, concat(name_, "'s x"), inputs_.in_features())};
  if (rows.y) {
    call.y = checks.output(*rows.y, concat(name_, "'s y"), out_features());
  }
  call.layout =
      lay_out(plan, batch.all_rows(), batch.scratch_bytes({kOperation, needs_, dtype}), dtype);
  return call;
}

JointSide::Begun JointSide::begin(Context& context, const Call& call, std::byte* scratch) const {
  const DType dtype = call.dtype();
  const std::int64_t rows = call.x.count;
  const Layout& layout = call.layout;
  const LayerBatch batch =
      call.batch.impl().view({kOperation, needs_, dtype}, layout.pages.in(scratch).data);
  const auto as_tensor = [&](const Matrix& matrix, std::int64_t columns) {
    const std::int64_t stride = matrix.row_bytes / bytes_of(dtype, 1);
    return Tensor::view(matrix.data, dtype, {rows, columns},
                        {.device = device_, .strides = {stride, 1}});
  };

  Matrix input = call.x.matrix;
  if (input_norm_) {
    input = layout.normalised.in(scratch);
    input_norm_->forward(context, batch, {call.x.matrix, rows, dtype}, input);
  }
  const Matrix projected = layout.projected.in(scratch);
  inputs_.forward(context, {.x = as_tensor(input, inputs_.in_features()),
                            .y = as_tensor(projected, inputs_.out_features()),
                            .adapters = {},
                            .vision = {}});

  const AttentionRows all =
      core_.split().begin(context, exchange(call.batch.tokens(), dtype), own_rows(call, scratch),
                          layout.exchanged.in(scratch).data);
  core_.append(context, core_.append_problem(batch, dtype, parts_), batch,
               {.queries = all.queries,
                .keys = all.keys,
                .values = all.values,
                .prepared_queries = all.prepared_queries});
  return {.batch = batch,
          .rows = {.prepared_queries = all.prepared_queries,
                   .output = all.output,
                   .log_sums = layout.log_sums.in(scratch).row<float>(0)}};
}

void JointSide::finish(Context& context, const Call& call, std::byte* scratch) const {
  const std::optional<Prologue::Problem> pass = last_pass(call.x.count, call.dtype());
  const Matrix y = call.y.value().matrix;
  core_.split().finish(context, exchange(call.batch.tokens(), call.dtype()),
                       own_rows(call, scratch), call.layout.exchanged.in(scratch).data);
  Matrix result = call.layout.attended.in(scratch);
  if (output_) {
    const Matrix projected = pass ? call.layout.undivided.in(scratch) : y;
    output_->impl().projection.forward(
        context, dense_call(call.x.count, call.dtype()),
        {.input = result, .residual = residual_ ? call.x.matrix : Matrix{}, .output = projected});
    result = projected;
  }
  if (pass) {
    run<Prologue>(
        context, *pass,
        {.input = {.values = result, .multipliers = data_of<float>(multipliers_)}, .output = y});
  }
}

void JointSide::prepare(Preparation& preparation, const AttentionLimits& limits,
                        ScratchPlan& plan) const {
  const DType dtype = limits.dtype;
  static_cast<void>(lay_out(plan, limits.rows, most_uncached_bytes(needs_, limits), dtype));
  if (input_norm_) {
    input_norm_->prepare(preparation, limits);
  }
  const std::int64_t most_rows = core_.split().most_rows(limits.rows);
  inputs_.prepare(preparation, most_rows, dtype);
  if (output_) {
    output_->impl().projection.prepare(preparation, dense_call(most_rows, dtype));
  }
  const std::vector<CacheFormat> page_formats = formats(limits);
  for (std::int64_t rows = 1; rows <= limits.rows; ++rows) {
    core_.split().prepare(preparation, exchange(rows, dtype));
    for (const CacheFormat& format : page_formats) {
      const LayerBatch batch = {.traits = {.shape = {.tokens = rows}}, .format = format};
      preparation.add<CacheAppend>(core_.append_problem(batch, dtype, parts_));
    }
    if (const std::optional<Prologue::Problem> pass = last_pass(rows, dtype)) {
      preparation.add<Prologue>(*pass);
    }
  }
}

std::vector<CacheFormat> JointSide::formats(const AttentionLimits& limits) const {
  return uncached_formats(needs_, limits);
}

std::int64_t JointSide::out_features() const {
  return output_ ? output_->out_features() : widths_.attended;
}

ExchangeCall JointSide::exchange(std::int64_t all_rows, DType dtype) const {
  return {.rows = all_rows, .dtype = dtype, .parts = parts_};
}

AttentionRows JointSide::own_rows(const Call& call, std::byte* scratch) const {
  const Matrix projected = call.layout.projected.in(scratch);
  return {.queries = projected,
          .keys = from_column(projected, widths_.queries, call.dtype()),
          .values = from_column(projected, widths_.queries + widths_.keys, call.dtype()),
          .prepared_queries = projected,
          .output = call.layout.attended.in(scratch)};
}

JointSide::Layout JointSide::lay_out(ScratchPlan& plan, std::int64_t all_rows,
                                     std::int64_t page_bytes, DType dtype) const {
  const std::int64_t rows = core_.split().most_rows(all_rows);
  return {.normalised = plan.add(input_norm_ ? rows : 0, inputs_.in_features(), dtype),
          .projected = plan.add(rows, inputs_.out_features(), dtype),
          .exchanged = plan.add(1, core_.split().bytes(exchange(all_rows, dtype))),
          .pages = plan.add(has_keys() ? 1 : 0, page_bytes),
          .attended = plan.add(rows, widths_.attended, dtype),
          .log_sums = plan.add(all_rows, bytes_of(DType::f32, core_.heads().query)),
          .undivided = plan.add(multipliers_ ? rows : 0, out_features(), dtype)};
}

std::optional<Prologue::Problem> JointSide::last_pass(std::int64_t rows, DType dtype) const {
  if (!has_queries() || (output_ && !multipliers_)) {
    return std::nullopt;
  }
  return Prologue::Problem{.rows = {.count = rows},
                           .columns = out_features(),
                           .input = dtype,
                           .column_map = {.multiplied = multipliers_.has_value()}};
}

}  // namespace narrowgauge
