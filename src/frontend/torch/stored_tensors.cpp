#include "frontend/torch/stored_tensors.h"

#include <algorithm>

#include "format/weights.h"
#include "frontend/torch/conventions.h"
#include "frontend/torch/effects.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

int64_t first_byte(const TensorType& type) { return type.offset.example() * byte_size(type.dtype); }

// The bytes of a storage that some tensors use.
struct Coverage {
  int64_t start = INT64_MAX;
  std::vector<bool> is_used;  // from `start` to the last one
  bool overlaps = false;

  explicit Coverage(const std::vector<StoredTensor>& tensors) {
    for (const StoredTensor& tensor : tensors) {
      if (tensor.type.numel() != 0) start = std::min(start, first_byte(tensor.type));
    }
    for (const StoredTensor& tensor : tensors) {
      if (tensor.type.numel() != 0) mark(tensor.type, 0, first_byte(tensor.type) - start);
    }
  }

 private:
  void mark(const TensorType& type, int dim, int64_t place) {
    const int64_t width = byte_size(type.dtype);
    if (dim < type.rank()) {
      const int64_t step = type.strides[dim].example() * width;
      for (int64_t i = 0, size = type.sizes[dim].example(); i < size; ++i)
        mark(type, dim + 1, place + i * step);
      return;
    }
    if (std::ssize(is_used) < place + width) is_used.resize(place + width);
    for (int64_t byte = place; byte < place + width; ++byte) {
      overlaps = overlaps || is_used[byte];
      is_used[byte] = true;
    }
  }
};

bool overlap(std::vector<StoredTensor> tensors) {
  // Dense tensors that lie one after another, as a cache's layers do, need no marking.
  std::ranges::sort(tensors, {}, [](const StoredTensor& x) { return first_byte(x.type); });
  int64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    if (!is_dense(tensor.type) || first_byte(tensor.type) < end) return Coverage(tensors).overlaps;
    end = first_byte(tensor.type) + tensor.type.bytes().example();
  }
  return false;
}

// Whether the constant could be the buffer itself. A literal is not, and a norm's statistics equal
// other zeros and ones only by chance.
bool could_be_same(const StoredTensor& constant, const Value& value, const StoredTensor& buffer) {
  const auto copies = [](const Node* user) {
    return is_among(user->op().family(), "aten.lift_fresh_copy aten.clone");
  };
  const std::string name = buffer.label.substr(buffer.label.rfind('.') + 1);
  return constant.may_be_a_buffer && buffer.role == Input::Role::Buffer &&
         constant.type == buffer.type && !std::ranges::all_of(value.users(), copies) &&
         !is_among(name, "running_mean running_var num_batches_tracked");
}

std::string name_of(const StoredTensor& tensor) {
  return tensor.label.empty() ? fmt::format("a constant {}", tensor.type)
                              : fmt::format("'{}'", tensor.label);
}

// The tensor among these that holds all the others, or else a flat one that spans them.
StoredTensor whole_of(const std::vector<StoredTensor>& tensors, const Coverage& coverage) {
  StoredTensor whole = tensors[0];
  const int64_t width = byte_size(whole.type.dtype);
  const int64_t count = std::ssize(coverage.is_used) / width;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.type.dtype == whole.type.dtype) continue;
    fail<UnsupportedError>(
        "{} and {} share memory as different dtypes, and the model writes to one of them\n"
        "  help: keep one, and convert it where the other is used",
        name_of(whole), name_of(tensor));
  }
  for (const StoredTensor& tensor : tensors) {
    if (is_dense(tensor.type) && tensor.type.numel() == count) return tensor;
  }
  whole.type = {whole.type.dtype, {count}, {1}, coverage.start / width, whole.type.device};
  if (!whole.label.empty()) whole.label += "_storage";
  return whole;
}

}  // namespace

Value* StoredTensors::value_of(const StoredTensor& tensor) {
  Storage& storage = storages_[tensor.storage];
  for (const Used& used : storage.used) {
    if (used.tensor.type == tensor.type) return used.value;  // a tied weight
  }
  const auto known = state_.find(tensor.storage);
  if (storage.used.empty()) storage.overlaps = known != state_.end() && overlap(known->second);
  const bool is_view = storage.overlaps && tensor.type.numel() != 0 &&
                       std::ranges::count(known->second, tensor.type, &StoredTensor::type) > 0;
  Value* value =
      in_context([&] { return name_of(tensor); },
                 [&] { return is_view ? add_view(tensor, storage) : add_apart(tensor, storage); });
  recorder_.note_stored(value, tensor.type);
  if (value->kind() == Value::Kind::Input && !tensor.requires_grad)
    recorder_.frozen_inputs.push_back(value->index());
  storage.used.push_back({tensor, value});
  return value;
}

Value* StoredTensors::add_apart(const StoredTensor& tensor, Storage& storage) {
  const std::string_view bytes = tensor.bytes();
  storage.bytes = bytes.size();
  const TensorType type = dense_type_like(tensor.type);
  std::string elements = relaid(bytes, tensor.type, type);
  if (tensor.label.empty() && !is_state(tensor.storage))
    return recorder_.add_literal(type, std::move(elements));
  return recorder_.add_weight(tensor.label, tensor.role, type, std::move(elements));
}

Value* StoredTensors::add_view(const StoredTensor& tensor, Storage& storage) {
  if (storage.whole == nullptr) {
    const Coverage coverage(state_.at(tensor.storage));
    const StoredTensor whole = whole_of(state_.at(tensor.storage), coverage);
    const std::string_view bytes = tensor.bytes();
    const TensorType type = dense_type_like(whole.type);
    std::string elements = relaid(bytes, whole.type, type);
    // What lies between the tensors is not the model's, and must not be written out.
    for (size_t i = 0; i < elements.size(); ++i) {
      if (!coverage.is_used[i]) elements[i] = 0;
    }
    storage.bytes = bytes.size();
    storage.start = whole.type.offset.example();
    storage.whole = recorder_.add_weight(whole.label, whole.role, type, std::move(elements));
  }
  TensorType place = tensor.type;
  place.offset = place.offset - storage.start;
  if (place == storage.whole->type()) return storage.whole;
  const Op& view = recorder_.graph().ops().get("aten.as_strided");
  return recorder_.add(view, {storage.whole, place.sizes, place.strides, place.offset})
      .at(0)
      .as<Value*>();
}

bool StoredTensors::is_shared(Value* value) const {
  return std::ranges::any_of(
      storages_, [&](const auto& entry) { return entry.second.whole == value->base(); });
}

bool StoredTensors::is_written(const Storage& storage) const {
  return std::ranges::any_of(storage.used,
                             [&](const Used& used) { return recorder_.is_written(used.value); });
}

bool StoredTensors::find_more_state(ByStorage& state) const {
  bool has_found = false;
  for (const auto& [key, storage] : storages_) {
    if (!is_written(storage)) continue;
    std::vector<StoredTensor> tensors;
    if (state.contains(key)) tensors = state.at(key);
    const size_t known = tensors.size();
    for (const Used& used : storage.used) {
      if (std::ranges::count(tensors, used.tensor.type, &StoredTensor::type) == 0)
        tensors.push_back(used.tensor);
    }
    const auto is_literal = [](const StoredTensor& x) { return x.label.empty(); };
    if (tensors.size() == known || (std::ranges::none_of(tensors, is_literal) && !overlap(tensors)))
      continue;
    state[key] = std::move(tensors);
    has_found = true;
  }
  return has_found;
}

// Equal bytes alone prove nothing, since many tensors start as zeros. They are taken for one
// storage if a tensor views only a part of them, or if one side is written and the other only read.
void StoredTensors::refuse_forgotten_sharing() const {
  const auto is_part = [](const Storage& storage) {
    return std::ranges::any_of(storage.used, [&](const Used& used) {
      return std::cmp_less(used.tensor.type.bytes().example(), storage.bytes);
    });
  };
  std::multimap<size_t, const Storage*> weights;  // by size
  for (const auto& [key, storage] : storages_) {
    if (storage.bytes > 0 && storage.used.at(0).tensor.section == StoredTensor::Section::Weights)
      weights.emplace(storage.bytes, &storage);
  }
  for (const auto& [key, constant] : storages_) {
    const StoredTensor& tensor = constant.used.at(0).tensor;
    if (tensor.section != StoredTensor::Section::Constants) continue;
    for (auto [entry, end] = weights.equal_range(constant.bytes); entry != end; ++entry) {
      const Storage& weight = *entry->second;
      const int writes = int{is_written(constant)} + int{is_written(weight)};
      const bool is_suspect =
          (writes > 0 && (is_part(constant) || is_part(weight))) ||
          (writes == 1 && could_be_same(tensor, *constant.used[0].value, weight.used[0].tensor));
      if (!is_suspect) continue;
      const std::string bytes(tensor.bytes());
      if (bytes != weight.used[0].tensor.bytes()) continue;
      fail<UnsupportedError>(
          "{} and {} seem to have shared memory, which PyTorch's file does not record, and the "
          "model writes to one of them\n  help: register both as persistent buffers",
          name_of(weight.used[0].tensor), name_of(tensor));
    }
  }
}

std::unique_ptr<Graph> record_model(const std::shared_ptr<OpTable>& ops,
                                    const std::vector<std::string>& keep,
                                    const std::function<void(Recorder&, StoredTensors&)>& record) {
  for (StoredTensors::ByStorage state;;) {
    auto graph = std::make_unique<Graph>(ops);
    Recorder recorder(*graph, keep);
    StoredTensors stored(recorder, state);
    try {
      record(recorder, stored);
    } catch (const Error&) {
      // The failure may come from having taken state for a constant.
      if (stored.find_more_state(state)) continue;
      throw;
    }
    if (stored.find_more_state(state)) continue;
    stored.refuse_forgotten_sharing();
    recorder.finish();
    if (!recorder.layouts().inputs_matter()) allow_any_strides(*graph);
    return graph;
  }
}

}  // namespace graphopt::readers
