// A compiled library, loaded into this process.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "bridge/bridge.h"
#include "graphopt/abi.h"
#include "loans.h"
#include "tensors.h"

namespace graphopt::python {

class FrozenWeights;
class PackedWeights;

// The library did not accept its arguments, and has written nothing.
class Refusal : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

using Ports = std::span<const graphopt_port>;
using Plan = std::unique_ptr<const graphopt_plan, void (*)(const graphopt_plan*)>;

// The C ABI, with exceptions in place of statuses.
class Library {
 public:
  explicit Library(const std::string& path);
  // Shares the code, but has frozen weights of its own.
  Library(const Library& other);
  // Another entry point, which shares the packed weights.
  Library(const Library& other, int entry);
  Library& operator=(const Library&) = delete;
  ~Library();

  [[nodiscard]] const graphopt_library& abi() const { return *abi_; }
  // The file's bytes, even if it has since been removed.
  [[nodiscard]] std::string_view image() const { return {image_.get(), image_bytes_}; }
  [[nodiscard]] bool is_for_gpu() const { return abi_->device_type == kDLCUDA; }
  [[nodiscard]] bool calls_torch() const { return lend_ != nullptr; }
  // libtorch's ops get views of real tensors, which they may keep.
  [[nodiscard]] bool takes_absent_tangents() const {
    return abi_->abi_version >= GRAPHOPT_ABI_TAKES_ABSENT_TANGENTS && !is_for_gpu() &&
           !calls_torch();
  }
  [[nodiscard]] Ports inputs() const { return ports(abi_->inputs, abi_->input_count); }
  [[nodiscard]] Ports outputs() const { return ports(abi_->outputs, abi_->output_count); }
  [[nodiscard]] Ports tangents() const { return ports(abi_->tangents, abi_->tangent_count); }
  [[nodiscard]] Ports gradients() const { return ports(abi_->gradients, abi_->gradient_count); }

  // Whether a call may leave that input undefined, and so read its stored value where it lies. No
  // one can change such a weight, so it needs no copy and no watch.
  [[nodiscard]] bool reads_in_place(size_t input) const;
  [[nodiscard]] DLTensor stored(size_t input) const;
  // Null if it has no stored value.
  [[nodiscard]] const void* stored_data(size_t input) const {
    return weights_.empty() ? nullptr : weights_.at(input);
  }
  // Takes the pages of a weight in the library's own file out of resident memory, until it is read.
  void evict_stored(size_t input, size_t bytes) const;
  // Maps the file beside the library, whose tensors then count as stored.
  void open_weights_beside();
  [[nodiscard]] int entry_count() const { return has_instances() ? abi_->entry_count : 1; }
  [[nodiscard]] std::string name() const { return has_instances() ? abi_->name : "forward"; }
  [[nodiscard]] bool has_packs() const { return has_instances() && !is_for_gpu(); }

  // Throws, or warns, if PyTorch's settings ask for repeatable results that it may not give.
  void check_determinism() const;

  [[nodiscard]] Plan prepare(const DLTensor* inputs) const;
  [[nodiscard]] Plan resume(const void* header) const;
  [[nodiscard]] FrozenWeights& frozen_weights() const { return *frozen_weights_; }
  [[nodiscard]] PackedWeights& packed_weights() const { return *packed_weights_; }
  [[nodiscard]] Lender& lender() const { return lender_; }
  void freeze(const Plan& plan, const graphopt_call& call) const;
  // A custom op whose operand lies in one of `lent` is given that tensor's own storage.
  void forward(const Plan& plan, const graphopt_call& call, graphopt_packs* packs,
               const Tensors& lent, const GraphoptTorchOffer& offer) const;
  void backward(const Plan& plan, const graphopt_call& call, const Tensors& lent,
                const GraphoptTorchOffer& offer) const;

  // Of a plan's saved values, those that are held in storage of their own, and the others.
  [[nodiscard]] size_t held_count() const {
    return abi_->abi_version >= GRAPHOPT_ABI_HOLDS_TENSORS ? abi_->held_count : 0;
  }
  [[nodiscard]] std::span<const DLTensor> held_values(const Plan& plan) const {
    return {held_count() > 0 ? plan->saved + abi_->saved_count - held_count() : nullptr,
            held_count()};
  }
  [[nodiscard]] std::span<const DLTensor> values_in_arena(const Plan& plan) const {
    return {plan->saved, abi_->saved_count - held_count()};
  }
  [[nodiscard]] size_t arena_bytes(const Plan& plan) const {
    return held_count() > 0 ? plan->arena_bytes_without_held : plan->arena_bytes;
  }

  // On a GPU, a call only queues work. `synchronize` waits for the current stream of the device on
  // which the last noted call ran, and throws if any of that work failed.
  void note_queued(const Arena& arena) const;
  void synchronize() const;

 private:
  static Ports ports(const graphopt_port* first, int32_t count) {
    return {first, static_cast<size_t>(count)};
  }

  [[nodiscard]] bool has_instances() const {
    return abi_->abi_version >= GRAPHOPT_ABI_HAS_INSTANCES;
  }
  template <class Pass>
  void run(const Pass& pass, const Tensors& lent, const GraphoptTorchOffer& offer) const;
  void find_weights();

  void map_image(const std::string& path);

  std::shared_ptr<void> handle_;
  std::shared_ptr<const char> image_;
  size_t image_bytes_ = 0;
  // Null unless it calls libtorch.
  decltype(&graphopt_torch_lend) lend_ = nullptr;
  decltype(&graphopt_torch_offer) offer_ = nullptr;
  const graphopt_library* abi_;
  std::shared_ptr<graphopt_instance> beside_;  // holds the weights that lie beside the library
  std::vector<const void*> weights_;           // for each input; or empty
  std::unique_ptr<FrozenWeights> frozen_weights_;
  std::shared_ptr<PackedWeights> packed_weights_;
  mutable Lender lender_;

  mutable std::mutex last_call_mutex_;
  mutable std::vector<uint64_t> last_record_;
  mutable c10::Device last_device_ = c10::kCPU;
};

}  // namespace graphopt::python
