#include <cstring>
#include <exception>

#include "bindings.h"
#include "narrowgauge/error.h"

namespace narrowgauge::python {
namespace {

void set_error(const char* type_name, const Error& error) {
  const nb::object type = nb::module_::import_("narrowgauge._errors").attr(type_name);
  // A message may quote a damaged file, so it need not be valid UTF-8.
  const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "replace"));
  PyErr_SetObject(type.ptr(), message.ptr());
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const InvalidArgument& error) {
    set_error("InvalidArgument", error);
  } catch (const CheckpointError& error) {
    set_error("CheckpointError", error);
  } catch (const DeviceError& error) {
    set_error("DeviceError", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

}  // namespace

void bind_errors() {
  nb::register_exception_translator(translate);
}

}  // namespace narrowgauge::python
