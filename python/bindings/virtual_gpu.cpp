#include "dryfit/virtual_gpu.h"

#include <ATen/Context.h>
#include <torch/csrc/Event.h>
#include <torch/csrc/Storage.h>

#include "dryfit/frontend.h"
#include "python_frontend.h"
#include "records.h"

namespace dryfit::python {

void bind_virtual_gpu(py::module_& module) {
  bind_kernel(module);
  bind_graphs(module);
  set_frontend(make_python_frontend());
  py::class_<Job> job(module, "Job");
  job.def(py::init<>())
      .def_property_readonly("local_rank", &Job::local_rank)
      .def_property_readonly("local_world_size", &Job::local_world_size);
  DRYFIT_BIND(job, def_readwrite, world_size, rank, gpus_per_node, network_gbps, devices);
  py::class_<VirtualGpu>(module, "VirtualGpu", "A GPU whose tensors have shapes but no contents.")
      .def(py::init([](std::string gpu, std::string memory, std::optional<std::string> allocator, bool overcommit,
                       const Job& job) {
             return std::make_unique<VirtualGpu>(
                 VirtualGpuOptions{std::move(gpu), std::move(memory), std::move(allocator), overcommit, job});
           }),
           py::arg("gpu"), py::arg("memory"), py::arg("allocator"), py::arg("overcommit"), py::arg("job"))
      .def("close", &VirtualGpu::close)
      .def_property_readonly("gpu", &VirtualGpu::gpu)
      .def_property_readonly("job", &VirtualGpu::job)
      .def_property_readonly("total_bytes", &VirtualGpu::total_bytes)
      .def_property_readonly("free_bytes", &VirtualGpu::free_bytes)
      .def_property_readonly("allocated_bytes", &VirtualGpu::allocated_bytes)
      .def_property_readonly("reserved_bytes", &VirtualGpu::reserved_bytes)
      .def_property_readonly("peak_allocated_bytes", &VirtualGpu::peak_allocated_bytes)
      .def_property_readonly("peak_reserved_bytes", &VirtualGpu::peak_reserved_bytes)
      .def_property_readonly("recording", &VirtualGpu::recording, "A copy of what has been recorded so far.")
      .def("estimate", &VirtualGpu::estimate, "The report on what has been recorded so far.")
      .def("ran_out_of_memory", &VirtualGpu::ran_out_of_memory)
      .def("off_the_record", [](VirtualGpu& self, const py::function& work) { self.off_the_record([&] { work(); }); })
      .def("reset_peaks", &VirtualGpu::reset_peaks)
      .def("empty_cache", &VirtualGpu::empty_cache)
      .def("set_memory_fraction", &VirtualGpu::set_memory_fraction, py::arg("fraction"))
      .def("configure_allocator", &VirtualGpu::configure_allocator, py::arg("settings"))
      .def("clear_workspaces", &VirtualGpu::clear_workspaces)
      .def("label", &VirtualGpu::label, py::arg("tensor"), py::arg("category"), py::arg("name") = "")
      .def("add_parameter", &VirtualGpu::add_parameter, py::arg("parameter"), py::arg("name"))
      .def("set_phase", &VirtualGpu::set_phase, py::arg("phase"))
      .def("end_step", &VirtualGpu::end_step, py::arg("extends_last") = false)
      .def("assume", &VirtualGpu::assume, py::arg("text"))
      .def("assume_throughout", &VirtualGpu::assume_throughout, py::arg("text"))
      .def("warn", &VirtualGpu::warn, py::arg("text"));
  module.attr("DEFAULT_GPU") = kDefaultGpu;
  module.attr("CUDA_VERSION") =
      std::to_string(cuda_version() / 1000) + "." + std::to_string(cuda_version() % 1000 / 10);
  module.attr("CUDNN_VERSION") = cudnn_version();
  module.def("current_gpu", &VirtualGpu::current, py::return_value_policy::reference);
  module.def("is_virtual", is_virtual, py::arg("tensor"),
             "Whether the tensor lives on the virtual GPU that is open now.");
  module.def("resize_storage", [](const py::handle& storage, std::int64_t bytes) {
    resize_virtual_storage(THPStorage_Unpack(storage.ptr()), bytes);
  });
  module.def("elapsed_milliseconds", [](const py::handle& start, const py::handle& end) {
    if (!THPEvent_Check(start.ptr()) || !THPEvent_Check(end.ptr())) throw py::type_error("Expected two CUDA events.");
    return reinterpret_cast<THPEvent*>(start.ptr())->event.elapsedTime(reinterpret_cast<THPEvent*>(end.ptr())->event);
  });
  module.def("default_generator", [] { return at::globalContext().defaultGenerator(c10::Device(c10::kCUDA, 0)); });
  module.def("declare_module", [](std::string name, std::string type, Index parent) {
    return declare_module({std::move(name), std::move(type), parent});
  });
  module.def("current_device_index", current_device_index);
  module.def("select_device", select_device);
  module.def("initialize_cuda", initialize_cuda);
  module.def("run_own_kernels", run_own_kernels);
  module.def("attention_allows", attention_allows);
  module.def("current_module", current_module);
  module.def("enter_module", enter_module);
  module.def("leave_module", leave_module);
  module.def("fix_site", fix_site);
  module.def("free_site", free_site);
  module.def("declare_source", [](std::string file, int line, std::string function) {
    return declare_source({std::move(file), line, std::move(function)});
  });
  module.def("known_values", known_values);
}

}  // namespace dryfit::python
