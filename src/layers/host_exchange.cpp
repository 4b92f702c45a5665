#include "layers/host_exchange.h"

#include <cstring>

#include "layers/context_impl.h"

namespace narrowgauge {

Tensor gather_on_host(Collectives& ranks, const Tensor& own, Device device) {
  Shape shape = own.shape();
  shape.insert(shape.begin(), ranks.ranks());
  const Tensor sent = upload(own, device);
  const Tensor all = allocate_on(device, own.dtype(), shape);
  ranks.all_gather(sent, all, nullptr);
  runtime_of(device).synchronize(nullptr);
  return transfer(all, Device::cpu());
}

std::uint64_t first_ranks_number(const Parallel& parallel, std::uint64_t own, Device device) {
  for (const auto& ranks : {parallel.tensor, parallel.expert, parallel.context}) {
    if (ranks) {
      const Tensor all =
          gather_on_host(*ranks, Tensor::view(&own, DType::u8, {sizeof own}), device);
      std::memcpy(&own, all.data(), sizeof own);
    }
  }
  return own;
}

}  // namespace narrowgauge
