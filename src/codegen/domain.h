// Relates loop nests that walk the same elements in the same order through different axes.
#pragma once

#include <optional>

#include "codegen/kernel.h"

namespace graphopt {

// The coarsest axes of which both nests are groupings: [b*s, 4, 64] and [b, s, 256] give
// [b, s, 4, 64].
std::optional<Shape> common_refinement(const Shape& a, const Shape& b);

// The axes of `coarse`, which groups the leading axes of `fine`, in terms of those.
std::vector<Sym> axes_within(const Shape& coarse, const Shape& fine);

// Merges neighbouring axes that every index treats as one.
void coalesce_axes(Kernel& kernel);

}  // namespace graphopt
