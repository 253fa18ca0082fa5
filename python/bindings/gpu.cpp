#include "dryfit/gpu.h"

#include "records.h"

namespace dryfit::python {

void bind_gpu(py::module_& module) {
  py::class_<Gpu> gpu(module, "Gpu", "A card's data sheet.");
  gpu.def(py::init<>());
  DRYFIT_BIND(gpu, def_readwrite, name, product, compute_capability, multiprocessors, threads_per_multiprocessor,
              memory_bytes, context_bytes, memory_bandwidth_bytes_per_second, l2_cache_bytes, base_clock_hz,
              boost_clock_hz, power_limit_watts, flops_per_second, link_bytes_per_second, sources,
              host_link_bytes_per_second, time_parameters);
  gpu.def_property_readonly("shared_memory_bytes", &Gpu::shared_memory_bytes);
  gpu.def("__repr__", [](const Gpu& self) { return "<Gpu " + self.name + ">"; });
  add_record(gpu);
  module.def("gpus", gpus, "The GPU table, with your own GPUs.");
  module.def("find_gpu", find_gpu, py::arg("name"));
  module.def("register_gpu", register_gpu, py::arg("gpu"),
             "Adds a GPU for this process, or replaces the one with its name.");
}

}  // namespace dryfit::python
