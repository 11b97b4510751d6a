// Everything that this extension must spell differently for different releases of PyTorch.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>
#include <torch/csrc/autograd/function.h>
#include <torch/headeronly/version.h>

#include <memory>
#include <utility>

#define GRAPHOPT_TORCH_RELEASE ((TORCH_VERSION_MAJOR * 100) + TORCH_VERSION_MINOR)

namespace graphopt::python {

// An owning pointer to an autograd node: std::shared_ptr before 2.13, then c10::intrusive_ptr.
using NodePointer = decltype(torch::autograd::Edge::function);

template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
#if GRAPHOPT_TORCH_RELEASE >= 213
  return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
#else
  // This deleter frees a long chain of nodes without recursion, which would overflow the stack.
  return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                               torch::autograd::deleteNode);
#endif
}

// Runs the hooks that a user has registered for new autograd nodes.
inline void announce_node([[maybe_unused]] const NodePointer& node) {
#if GRAPHOPT_TORCH_RELEASE >= 214
  torch::autograd::fire_node_creation_hooks(node);
#endif
}

// Puts the storage in the copy-on-write state without keeping a second owner of its memory.
inline void mark_copy_on_write(c10::StorageImpl& storage) {
  namespace cow = c10::impl::cow;
#if GRAPHOPT_TORCH_RELEASE >= 213
  // From 2.13 a "materializer" callback ends that state. Resizing a storage may replace its pointer
  // and leave the callback, and PyTorch's own then asserts that the pointer is still copy-on-write.
  if (!cow::is_cow_data_ptr(storage.data_ptr())) storage.clear_materializer();
  cow::lazy_clone_storage(storage);
  storage.clear_materializer();
  storage.set_materializer([](c10::StorageImpl* written) {
    if (cow::is_cow_data_ptr(written->data_ptr())) cow::materialize_cow(written);
  });
#else
  cow::lazy_clone_storage(storage);
#endif
}

}  // namespace graphopt::python
