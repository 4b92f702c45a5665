#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "bindings.h"
#include "core/check.h"
#include "formats/limits.h"
#include "hosted_workspace.h"
#include "layers/linear_impl.h"

// The eager call of a linear layer inside a framework. It is all here, because each step that
// Python takes for it costs the host about as much as the library's whole work.
namespace narrowgauge::python {
namespace {

nb::str interned(const char* name) {
  return nb::steal<nb::str>(PyUnicode_InternFromString(name));
}

bool holds(const nb::callable& condition) {
  return PyObject_IsTrue(call(condition).ptr()) == 1;
}

/// Tells the calls that the framework's dispatcher would only pass on.
struct PlainCalls {
  nb::type_object tensor_type;
  nb::callable records_gradients;
  /// Each says whether something is watching or changing all calls.
  std::vector<nb::callable> modes;
  nb::str requires_grad = interned("requires_grad");

  [[nodiscard]] bool takes(nb::handle x) const {
    return x.type().is(tensor_type) &&
           !(holds(records_gradients) && x.attr(requires_grad).is(Py_True));
  }

  [[nodiscard]] bool is_plain(nb::handle x) const {
    return std::ranges::none_of(modes, holds) && takes(x);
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

class HostedLinear {
 public:
  /// `dense_copy(x)` is for an input that cannot be taken as it lies. It raises if no copy would
  /// do.
  HostedLinear(Linear layer, Workspaces& workspaces, const PlainCalls& calls,
               nb::callable dense_copy)
      : layer_(std::move(layer)),
        workspaces_(workspaces),
        calls_(calls),
        dense_copy_(std::move(dense_copy)) {}

  [[nodiscard]] nb::object run(nb::handle x) {
    const nb::object owner = workspaces_.current();
    const Workspace& workspace = *nb::inst_ptr<Workspace>(owner);
    std::optional<HostedRows> input = workspace.tensors.rows_of(x);
    nb::object copy;
    if (!input || input->device != layer_.device() || input->shape.back() != layer_.in_features()) {
      copy = dense_copy_(x);
      input = workspace.tensors.rows_of(copy);
      require(input.has_value(), "Linear: x wraps another tensor, and has no memory of its own");
    }
    require(input->count <= kMaxExtent, "Linear: x may have at most 2^30 rows, got ", input->count);

    nb::object y = workspace.tensors.empty(output_shape_for(*input), x.attr(dtype_));
    const CallShape shape = {
        .rows = {.count = input->count}, .input = input->dtype, .output = input->dtype};
    const Matrix output = {.data = workspace.tensors.start_of(y),
                           .row_bytes = bytes_of(input->dtype, layer_.out_features())};
    const CallScope scope(workspace);
    const nb::gil_scoped_release without_gil;
    layer_.impl().projection.forward(workspace.context, shape,
                                     {.input = input->matrix, .output = output});
    return y;
  }

  /// The result, or None.
  [[nodiscard]] nb::object run_if_plain(nb::handle x) {
    return calls_.is_plain(x) ? run(x) : nb::none();
  }

 private:
  /// A copy, since making a tensor may let other threads in.
  HostedShape output_shape_for(const HostedRows& input) {
    if (!std::ranges::equal(input.shape, latest_input_)) {
      latest_output_ = HostedShape::dense(input.shape, layer_.out_features());
      latest_input_.assign(input.shape.begin(), input.shape.end());
    }
    return latest_output_;
  }

  Linear layer_;
  Workspaces& workspaces_;
  const PlainCalls& calls_;
  nb::callable dense_copy_;
  nb::str dtype_ = interned("dtype");
  /// The GIL guards both.
  std::vector<std::int64_t> latest_input_;
  HostedShape latest_output_;
};

}  // namespace

void bind_hosted_linear(nb::module_& module) {
  nb::class_<PlainCalls>(module, "PlainCalls")
      .def(nb::init<nb::type_object, nb::callable, std::vector<nb::callable>>())
      .def("takes", &PlainCalls::takes, nb::arg().none())
      .def("is_plain", &PlainCalls::is_plain, nb::arg().none());

  nb::class_<HostedLinear>(module, "HostedLinear")
      .def(nb::init<Linear, Workspaces&, const PlainCalls&, nb::callable>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>())
      .def("run", &HostedLinear::run)
      .def("run_if_plain", &HostedLinear::run_if_plain, nb::arg().none());
}

}  // namespace narrowgauge::python
