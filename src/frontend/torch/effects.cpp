#include "frontend/torch/effects.h"

#include <algorithm>
#include <ranges>

#include "frontend/torch/composites.h"
#include "ir/writes.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

// The ops that give something other than tensors, and find it in types or in elements alone. The
// rest ask about autograd, a storage or a device.
constexpr std::string_view kQuestions =
    "_batch_norm_impl_index _local_scalar_dense _nnpack_available _use_cudnn_ctc_loss "
    "_use_cudnn_rnn_flatten_weight _use_miopen_ctc_loss allclose can_cast cudnn_is_acceptable dim "
    "equal get_device is_complex is_floating_point is_nonzero is_same_size is_signed item numel "
    "promote_types result_type size sym_numel sym_size";

// The ops that neither give nor write a tensor, and that a graph can run or do without.
constexpr std::string_view kStatements =
    "_assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors _print "
    "sym_constrain_range sym_constrain_range_for_size";

// Their schemas say that they write to a tensor, but it is not its elements that change.
constexpr std::string_view kOtherWriters =
    "_coalesced_ _resize_output_ record_stream resize_as_sparse_ retain_grad set_data "
    "sparse_resize_ sparse_resize_and_clear_";

// "add" for "aten.add.Tensor", and nothing for an op that is not ATen's.
std::optional<std::string> aten_name(const Op& op) {
  if (op.name_space() != "aten") return std::nullopt;
  return std::string(op.base_name());
}

// The norms update their running statistics, though their schemas do not say so.
bool writes_unannounced(const Call& call, const std::string& name) {
  const auto statistics = call.op().schema.find("running_mean");
  if (!statistics || call.op().schema.parameters[*statistics].is_written ||
      (!call.has("running_mean") && !call.has("running_var")))
    return false;
  if (call.has("use_input_stats")) return call.flag("use_input_stats");
  if (name.ends_with("_functional") || name.ends_with("_backward")) return false;
  return call.has("training") ? call.flag("training") : name.find("_stats") != std::string::npos;
}

}  // namespace

bool addresses_storage(const Op& op) {
  return op.traits.addresses_storage || op.name().starts_with("aten._reshape_alias");
}

bool is_among(std::string_view word, std::string_view words) {
  return std::ranges::any_of(std::views::split(words, ' '),
                             [&](const auto& each) { return std::ranges::equal(each, word); });
}

void refuse_unknown_effects(const Call& call) {
  const Op& op = call.op();
  const std::optional<std::string> name = aten_name(op);
  if (!name) return;
  const auto is_tensor = [](const Parameter& result) { return result.type == "Tensor"; };
  if (!std::ranges::all_of(op.schema.results, is_tensor) && !is_among(*name, kQuestions)) {
    fail<UnsupportedError>("{} asks about something that a compiled graph does not keep",
                           short_op_name(op));
  }
  const bool is_statement = op.schema.results.empty() && !writes_arguments(op);
  if ((is_statement && !is_among(*name, kStatements)) || is_among(*name, kOtherWriters)) {
    fail<UnsupportedError>(
        "{} has an effect that a graph cannot hold\n  help: change only the elements of tensors, "
        "as copy_ does",
        short_op_name(op));
  }
}

void refuse_effects_lost_in_a_node(const Call& call) {
  const std::optional<std::string> name = aten_name(call.op());
  if (!name) return;
  if (writes_arguments(call.op()) && changes_metadata(call.op())) {
    fail<UnsupportedError>(
        "{} changes the sizes, the strides or the storage of a tensor\n  help: make a view, or "
        "change its elements with copy_",
        short_op_name(call.op()));
  }
  if (writes_unannounced(call, *name)) {
    fail<UnsupportedError>(
        "{} updates running statistics, which would be lost if it ran whole\n  help: save the "
        "model in eval() mode, or do not keep this op",
        short_op_name(call.op()));
  }
}

}  // namespace graphopt::readers
