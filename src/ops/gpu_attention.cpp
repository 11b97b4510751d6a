// A result that is an integer or an undefined tensor has no type, but keeps its place.
#include "ops/gpu_attention.h"

#include <algorithm>
#include <array>
#include <map>

#include "ops/registry.h"

namespace graphopt::ops {
namespace {

constexpr std::string_view kEfficient = "aten._scaled_dot_product_efficient_attention";
constexpr std::array<std::string_view, 3> kFamilies = {"aten._scaled_dot_product_flash_attention",
                                                       kEfficient,
                                                       "aten._scaled_dot_product_cudnn_attention"};
constexpr std::string_view kBackward = "_backward";

// The memory order [batch, position, head, depth].
DimOrder by_position() { return {0, 2, 1, 3}; }

Shape output_sizes(const Call& call) {
  const TensorType& query = call.type("query");
  for (const char* name : {"query", "key", "value"}) {
    require_rank(call.type(name), 4, 4);
    require_same_dtype(query, call.type(name));
  }
  const Shape& key = call.type("key").sizes;
  require_same_sizes(call, {query.sizes[3]}, {key[3]});
  require_same_sizes(call, {key[2]}, {call.type("value").sizes[2]});
  if (call.flag("return_debug_mask")) fail<UnsupportedError>("attention that returns its scores");
  return replaced(query.sizes, 3, call.type("value").sizes[3]);
}

TensorType like(const Call& call, const char* name) {
  return type_like(call.type(name), call.type(name).dtype, {});
}

Types infer_flash(const Call& call) {
  const Shape sizes = output_sizes(call);
  require_same_sizes(call, sizes, call.type("query").sizes);
  return {like(call, "query"),
          contiguous_type(DType::F32, part(sizes, 0, 3)),
          {},
          {},
          {},
          {},
          contiguous_type(DType::U64, {2}),
          contiguous_type(DType::U64, {}),
          contiguous_type(call.type("query").dtype, {0})};
}

Types infer_efficient(const Call& call) {
  constexpr int64_t kQueriesInBlock = 32;
  const Shape sizes = output_sizes(call);
  const Sym queries =
      call.flag("compute_log_sumexp") ? ceildiv(sizes[2], kQueriesInBlock) * kQueriesInBlock : 0;
  const TensorType seed = contiguous_type(DType::I64, {});
  return {dense_type(call.type("query").dtype, sizes, by_position()),
          contiguous_type(DType::F32, {sizes[0], sizes[1], queries}), seed, seed};
}

Types infer_cudnn(const Call& call) {
  const Shape sizes = output_sizes(call);
  const TensorType& query = call.type("query");
  const TensorType seed = contiguous_type(DType::I64, {});
  return {sizes == query.sizes
              ? like(call, "query")
              : dense_type(query.dtype, sizes, memory_order(query.sizes, query.strides)),
          contiguous_type(DType::F32, replaced<Sym>(sizes, 3, 1)),
          {},
          {},
          {},
          {},
          seed,
          seed,
          {}};
}

Types infer_backward(const Call& call) {
  require_same_sizes(call, call.type("out").sizes, output_sizes(call));
  require_same_sizes(call, call.type("grad_out").sizes, output_sizes(call));
  return {like(call, "query"), like(call, "key"), like(call, "value")};
}

Types infer_efficient_backward(const Call& call) {
  constexpr int64_t kBiasAlignment = 16;
  require_same_sizes(call, call.type("out").sizes, output_sizes(call));
  require_same_sizes(call, call.type("grad_out_").sizes, output_sizes(call));
  Types types;
  for (const char* name : {"query", "key", "value"})
    types.emplace_back(dense_type(call.type(name).dtype, call.type(name).sizes, by_position()));
  std::optional<TensorType>& of_bias = types.emplace_back();
  if (call.has("attn_bias") && call.arg("grad_input_mask").as<Arg::List>().at(3).as<bool>()) {
    const TensorType& bias = call.type("attn_bias");
    const Sym padded = ceildiv(bias.sizes.back(), kBiasAlignment) * kBiasAlignment;
    of_bias = contiguous_type(bias.dtype, replaced(bias.sizes, bias.rank() - 1, padded));
    of_bias->sizes = bias.sizes;
  }
  return types;
}

// Backward's parameters are named after forward's operands and results.
std::vector<Value*> derive(Builder& builder, const Derivation& derivation) {
  const Node& node = derivation.node;
  const Call call = node.call();
  const std::vector<bool>& is_wanted = derivation.is_wanted;
  const bool wants_bias = is_wanted.size() > 3 && is_wanted[3];
  if (derivation.tangents[0] == nullptr || derivation.tangents[1] != nullptr ||
      (wants_bias && node.op().family() != kEfficient) ||
      (call.has("compute_log_sumexp") && !call.flag("compute_log_sumexp")))
    fail<UnsupportedError>("{} has no derivative for this call", short_op_name(node.op()));
  const size_t seed = node.op().family() == kEfficient ? 2 : 6;
  const std::map<std::string_view, Arg> others = {
      {"grad_out", derivation.tangents[0]},
      {"grad_out_", derivation.tangents[0]},
      {"out", node.result(0)},
      {"logsumexp", node.result(1)},
      {"philox_seed", node.result(seed)},
      {"philox_offset", node.result(seed + 1)},
      {"max_q", call.type("query").sizes[2]},
      {"max_k", call.type("key").sizes[2]},
      {"grad_input_mask",
       Arg::List{static_cast<bool>(is_wanted[0]), static_cast<bool>(is_wanted[1]),
                 static_cast<bool>(is_wanted[2]), wants_bias}}};
  const Op& backward =
      builder.graph().ops().get(fmt::format("{}{}", node.op().family(), kBackward));
  std::vector<Arg> args;
  for (const Parameter& parameter : backward.schema.parameters) {
    const auto other = others.find(parameter.name);
    args.push_back(other != others.end() ? other->second : call.arg(parameter.name));
  }
  std::vector<Value*> gradients = builder.add(backward, std::move(args))->results();
  gradients.resize(is_wanted.size());
  return gradients;
}

void define_op(OpTable& table, const std::string& signature, Types (*infer)(const Call&)) {
  Op op{.schema = Schema::parse("aten::_scaled_dot_product_" + signature),
        .infer = infer,
        .covers = [](const Call&) { return false; }};
  op.traits.derivative = op.family().ends_with(kBackward);
  op.traits.random = !op.traits.derivative;
  if (!op.traits.derivative) op.derive = derive;
  // Autograd passes these undefined, although the schemas do not say that it may.
  for (Parameter& parameter : op.schema.parameters) {
    if (parameter.name == "attn_bias" || parameter.name.starts_with("cum_seq_"))
      parameter.is_optional = true;
  }
  table.add(std::move(op));
}

}  // namespace

bool is_gpu_attention(const Op& op) {
  return op.overload() == "default" && std::ranges::count(kFamilies, op.family()) > 0;
}

bool is_gpu_attention_backward(const Op& op) {
  const std::string_view family = op.family();
  return family.ends_with(kBackward) &&
         std::ranges::count(kFamilies, family.substr(0, family.size() - kBackward.size())) > 0;
}

std::vector<size_t> results_on_host(const Op& op) {
  return op.family() == kEfficient ? std::vector<size_t>{2, 3} : std::vector<size_t>();
}

std::vector<size_t> arguments_on_host(const Call& call) {
  const Op& op = call.op();
  if (!is_gpu_attention_backward(op) || !op.family().starts_with(kEfficient) ||
      call.arg("dropout_p").is_number(0))
    return {};
  return {op.schema.find("philox_seed").value(), op.schema.find("philox_offset").value()};
}

void define_gpu_attention(OpTable& table) {
  constexpr std::string_view kOperands = "Tensor query, Tensor key, Tensor value";
  constexpr std::string_view kLengths =
      "Tensor cum_seq_q, Tensor cum_seq_k, SymInt max_q, SymInt max_k";
  constexpr std::string_view kSeeds = "Tensor philox_seed, Tensor philox_offset";
  const auto add = [&](std::string_view signature, Types (*infer)(const Call&)) {
    define_op(table,
              fmt::format(fmt::runtime(signature), fmt::arg("operands", kOperands),
                          fmt::arg("lengths", kLengths), fmt::arg("seeds", kSeeds)),
              infer);
  };
  add("flash_attention({operands}, float dropout_p=0., bool is_causal=False, bool "
      "return_debug_mask=False, *, float? scale=None) -> (Tensor output, Tensor logsumexp, "
      "{lengths}, Tensor rng_state, Tensor unused, Tensor debug_attn_mask)",
      infer_flash);
  add("flash_attention_backward(Tensor grad_out, {operands}, Tensor out, Tensor logsumexp, "
      "{lengths}, float dropout_p, bool is_causal, {seeds}, *, float? scale=None) -> (Tensor "
      "grad_query, Tensor grad_key, Tensor grad_value)",
      infer_backward);
  add("efficient_attention({operands}, Tensor? attn_bias, bool compute_log_sumexp, float "
      "dropout_p=0., bool is_causal=False, *, float? scale=None) -> (Tensor output, Tensor "
      "log_sumexp, {seeds})",
      infer_efficient);
  add("efficient_attention_backward(Tensor grad_out_, {operands}, Tensor attn_bias, Tensor out, "
      "Tensor logsumexp, {seeds}, float dropout_p, bool[4] grad_input_mask, bool is_causal=False, "
      "*, float? scale=None) -> (Tensor, Tensor, Tensor, Tensor)",
      infer_efficient_backward);
  add("cudnn_attention({operands}, Tensor? attn_bias, bool compute_log_sumexp, float dropout_p=0., "
      "bool is_causal=False, bool return_debug_mask=False, *, float? scale=None) -> (Tensor "
      "output, Tensor logsumexp, {lengths}, {seeds}, Tensor debug_attn_mask)",
      infer_cudnn);
  add("cudnn_attention_backward(Tensor grad_out, {operands}, Tensor out, Tensor logsumexp, "
      "{seeds}, Tensor attn_bias, {lengths}, float dropout_p, bool is_causal, *, float? "
      "scale=None) -> (Tensor, Tensor, Tensor)",
      infer_backward);
}

}  // namespace graphopt::ops
