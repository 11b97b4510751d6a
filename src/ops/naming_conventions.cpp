#include "ops/naming_conventions.h"

namespace graphopt::ops {

void add_traits_from_name(Op& op) {
  Traits& traits = op.traits;
  const std::string_view space = op.name_space();
  const std::string_view name = op.base_name();
  if (space.starts_with("_c10d_functional") || space == "c10d_functional") traits.collective = true;
  if (!op.is_torch_builtin()) return;
  if (name.ends_with("_like") || name.starts_with("new_")) traits.factory = true;
  if (space != "aten") return;
  if (name.find("backward") != std::string_view::npos) traits.derivative = true;
  if (name.starts_with("as_strided")) traits.addresses_storage = true;
  if (name.starts_with("fft_") || name.starts_with("_fft_")) traits.ordered_dims = true;
}

}  // namespace graphopt::ops
