// A checkpoint's modules, one at a time, for frameworks that build and save the model themselves.

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "checkpoint/inventory.h"
#include "checkpoint/writers/module_encoder.h"
#include "core/check.h"
#include "formats/numbers.h"
#include "formats/weight_draft.h"

namespace narrowgauge::python {
namespace {

using Bytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// Python keeps it alive for as long as any of its weights and tensors.
struct OpenCheckpoint {
  OpenCheckpoint(const std::filesystem::path& folder, bool weight_only)
      : checkpoint(folder), inventory(take_inventory(checkpoint, weight_only)) {}

  Checkpoint checkpoint;
  Inventory inventory;
};

StoredWeight float_weight(const OpenCheckpoint& open, const std::string& module) {
  const StoredTensor& stored = open.checkpoint.files().at(module + ".weight");
  require<CheckpointError>(stored.shape.size() == 2, locate(stored),
                           " must be a matrix, but has shape ", stored.shape);
  return open.checkpoint.weight({.module = module, .shape = stored.shape});
}

Tensor values_of(const StoredWeight& stored) {
  const QuantizedWeight weight = stored.read();
  return weight.scheme().weights ? stored.plain_values(weight)
                                 : convert(weight.codes(), DType::f32);
}

/// A piece at a time, so that the file's pages never add up to a second copy.
void copy_bytes(const StoredTensor& stored, const Bytes& target) {
  constexpr std::int64_t kPieceElements = std::int64_t{1} << 22;
  require(target.size() == stored.bytes.size(), locate(stored), " has ", stored.bytes.size(),
          " bytes, but there is room for ", target.size());
  std::uint8_t* next = target.data();
  for (const StoredTensor& piece : stored.pieces(kPieceElements)) {
    next = std::ranges::copy(piece.bytes, next).out;
    stored.file->evict(piece.bytes);
  }
}

QuantizedWeight select_rows(const QuantizedWeight& weight, const Indices& rows) {
  for (const std::int64_t row : rows) {
    require(0 <= row && row < weight.out_features(), "a weight of ", weight.out_features(),
            " rows has no row ", row);
  }
  return with_rows(weight, rows);
}

void bind_reading(nb::module_& module) {
  nb::class_<StoredTensor>(module, "StoredTensor")
      .def_ro("name", &StoredTensor::name)
      .def_ro("type_name", &StoredTensor::type_name)
      .def_ro("shape", &StoredTensor::shape)
      .def("copy_to", copy_bytes, nb::arg().noconvert(), WithoutGil());

  nb::class_<StoredWeight>(module, "StoredWeight")
      .def_prop_ro("shape",
                   [](const StoredWeight& self) { return std::pair(self.spec.n, self.spec.k); })
      .def_prop_ro("is_quantized",
                   [](const StoredWeight& self) { return self.spec.scheme.weights.has_value(); })
      .def_prop_ro("limits_scales",
                   [](const StoredWeight& self) { return self.input.limits != ScaleLimits{}; })
      .def("read", &StoredWeight::read, WithoutGil())
      .def("values", values_of, WithoutGil());

  nb::class_<QuantizedModule>(module, "QuantizedModule")
      .def_prop_ro("float_name", &QuantizedModule::float_name)
      .def_ro("weights", &QuantizedModule::weights)
      .def_ro("is_stack", &QuantizedModule::is_stack)
      .def_ro("is_transposed_stack", &QuantizedModule::is_transposed_stack);

  nb::class_<Inventory>(module, "Inventory")
      .def_ro("modules", &Inventory::modules)
      .def_ro("others", &Inventory::others)
      .def_ro("warnings", &Inventory::warnings);

  nb::class_<OpenCheckpoint>(module, "OpenCheckpoint")
      .def(nb::init<const std::filesystem::path&, bool>(), WithoutGil())
      .def_ro("inventory", &OpenCheckpoint::inventory)
      .def("float_weight", float_weight, nb::keep_alive<0, 1>());
}

void bind_writing(nb::module_& module) {
  nb::class_<ModuleEncoder>(module, "ModuleEncoder")
      .def(nb::init<const std::string&, DType, const ModuleEncoder::NamedWeights&,
                    const std::vector<std::string>&>(),
           WithoutGil())
      .def_prop_ro("settings", &ModuleEncoder::settings)
      .def_prop_ro("warnings", &ModuleEncoder::warnings)
      .def("encode", &ModuleEncoder::encode, WithoutGil());

  nb::class_<StorableScheme>(module, "StorableScheme")
      .def_ro("scheme", &StorableScheme::scheme)
      .def_ro("warning", &StorableScheme::warning);
  module.def("storable_scheme", &storable_scheme);
}

}  // namespace

void bind_stored_modules(nb::module_& module) {
  bind_reading(module);
  bind_writing(module);
  module.def("select_rows", select_rows, WithoutGil());
}

}  // namespace narrowgauge::python
