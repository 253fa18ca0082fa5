#include "device/ranks/peer_link.h"

#include "bindings.h"
#include "device/outside/node.h"

namespace dryfit::python {

void bind_peers(py::module_& module) {
  module.def(
      "link_peers",
      [](py::object object) {
        const auto ranks = share(std::move(object));
        link_peers(
            {.running =
                 [=] { return in_python([&] { return ranks->attr("running")().cast<std::set<std::int64_t>>(); }); },
             .want =
                 [=](const auto& wanted) {
                   return in_python([&] { return py::cast<bool>(ranks->attr("want")(wanted)); });
                 },
             .post = [=](const std::string& key,
                         const std::string& bytes) { in_python([&] { ranks->attr("post")(key, py::bytes(bytes)); }); },
             .fetch =
                 [=](std::int64_t peer, const std::string& key, bool can_do_without) {
                   return in_python([&] {
                     auto [bytes, has_ended] = ranks->attr("fetch")(peer, key, can_do_without)
                                                   .cast<std::pair<std::optional<std::string>, bool>>();
                     return PeerLink::Fetched{std::move(bytes), has_ended};
                   });
                 },
             .leave_with = [=](std::int64_t peer) { in_python([&] { ranks->attr("leave_with")(peer); }); },
             .runs_roots = ranks->attr("runs_roots").cast<bool>()});
      },
      py::arg("ranks"));
  module.def("visits", [] {
    py::list list;
    for (const Visit& each : visits()) {
      using namespace py::literals;
      list.append(py::dict("device"_a = each.device, "bytes"_a = each.bytes, "most_bytes"_a = each.most_bytes,
                           "file"_a = each.source.file, "line"_a = each.source.line));
    }
    return list;
  });
  module.def("make_cuda_context", make_cuda_context);
  module.def("begin_on_first_card", begin_on_first_card);
  module.def("see_only_own_card", see_only_own_card);
  module.def("share_card", share_card, py::arg("file"), py::arg("name"));
  module.def("leave_card", leave_card);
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
