#pragma once

#include <tuple>

#include "ops/attention.h"
#include "ops/blocks.h"
#include "ops/cache_append.h"
#include "ops/cache_move.h"
#include "ops/embedding.h"
#include "ops/group_norm.h"
#include "ops/kernel.h"
#include "ops/linear_algebra.h"
#include "ops/matmul.h"
#include "ops/prologue.h"
#include "ops/routing.h"
#include "ops/runtime.h"
#include "ops/sampling.h"
#include "ops/weight_rounding.h"

namespace narrowgauge {

/// All that a kind of device provides. Only `runtime` needs the device to be present.
struct Backend {
  /// The process-wide runtime of one device. Throws `DeviceError`, with the cause, if it is absent.
  Runtime& (*runtime)(int index);
  const WeightLayout& layout;
  std::tuple<KernelList<Prologue>, KernelList<Matmul>, KernelList<CacheAppend>, KernelList<Attend>,
             KernelList<Embedding>, KernelList<Sampling>, KernelList<BlockQuantize>,
             KernelList<BlockDequantize>, KernelList<GroupNorm>, KernelList<CacheMove>,
             KernelList<Route>, KernelList<NarrowRoutes>, KernelList<Combine>,
             KernelList<MeasureColumns>, KernelList<AddProducts>, KernelList<GatherSymmetric>,
             KernelList<FactorRows>, KernelList<ScoreRounding>, KernelList<RoundInputs>>
      kernel_lists;

  template <class Op>
  [[nodiscard]] KernelList<Op> kernels() const {
    return std::get<KernelList<Op>>(kernel_lists);
  }
};

namespace reference {
[[nodiscard]] const Backend& backend();
}

namespace cpu {
[[nodiscard]] const Backend& backend();
}

namespace cuda {
[[nodiscard]] const Backend& backend();
}

}  // namespace narrowgauge
