#include "bindings.h"

NB_MODULE(_core, module) {
  namespace python = narrowgauge::python;
  // torch's compiler keeps layers alive until the process ends, which is no leak to report.
  nanobind::set_leak_warnings(false);
  module.attr("__version__") = NARROWGAUGE_VERSION;
  python::bind_errors();
  python::bind_tensors(module);
  python::bind_devices(module);
  python::bind_parallel(module);
  python::bind_formats(module);
  python::bind_weights(module);
  python::bind_operations(module);
  python::bind_linear(module);
  python::bind_adapter(module);
  python::bind_moe(module);
  python::bind_hosted_workspace(module);
  python::bind_hosted(module);
  python::bind_hosted_linear(module);
  python::bind_hosted_attention(module);
  python::bind_cache(module);
  python::bind_attention_options(module);
  python::bind_attention(module);
  python::bind_attention_layers(module);
  python::bind_attention_variants(module);
  python::bind_description(module);
  python::bind_checkpoints(module);
  python::bind_relay(module);
  python::bind_stored_modules(module);
  python::bind_evaluate(module);
  python::bind_model(module);
  python::bind_quantize(module);
  python::bind_bench(module);
}
