#include <nanobind/stl/optional.h>

#include <memory>
#include <utility>

#include "addresses.h"
#include "bindings.h"
#include "core/check.h"
#include "core/host_memory.h"
#include "formats/limits.h"
#include "hosted_tensors.h"
#include "layers/context_impl.h"
#include "layers/expert_unpacker.h"
#include "layers/linear_impl.h"
#include "layers/moe_impl.h"

// Layers inside a framework, which owns their memory and calls them on its own tensors.
namespace narrowgauge::python {
namespace {

/// Any thread may drop the last reference, with or without the GIL, even after Python has ended.
std::shared_ptr<PyObject> share(nb::object object) {
  return {object.release().ptr(), [](PyObject* owned) {
            if (nb::is_alive()) {
              const nb::gil_scoped_acquire gil;
              nb::handle(owned).dec_ref();
            }
          }};
}

/// Calls `make(bytes)` for an object that owns that memory, and whose `data_ptr()` is aligned.
struct HostedAllocator {
  explicit HostedAllocator(nb::callable function) : make(share(std::move(function))) {}

  std::shared_ptr<void> operator()(std::size_t bytes) const {
    const nb::gil_scoped_acquire gil;
    nb::object owner = nb::handle(make.get())(bytes);
    const auto address = nb::cast<Address>(owner.attr("data_ptr")());
    return {share(std::move(owner)), pointer_at<void>(address)};
  }

  std::shared_ptr<PyObject> make;
};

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

/// A context, and the framework's tensors that its calls take and make.
struct Workspace {
  Context& context;
  HostedTensors tensors;
  bool borrows_scratch = false;

  /// From now on, scratch comes from the allocator and goes back after each call.
  void borrow(Address stream, const HostedAllocator& allocator) {
    context.impl().rebind(pointer_at<void>(stream), allocator);
    borrows_scratch = true;
  }

  void end_call() const {
    if (borrows_scratch) {
      context.impl().release_scratch();
    }
  }
};

/// What `with` does to a workspace in Python.
class CallScope {
 public:
  explicit CallScope(const Workspace& workspace) : workspace_(workspace) {}
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope() { workspace_.end_call(); }

 private:
  const Workspace& workspace_;
};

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

/// The result, or None unless `x` is rows that the layer can take as they lie.
nb::object run_linear(const Linear& layer, const Workspace& workspace, nb::handle x,
                      nb::handle dtype) {
  const std::optional<HostedRows> input = workspace.tensors.rows_of(x);
  if (!input || input->device != layer.device() || input->shape.back() != layer.in_features()) {
    return nb::none();
  }
  require(input->count <= kMaxExtent, "Linear: x may have at most 2^30 rows, got ", input->count);
  nb::object y = workspace.tensors.empty_like(*input, layer.out_features(), dtype);
  const CallShape shape = {
      .rows = {.count = input->count}, .input = input->dtype, .output = input->dtype};
  const CallOperands operands = {.input = input->matrix,
                                 .output = workspace.tensors.rows_of(y).value().matrix};
  const CallScope scope(workspace);
  const nb::gil_scoped_release without_gil;
  layer.impl().projection.forward(workspace.context, shape, operands);
  return y;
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

void bind_workspace(nb::module_& module) {
  const auto construct = [](Workspace* self, Context& context, const nb::capsule& exchange_api,
                            nb::callable empty) {
    new (self) Workspace{.context = context, .tensors = {exchange_api, std::move(empty)}};
  };
  const auto enter = [](const Workspace& self) { return &self.context; };
  nb::class_<Workspace>(module, "Workspace")
      .def("__init__", construct, nb::keep_alive<1, 2>())
      .def("borrow", &Workspace::borrow)
      .def("__enter__", enter, nb::rv_policy::reference)
      .def("__exit__", [](const Workspace& self, const nb::args& /*error*/) { self.end_call(); });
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
  nb::class_<HostedAllocator>(module, "HostedAllocator").def(nb::init<nb::callable>());
  bind_workspace(module);
  module.def("pack_linear", pack_linear, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg(), WithoutGil());
  module.def("pack_moe", pack_moe, WithoutGil());
  module.def("run_linear", run_linear);
  module.def("run_moe", run_moe, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg(), WithoutGil());
  bind_unpacking(module);
}

}  // namespace narrowgauge::python
