#include "layers/joint_side.h"

#include "layers/attention_batch_impl.h"
#include "layers/attention_limits.h"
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
          .mask = {.extent = options.causal ? MaskExtent::causal : MaskExtent::all}};
}

}  // namespace

JointSide::JointSide(std::string_view name, const JointStream& stream, const JointOptions& options)
    : name_(concat(kOperation, ": ", name)),
      device_(device_of(stream, name_)),
      parts_(parts_of(stream.role)),
      core_(attention_options(stream, options), device_),
      widths_(core_.heads(), parts_, /*latent=*/false),
      needs_{.key_value_heads = core_.heads().key_value,
             .key_size = core_.heads().size,
             .value_size = core_.heads().narrow_values},
      inputs_(stream.inputs, {}, device_),
      output_(stream.output),
      residual_(options.residual) {
  check_widths(options);
  if (stream.input_norm) {
    input_norm_.emplace(*stream.input_norm, inputs_.in_features(), device_);
  }
  check_positive(options.divisor, "joint attention: the divisor");
  if (options.divisor != 1) {
    multipliers_ = upload(filled(out_features(), 1 / options.divisor), device_);
  }
}

void JointSide::check_widths(const JointOptions& options) const {
  widths_.check_inputs(name_, inputs_.out_features());
  if (output_) {
    require(has_queries(), name_, " has no queries, and so no output projection");
    require(output_->device() == device_, name_, "'s projections must be on one device, got ",
            device_, " and ", output_->device());
    widths_.check_output(name_, output_->in_features());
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
      lay_out(plan, call.x.count, batch.scratch_bytes({kOperation, needs_, dtype}), dtype);
  return call;
}

LayerBatch JointSide::begin(Context& context, const Call& call, std::byte* scratch) const {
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

  const auto from_column = [&](std::int64_t column) {
    return Matrix{projected.data + bytes_of(dtype, column), projected.row_bytes};
  };
  core_.append(context, core_.append_problem(batch, dtype, parts_), batch,
               {.queries = projected,
                .keys = from_column(widths_.queries),
                .values = from_column(widths_.queries + widths_.keys),
                .prepared_queries = projected});
  return batch;
}

void JointSide::finish(Context& context, const Call& call, std::byte* scratch) const {
  const std::optional<Prologue::Problem> pass = last_pass(call.x.count, call.dtype());
  const Matrix y = call.y.value().matrix;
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
  inputs_.prepare(preparation, limits.rows, dtype);
  if (output_) {
    output_->impl().projection.prepare(preparation, dense_call(limits.rows, dtype));
  }
  const std::vector<CacheFormat> page_formats = formats(limits);
  for (std::int64_t rows = 1; rows <= limits.rows; ++rows) {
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

JointSide::Layout JointSide::lay_out(ScratchPlan& plan, std::int64_t rows, std::int64_t page_bytes,
                                     DType dtype) const {
  return {.normalised = plan.add(input_norm_ ? rows : 0, inputs_.in_features(), dtype),
          .projected = plan.add(rows, inputs_.out_features(), dtype),
          .pages = plan.add(has_keys() ? 1 : 0, page_bytes),
          .attended = plan.add(rows, widths_.attended, dtype),
          .log_sums = plan.add(rows, bytes_of(DType::f32, core_.heads().query)),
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
