#include "narrowgauge/parallel.h"

#include <nanobind/stl/shared_ptr.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "bindings.h"
#include "core/matrix.h"

namespace narrowgauge::python {
namespace {

Tensor flat(const Tensor& dense, DType dtype) {
  const std::int64_t elements = std::ssize(bytes_in(dense)) / bytes_of(dtype, 1);
  return Tensor::view(dense.data(), dtype, {elements}, {.device = dense.device()});
}

/// Hands flat tensors to a Python object's methods of the same names. What is only moved is bytes.
class PythonCollectives final : public Collectives {
 public:
  PythonCollectives(nb::object exchanges, std::int64_t rank, std::int64_t ranks)
      : exchanges_(std::move(exchanges)), rank_(rank), ranks_(ranks) {}

  [[nodiscard]] std::int64_t rank() const override { return rank_; }
  [[nodiscard]] std::int64_t ranks() const override { return ranks_; }

  void all_reduce(const Tensor& values, Stream stream) override {
    call("all_reduce", stream, flat(values, values.dtype()));
  }

  void all_gather(const Tensor& part, const Tensor& parts, Stream stream) override {
    call("all_gather", stream, flat(part, DType::u8), flat(parts, DType::u8));
  }

  void all_to_all(const Tensor& sent, const Tensor& received, Stream stream) override {
    call("all_to_all", stream, flat(sent, DType::u8), flat(received, DType::u8));
  }

 private:
  template <class... Tensors>
  void call(const char* name, Stream stream, Tensors... tensors) const {
    if (((tensors.elements() == 0) && ...)) {
      return;
    }
    const nb::gil_scoped_acquire gil;
    exchanges_.attr(name)(std::move(tensors)..., reinterpret_cast<std::uintptr_t>(stream));
  }

  // Layers share this object through its Python owner, so it ends under the GIL.
  nb::object exchanges_;
  std::int64_t rank_;
  std::int64_t ranks_;
};

}  // namespace

void bind_parallel(nb::module_& module) {
  nb::class_<Collectives>(module, "AbstractCollectives");
  nb::class_<PythonCollectives, Collectives>(module, "Collectives")
      .def(nb::init<nb::object, std::int64_t, std::int64_t>());

  using Group = std::shared_ptr<Collectives>;
  nb::class_<Parallel>(module, "Parallel")
      .def(nb::init<Group, Group, Group>(), nb::arg("tensor").none(), nb::arg("expert").none(),
           nb::arg("context").none());
}

}  // namespace narrowgauge::python
