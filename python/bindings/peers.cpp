#include "device/ranks/peer_link.h"

#include "bindings.h"

namespace dryfit::python {

void bind_peers(py::module_& module) {
  module.def(
      "link_peers",
      [](std::filesystem::path folder, std::function<void()> start, std::function<void(double)> pause,
         std::function<void(std::int64_t)> left_alone) {
        link_peers({std::move(folder), std::move(start), std::move(pause), std::move(left_alone)});
      },
      py::arg("folder"), py::arg("start"), py::arg("pause"), py::arg("left_alone"));
  module.def("become_rank", become_rank, py::arg("rank"));
  module.def("want_ranks", want_ranks, py::arg("ranks"));
  module.def("has_exchanged_messages", has_exchanged_messages);
  module.def("keeps_step_with_others", keeps_step_with_others);
  module.def(
      "broadcast_bytes",
      [](const std::string& group, std::int64_t source, const std::optional<py::bytes>& bytes) {
        const std::optional<std::string> heard =
            broadcast_bytes(group, source, bytes ? std::optional(std::string(*bytes)) : std::nullopt);
        return heard ? std::optional(py::bytes(*heard)) : std::nullopt;
      },
      py::arg("group"), py::arg("source"), py::arg("bytes"));
}

}  // namespace dryfit::python
