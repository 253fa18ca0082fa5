#include "device/trace/graphs.h"

#include <pybind11/functional.h>

#include "bindings.h"
#include "python_frontend.h"

namespace dryfit::python {
namespace {

// torch's Python passes a storage as the address of its StorageImpl.
c10::StorageImpl* storage_from(std::uintptr_t address) {
  return reinterpret_cast<c10::StorageImpl*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void bind_graphs(py::module_& module) {
  const py::class_<CapturedGraph> graph(module, "CapturedGraph");
  const py::class_<PoolState> state(module, "PoolState");
  module.def("begin_capture", begin_capture);
  module.def("end_capture", end_capture);
  module.def("is_capturing", is_capturing);
  module.def("replay_graph", replay_graph);
  module.def("rehearse", rehearse);
  module.def("enter_pool", enter_pool);
  module.def("leave_pool", leave_pool);
  module.def("hold_pool", hold_pool);
  module.def("release_pool", release_pool);
  module.def("pool_state", pool_state);
  module.def("restore_pool", [](const PoolState& earlier, const std::vector<std::uintptr_t>& addresses) {
    std::vector<c10::StorageImpl*> owners;
    std::ranges::transform(addresses, std::back_inserter(owners), storage_from);
    restore_pool(earlier, owners);
  });
  module.def("free_restored_block", free_restored_block);
  module.def("storage_at",
             [](std::uintptr_t pointer, std::int64_t bytes) { return py::cast(storage_at(pointer, bytes)); });
  module.def("owns_memory", [](std::uintptr_t storage) { return owns_memory(*storage_from(storage)); });
  module.def("disown_memory", [](std::uintptr_t storage) { disown_memory(*storage_from(storage)); });
  module.def("tensor_on", [](const py::handle& storage, c10::ScalarType dtype, const std::vector<std::int64_t>& sizes,
                             const std::vector<std::int64_t>& strides, std::int64_t offset) {
    return tensor_on(storage.cast<c10::Storage>(), dtype, sizes, strides, offset);
  });
}

}  // namespace dryfit::python
