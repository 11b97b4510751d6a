// The built-in ops. Each group of related ops is a file with one function that defines them. All
// that is known of an op is in that file: its schema, traits, types, limits and ways down.
#pragma once

#include <initializer_list>
#include <string_view>

#include "graphopt/builder.h"
#include "graphopt/op.h"
#include "loops/lowering.h"
#include "ops/shapes.h"
#include "support/format.h"

namespace graphopt::ops {

// Adds `op` under each schema. A schema without a namespace is ATen's, and one without a result
// returns a tensor.
void define(OpTable& table, std::initializer_list<std::string_view> schemas, const Op& op);

// For a gradient, whose schema has the parameters of its op but none of their defaults.
std::string without_defaults(std::string parameters);

void define_activations(OpTable& table);
void define_arithmetic(OpTable& table);
void define_attention(OpTable& table);
void define_checks(OpTable& table);
void define_composites(OpTable& table);
void define_control_flow(OpTable& table);
void define_convolutions(OpTable& table);
void define_copies(OpTable& table);
void define_distances(OpTable& table);
void define_embedding_bags(OpTable& table);
void define_encoder_layers(OpTable& table);
void define_factories(OpTable& table);
void define_foreach(OpTable& table);
void define_gpu_attention(OpTable& table);
void define_indexing(OpTable& table);
void define_library_calls(OpTable& table);
void define_losses(OpTable& table);
void define_movement(OpTable& table);
void define_mutation(OpTable& table);
void define_norms(OpTable& table);
void define_patches(OpTable& table);
void define_pooling(OpTable& table);
void define_products(OpTable& table);
void define_projected_loss(OpTable& table);
void define_random(OpTable& table);
void define_recurrent_cells(OpTable& table);
void define_reductions(OpTable& table);
void define_sampling(OpTable& table);
void define_selections(OpTable& table);
void define_shorthands(OpTable& table);  // after the views
void define_softmax(OpTable& table);
void define_special_functions(OpTable& table);
void define_upsampling(OpTable& table);
void define_windows(OpTable& table);
void define_views(OpTable& table);

}  // namespace graphopt::ops
