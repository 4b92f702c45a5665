#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "addresses.h"
#include "bindings.h"
#include "hosted_tensors.h"
#include "narrowgauge/context.h"

// The memory and the contexts of layers inside a framework.
namespace narrowgauge::python {

/// `function()`, without nanobind's handling of arguments.
inline nb::object call(const nb::callable& function) {
  PyObject* result = PyObject_CallNoArgs(function.ptr());
  if (result == nullptr) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

/// Calls `make(bytes)` for an object that owns that memory, and whose `data_ptr()` is aligned.
class HostedAllocator {
 public:
  explicit HostedAllocator(nb::callable make);

  std::shared_ptr<void> operator()(std::size_t bytes) const;

 private:
  std::shared_ptr<PyObject> make_;
};

/// A context, and the framework's tensors that its calls take and make.
struct Workspace {
  Context& context;
  HostedTensors tensors;
  bool borrows_scratch = false;

  /// From now on, scratch comes from the allocator and goes back after each call.
  void borrow(Address stream, const HostedAllocator& allocator);

  void end_call() const;
};

/// Gives the calling thread's workspace on one device. That is `find(*settings)`, for what each of
/// `settings` returns now. The latest is remembered, which spares most calls a detour into Python.
class Workspaces {
 public:
  static constexpr std::size_t kMaxSettings = 2;

  Workspaces(nb::callable find, std::vector<nb::callable> settings);

  [[nodiscard]] nb::object current();

 private:
  struct Key {
    std::uint64_t thread = 0;
    std::array<Address, kMaxSettings> settings = {};

    bool operator==(const Key&) const = default;
  };

  nb::callable find_;
  std::vector<nb::callable> settings_;
  /// The GIL guards both.
  Key latest_key_;
  nb::object latest_;
};

}  // namespace narrowgauge::python
