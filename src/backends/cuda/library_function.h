#pragma once

#include <dlfcn.h>

#include "core/check.h"

namespace narrowgauge::cuda {

template <class Signature>
class LibraryFunction;

/// A function of a library that was opened with `dlopen`. `Status` is an enumeration in which zero
/// means success, with a `describe(Status)` beside it.
template <class Status, class... Arguments>
class LibraryFunction<Status(Arguments...)> {
 public:
  LibraryFunction(void* library, const char* symbol)
      : symbol_(symbol), address_(reinterpret_cast<Address>(dlsym(library, symbol))) {}

  [[nodiscard]] const char* symbol() const { return symbol_; }

  /// Throws `DeviceError` unless the call succeeds.
  void operator()(Arguments... arguments) const {
    require<DeviceError>(address_ != nullptr, "cuda: the installed libraries lack ", symbol_);
    const Status status = address_(arguments...);
    if (status != Status{}) [[unlikely]] {
      throw DeviceError(concat("cuda: ", symbol_, " failed: ", describe(status)));
    }
  }

  /// For destructors, and for failures that deserve a message of their own.
  Status unchecked(Arguments... arguments) const noexcept {
    return address_ != nullptr ? address_(arguments...) : Status::not_found;
  }

 private:
  using Address = Status (*)(Arguments...);

  const char* symbol_;
  Address address_;
};

}  // namespace narrowgauge::cuda
