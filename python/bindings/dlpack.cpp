#include "dlpack.h"

#include <array>

#include "core/check.h"

namespace narrowgauge::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct DlpackType {
  DType type;
  Code code;

  [[nodiscard]] nb::dlpack::dtype dtype() const {
    return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(bit_width(type)), 1};
  }
};

constexpr std::array<DlpackType, 6> kTypes = {{
    {DType::i8, Code::Int},
    {DType::u8, Code::UInt},
    {DType::i32, Code::Int},
    {DType::f32, Code::Float},
    {DType::f16, Code::Float},
    {DType::bf16, Code::Bfloat},
}};

}  // namespace

std::optional<DType> type_of(nb::dlpack::dtype dtype) {
  for (const DlpackType& known : kTypes) {
    if (known.dtype() == dtype) {
      return known.type;
    }
  }
  return std::nullopt;
}

std::optional<Device> device_of(nb::dlpack::device device) {
  if (device.device_type == nb::device::cuda::value) {
    return Device::cuda(device.device_id);
  }
  const bool is_host = device.device_type == nb::device::cpu::value ||
                       device.device_type == nb::device::cuda_host::value;
  return is_host ? std::optional(Device::cpu()) : std::nullopt;
}

nb::dlpack::dtype dlpack_type(DType type) {
  for (const DlpackType& known : kTypes) {
    if (known.type == type) {
      return known.dtype();
    }
  }
  throw InvalidArgument(concat("a tensor of ", type, " cannot become an array"));
}

}  // namespace narrowgauge::python
