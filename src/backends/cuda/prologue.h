#pragma once

#include <vector>

#include "backends/cuda/kernels/matmul_params.h"
#include "backends/cuda/scaling.h"
#include "formats/limits.h"
#include "narrowgauge/device.h"
#include "ops/program.h"
#include "ops/prologue.h"

// What every kernel that runs `RowPrologue` needs from the host.
namespace narrowgauge::cuda {

[[nodiscard]] std::string_view activation_tag(Activation activation);

/// `Input`, `Operand`, and those that choose the steps.
[[nodiscard]] std::vector<Program::Constant> prologue_constants(const Prologue::Problem& problem);

/// Whether `RowPrologue` inside another kernel can do all of it: it yields only the operands and
/// one fp32 scale for each row. That kernel must hold all the rows, since it takes the place of the
/// measuring pass too.
[[nodiscard]] bool can_fuse(const Prologue::Problem& problem);

[[nodiscard]] device::InputParams input_params(const Prologue::Problem& problem,
                                               const Input& input);

/// The most dynamic shared memory, after room for the kernels' few static arrays.
[[nodiscard]] inline std::int64_t shared_budget(const Hardware& hardware) {
  return hardware.shared_memory_bytes - 1024;
}

template <class Byte>
[[nodiscard]] auto* device_bytes(Byte* data) {
  using Device = std::conditional_t<std::is_const_v<Byte>, const device::u8, device::u8>;
  return reinterpret_cast<Device*>(data);
}

}  // namespace narrowgauge::cuda
