// The storages that a library holds outside its arena, during one forward or backward call.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "bridge/bridge.h"

struct GraphoptTorchStore {
 public:
  // `offer` may be null.
  GraphoptTorchStore(int count, c10::Device device, const GraphoptTorchOffer* offer);

  [[nodiscard]] bool lasts() const { return &storages_ != &own_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  c10::Storage& operator[](int tensor) { return storages_[tensor]; }

  // Puts a result, which nothing else refers to any more, where the library expects it. With
  // `held` not negative, that is this store.
  void receive(at::Tensor result, DLTensor destination, int held, bool may_stay_on_host);

 private:
  bool replace_callers(const c10::Storage& storage, const DLTensor& destination);

  c10::Device device_;
  std::vector<c10::Storage> own_;
  std::vector<c10::Storage>& storages_;
  GraphoptTorchOffer offer_{};
};
