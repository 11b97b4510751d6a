#include "ops/registry.h"

#include "ops/naming_conventions.h"
#include "ops/torch_ops.h"

namespace graphopt {
namespace ops {

void define(OpTable& table, std::initializer_list<std::string_view> schemas, const Op& op) {
  for (const std::string_view schema : schemas) {
    Op overload = op;
    overload.schema = Schema::parse(
        fmt::format("{}{}{}", schema.find("::") == std::string_view::npos ? "aten::" : "", schema,
                    schema.find(") -> ") == std::string_view::npos ? " -> Tensor" : ""));
    invariant(table.find(overload.name()) == nullptr, "that each op is defined once");
    add_traits_from_name(overload);
    table.add(std::move(overload));
  }
}

std::string without_defaults(std::string parameters) {
  for (size_t at = 0; (at = parameters.find('=')) != std::string::npos;)
    parameters.erase(at, parameters.find(", ", at) - at);
  return parameters;
}

}  // namespace ops

std::shared_ptr<OpTable> standard_ops() {
  static const OpTable built_in = [] {
    OpTable table;
    for (const auto define_group : {ops::define_activations,
                                    ops::define_arithmetic,
                                    ops::define_attention,
                                    ops::define_checks,
                                    ops::define_composites,
                                    ops::define_control_flow,
                                    ops::define_convolutions,
                                    ops::define_copies,
                                    ops::define_distances,
                                    ops::define_embedding_bags,
                                    ops::define_encoder_layers,
                                    ops::define_factories,
                                    ops::define_foreach,
                                    ops::define_gpu_attention,
                                    ops::define_indexing,
                                    ops::define_library_calls,
                                    ops::define_losses,
                                    ops::define_movement,
                                    ops::define_mutation,
                                    ops::define_norms,
                                    ops::define_patches,
                                    ops::define_pooling,
                                    ops::define_products,
                                    ops::define_projected_loss,
                                    ops::define_random,
                                    ops::define_recurrent_cells,
                                    ops::define_reductions,
                                    ops::define_sampling,
                                    ops::define_selections,
                                    ops::define_softmax,
                                    ops::define_special_functions,
                                    ops::define_upsampling,
                                    ops::define_windows,
                                    ops::define_views,
                                    ops::define_shorthands}) {
      define_group(table);
    }
    return table;
  }();
  return std::make_shared<OpTable>(&built_in, ops::resolve_in_torch);
}

}  // namespace graphopt
