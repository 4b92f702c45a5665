#include "layers/projection.h"

#include "core/check.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

Tensor pack(const QuantizedWeight& weight, Device device) {
  const WeightLayout& layout = backend_of(device.kind).layout;
  const Shape bytes = {layout.packed_bytes(spec_of(weight))};
  if (device.is_host()) {
    Tensor packed = allocate_on(device, DType::u8, bytes);
    layout.pack(weight, bytes_in(packed));
    return packed;
  }
  const Tensor staged = Tensor::allocate(DType::u8, bytes);
  layout.pack(weight, bytes_in(staged));
  return upload(staged, device);
}

/// An fp32 copy on the device of a float vector on the host.
std::optional<Tensor> upload_vector(const std::optional<Tensor>& vector, std::string_view what,
                                    std::int64_t length, Device device) {
  if (!vector) {
    return std::nullopt;
  }
  require(vector->device().is_host(), what, " must be on the host, got ", vector->device());
  require(is_float(vector->dtype()) && vector->shape() == Shape{length}, what,
          " must be float32, float16 or bfloat16 of shape ", Shape{length}, ", got ",
          vector->dtype(), " ", vector->shape());
  return upload(convert(*vector, DType::f32), device);
}

const float* floats_of(const std::optional<Tensor>& vector) {
  return vector ? static_cast<const float*>(vector->data()) : nullptr;
}

}  // namespace

Projection::Projection(const QuantizedWeight& weight, Device device,
                       const ProjectionOptions& options)
    : spec_(spec_of(weight)),
      packed_(pack(weight, device)),
      bias_(upload_vector(options.bias, "Linear: the bias", spec_.n, device)),
      epilogue_(options.epilogue),
      kernel_(options.kernel) {
  require(!epilogue_.gated || spec_.n % 2 == 0, "Linear: gating needs an even N, got ", spec_.n);
  if (options.norm) {
    norm_ = options.norm->norm;
    norm_weight_ = upload_vector(options.norm->weight, "norm: the weight", spec_.k, device);
    norm_bias_ = upload_vector(options.norm->bias, "norm: the bias", spec_.k, device);
  }
}

QuantizedWeight Projection::unpack() const {
  const Tensor packed = device().is_host() ? packed_ : transfer(packed_, Device::cpu());
  return backend_of(device().kind).layout.unpack(spec_, bytes_in(packed));
}

Projection Projection::clone() const {
  Projection copy = *this;
  copy.packed_ = transfer(packed_, device());
  return copy;
}

Matmul::Problem Projection::problem(const CallShape& shape) const {
  return {.rows = shape.rows,
          .weight = spec_,
          .input = shape.input,
          .norm = norm_,
          .epilogue = epilogue_,
          .output = shape.output};
}

KernelChoice Projection::explain(const CallShape& shape, const Hardware& hardware) const {
  Matmul::Problem call = problem(shape);
  call.input_aligned = Matrix{.row_bytes = bytes_of(shape.input, spec_.k)}.is_aligned();
  return choose<Matmul>(call, hardware, kernel_);
}

void Projection::forward(Context& context, const CallShape& shape,
                         const CallOperands& operands) const {
  require(context.device() == device(), "forward: the layer was built for ", device(),
          ", but the context is on ", context.device());
  Matmul::Problem call = problem(shape);
  // Broadcast or reversed rows are beyond a GPU's bulk copies, like unaligned ones.
  call.input_aligned =
      operands.input.is_aligned() && operands.input.row_bytes >= bytes_of(shape.input, spec_.k);
  const Input input = {.values = operands.input,
                       .gather = operands.gather,
                       .norm_weight = floats_of(norm_weight_),
                       .norm_bias = floats_of(norm_bias_)};
  run<Matmul>(context, call,
              {.input = input,
               .input_scales = {operands.input_scales},
               .weight = static_cast<const std::byte*>(packed_.data()),
               .bias = floats_of(bias_),
               .residual = operands.residual,
               .output = operands.output},
              kernel_);
}

void Projection::prepare(Preparation& preparation, const CallShape& largest) const {
  require(0 <= largest.rows.count && largest.rows.count <= Preparation::kMaxRows,
          "prepare: the number of rows must be 0 to ", Preparation::kMaxRows, ", got ",
          largest.rows.count);
  Matmul::Problem call = problem(largest);
  for (; call.rows.count > 0; --call.rows.count) {
    call.input_aligned = true;
    preparation.add<Matmul>(call, kernel_);
    // Input that arrives quantized was written by the library, in aligned rows.
    if (is_float(call.input)) {
      call.input_aligned = false;
      preparation.add<Matmul>(call, kernel_);
    }
  }
}

}  // namespace narrowgauge
