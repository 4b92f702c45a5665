#include "hosted_workspace.h"

#include <nanobind/stl/vector.h>

#include <atomic>
#include <span>
#include <utility>

#include "layers/context_impl.h"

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

/// From 1. A thread's id would pass to a later one, which after a fork would get a context that
/// was in the middle of a call.
std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> count = 0;
  thread_local const std::uint64_t number = ++count;
  return number;
}

}  // namespace

HostedAllocator::HostedAllocator(nb::callable make) : make_(share(std::move(make))) {}

std::shared_ptr<void> HostedAllocator::operator()(std::size_t bytes) const {
  const nb::gil_scoped_acquire gil;
  nb::object owner = nb::handle(make_.get())(bytes);
  const auto address = nb::cast<Address>(owner.attr("data_ptr")());
  return {share(std::move(owner)), pointer_at<void>(address)};
}

void Workspace::borrow(Address stream, const HostedAllocator& allocator) {
  context.impl().rebind(pointer_at<void>(stream), allocator);
  borrows_scratch = true;
}

void Workspace::end_call() const {
  if (borrows_scratch) {
    context.impl().release_scratch();
  }
}

Workspaces::Workspaces(nb::callable find, std::vector<nb::callable> settings)
    : find_(std::move(find)), settings_(std::move(settings)) {}

nb::object Workspaces::current() {
  Key key = {.thread = thread_number()};
  for (std::size_t index = 0; index < settings_.size(); ++index) {
    key.settings.at(index) = nb::cast<Address>(call(settings_[index]));
  }
  if (key == latest_key_) {
    return latest_;
  }
  nb::list arguments;
  for (const Address setting : std::span(key.settings).first(settings_.size())) {
    arguments.append(setting);
  }
  nb::object found = find_(*arguments);
  // Dropping the former may run Python, and so other threads. That waits until both are set.
  const nb::object former = std::exchange(latest_, found);
  latest_key_ = key;
  return found;
}

void bind_hosted_workspace(nb::module_& module) {
  nb::class_<HostedAllocator>(module, "HostedAllocator").def(nb::init<nb::callable>());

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

  nb::class_<Workspaces>(module, "Workspaces")
      .def(nb::init<nb::callable, std::vector<nb::callable>>())
      .def("current", &Workspaces::current);
}

}  // namespace narrowgauge::python
