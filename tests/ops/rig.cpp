#include "ops/rig.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "formats/numbers.h"

namespace narrowgauge::test {
namespace {

/// NaN in every float type.
constexpr std::byte kPoison{0xFF};
constexpr std::int64_t kGuardBytes = 256;

/// Where the rows of a matrix lie in a buffer, in bytes.
struct Geometry {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t first = 0;
  std::int64_t distance = 0;
  std::int64_t bytes = 0;

  Geometry(DType dtype, const Shape& shape, Spacing spacing)
      : rows(shape.at(0)), width(bytes_of(dtype, shape.at(1))) {
    const std::int64_t skew = spacing == Spacing::unaligned ? bytes_of(dtype, 1) : 0;
    first = kGuardBytes + skew;
    distance = spacing == Spacing::dense ? width : round_up(width, 16) + 48 + skew;
    const std::int64_t last = first + std::max<std::int64_t>(rows - 1, 0) * distance;
    bytes = last + width;
    if (spacing == Spacing::reversed) {
      first = last;
      distance = -distance;
    }
  }

  [[nodiscard]] Matrix in(void* buffer) const {
    return {.data = static_cast<std::byte*>(buffer) + first, .row_bytes = distance};
  }

  /// The buffer's contents, on the host.
  [[nodiscard]] Tensor image_of(const Tensor& values) const {
    Tensor image = Tensor::allocate(DType::u8, {bytes});
    std::ranges::fill(bytes_in(image), kPoison);
    const Matrix source = as_matrix(values, "values");
    for (std::int64_t row = 0; row < rows; ++row) {
      std::copy_n(source.row(row), width, in(image.data()).row(row));
    }
    return image;
  }
};

std::int64_t count_other_than(std::byte value, const Tensor& memory) {
  const Tensor host = transfer(memory, Device::cpu());
  return std::ssize(bytes_in(host)) - std::ranges::count(bytes_in(host), value);
}

template <class T>
Tensor bytes_view(const std::vector<T>& values) {
  return Tensor::view(values.data(), DType::u8, {std::ssize(values) * std::int64_t{sizeof(T)}});
}

}  // namespace

Rig::Rig(Device device, std::string_view kernel, int threads)
    : kernel_(kernel),
      context_(device, {.threads = threads, .allocator = [this, device](std::size_t bytes) {
                          return allocate_guarded(device, static_cast<std::int64_t>(bytes));
                        }}) {}

std::shared_ptr<void> Rig::allocate_guarded(Device device, std::int64_t bytes) {
  const auto memory =
      std::make_shared<Tensor>(allocate_on(device, DType::u8, {bytes + kGuardBytes}));
  runtime_of(device).fill(bytes_in(*memory), kPoison, nullptr);
  runtime_of(device).synchronize(nullptr);
  guards_.push_back(memory->slice(0, bytes, bytes + kGuardBytes));
  return {memory, memory->data()};
}

std::byte* Rig::keep(const Tensor& host) {
  if (host.elements() == 0) {
    return nullptr;
  }
  return static_cast<std::byte*>(inputs_.emplace_back(upload(host, device())).data());
}

Matrix Rig::input(const Tensor& values, Spacing spacing) {
  const Geometry geometry(values.dtype(), values.shape(), spacing);
  return geometry.in(keep(geometry.image_of(values)));
}

const float* Rig::input(const std::vector<float>& values) {
  return reinterpret_cast<const float*>(keep(bytes_view(values)));
}

const std::int32_t* Rig::input(const std::vector<std::int32_t>& values) {
  return reinterpret_cast<const std::int32_t*>(keep(bytes_view(values)));
}

const std::byte* Rig::input(const QuantizedWeight& weight) {
  return input(std::vector{weight});
}

const std::byte* Rig::input(const std::vector<QuantizedWeight>& weights) {
  const WeightLayout& layout = context_.impl().backend().layout;
  const WeightSpec spec = spec_of(weights.front());
  const std::int64_t bytes = layout.packed_bytes(spec);
  const std::int64_t distance = expert_bytes(spec);
  const Tensor packed = Tensor::allocate(DType::u8, {(std::ssize(weights) - 1) * distance + bytes});
  std::ranges::fill(bytes_in(packed), kPoison);
  for (std::int64_t index = 0; index < std::ssize(weights); ++index) {
    layout.pack(weights[index], bytes_in(packed).subspan(index * distance, bytes));
  }
  return keep(packed);
}

std::int64_t Rig::expert_bytes(const WeightSpec& spec) const {
  return round_up(backend_of(device().kind).layout.packed_bytes(spec), 256) + kGuardBytes;
}

Placed Rig::output(DType dtype, const Shape& shape, Spacing spacing) {
  const Geometry geometry(dtype, shape, spacing);
  const Tensor buffer = context_.allocate(DType::u8, {geometry.bytes});
  return {.buffer = buffer, .matrix = geometry.in(buffer.data()), .dtype = dtype, .shape = shape};
}

Placed Rig::output(const Tensor& values, Spacing spacing) {
  Placed placed = output(values.dtype(), values.shape(), spacing);
  context_.copy(Geometry(values.dtype(), values.shape(), spacing).image_of(values), placed.buffer);
  return placed;
}

void Rig::check_after_run(std::size_t allocations_before) {
  context_.synchronize();
  EXPECT_EQ(guards_.size(), allocations_before) << "a prepared call allocated memory";
  for (const Tensor& guard : guards_) {
    EXPECT_EQ(count_other_than(kPoison, guard), 0)
        << "bytes were written past an output or scratch";
  }
  const Tensor counters = Tensor::view(context_.impl().execution(0).counters, DType::i32,
                                       {Execution::kCounters}, {.device = device()});
  EXPECT_EQ(count_other_than(std::byte{0}, counters), 0) << "counters were left set";
}

Tensor Rig::read(const Placed& placed) {
  const Tensor image = transfer(placed.buffer, Device::cpu());
  const std::ptrdiff_t first = placed.matrix.data - bytes_in(placed.buffer).data();
  const Matrix source = {.data = bytes_in(image).data() + first,
                         .row_bytes = placed.matrix.row_bytes};
  Tensor values = Tensor::allocate(placed.dtype, placed.shape);
  const Matrix target = as_matrix(values, "values");
  for (std::int64_t row = 0; row < rows_of(values); ++row) {
    std::copy_n(source.row(row), target.row_bytes, target.row(row));
    std::fill_n(source.row(row), target.row_bytes, kPoison);
  }
  EXPECT_EQ(count_other_than(kPoison, image), 0) << "bytes were written before or between the rows";
  return values;
}

}  // namespace narrowgauge::test
