#include <nanobind/stl/optional.h>

#include <memory>

#include "addresses.h"
#include "bindings.h"
#include "core/host_memory.h"
#include "hosted_workspace.h"
#include "layers/expert_unpacker.h"
#include "layers/linear_impl.h"
#include "layers/moe_impl.h"

// Layers inside a framework, which owns their memory and calls them on its own tensors.
namespace narrowgauge::python {
namespace {

Allocator for_weights(const HostedAllocator& allocator, Device device) {
  if (!device.is_host()) {
    return allocator;
  }
  return [allocator](std::size_t bytes) {
    std::shared_ptr<void> memory = allocator(bytes);
    advise_huge_pages(memory.get(), bytes);
    return memory;
  };
}

Linear pack_linear(const QuantizedWeight& weight, Device device, const std::optional<Tensor>& bias,
                   Math math, const HostedAllocator& allocator) {
  return {
      weight, device, {.bias = bias, .math = math, .allocator = for_weights(allocator, device)}};
}

Moe pack_moe(const MoeExperts& experts, Device device, MoeOptions options,
             const HostedAllocator& allocator) {
  options.allocator = for_weights(allocator, device);
  return {experts, device, options};
}

/// Without slots, the router chooses.
void run_moe(const Moe& layer, Context& context, DType dtype, std::int64_t tokens, Address x,
             Address y, std::optional<std::int64_t> slots, Address ids, Address weights) {
  const Device device = layer.device();
  MoeCall call;
  if (slots) {
    call.given_routes = {.ids = dense_at(ids, DType::i32, {tokens, *slots}, device),
                         .weights = dense_at(weights, DType::f32, {tokens, *slots}, device)};
  }
  const Shape shape = {tokens, layer.hidden_size()};
  layer.forward(context, dense_at(x, dtype, shape, device), dense_at(y, dtype, shape, device),
                call);
}

void bind_unpacking(nb::module_& module) {
  module.def("linear_weight", &Linear::weight, WithoutGil());
  module.def("linear_bias",
             [](const Linear& layer) { return layer.impl().projection.weights().bias; });

  using Product = ExpertUnpacker::Product;
  nb::enum_<Product>(module, "ExpertProduct")
      .value("gate", Product::gate)
      .value("up", Product::up)
      .value("down", Product::down);

  const auto unpack = [](const ExpertUnpacker& self, const Moe& layer, bool shared, Product product,
                         std::int64_t expert) {
    const RoutedMlp& mlp = layer.impl().mlp;
    return self.unpack(shared ? mlp.shared().value() : mlp.experts(), product, expert);
  };
  nb::class_<ExpertUnpacker>(module, "ExpertUnpacker")
      .def(nb::init<const MoeExperts&>(), WithoutGil())
      .def("unpack", unpack, WithoutGil());
}

}  // namespace

void bind_hosted(nb::module_& module) {
  module.def("pack_linear", pack_linear, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg(), WithoutGil());
  module.def("pack_moe", pack_moe, WithoutGil());
  module.def("run_moe", run_moe, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg(), WithoutGil());
  bind_unpacking(module);
}

}  // namespace narrowgauge::python
