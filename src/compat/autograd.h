#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>

namespace dryfit::compat {

/// Later versions of torch count a node's references in the node itself.
template <typename Node, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Node>(std::forward<Arguments>(arguments)...);
  }
}

}  // namespace dryfit::compat
