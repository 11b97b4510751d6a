#include "codegen/cpu/epilogues.h"

#include <algorithm>

#include "codegen/cpu/schedule.h"
#include "codegen/domain.h"
#include "codegen/transposes.h"

namespace graphopt::cpu {
namespace {

// How many launches a kernel may move up. Its results are then held for that much longer.
constexpr size_t kFurthestMove = 6;

bool intersect(const std::vector<int>& a, const std::vector<int>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

// A result that fills its buffer, as rows of so many columns.
struct Result {
  int buffer;
  Sym columns;
};

std::optional<Result> tiled_result(const Launch& launch, const std::vector<Buffer>& buffers) {
  const auto* call = std::get_if<RoutineCall>(&launch.work);
  if (call == nullptr) return std::nullopt;
  const bool is_product = call->is<Routines::Matmul, Routines::QuantizedMatmul>();
  if (!is_product && !call->is<Routines::Convolution, Routines::ConvolutionInputGradient>())
    return std::nullopt;
  std::optional<Result> result;
  call->for_each_tensor([&](const Strided& tensor, bool is_written) {
    const TensorType& type = tensor.type;
    if (is_written && type.offset == 0 && type.numel() == buffers[tensor.buffer].elements &&
        is_dense(type, is_product ? row_major(type.rank()) : channels_last(type.rank())))
      result = Result{tensor.buffer, is_product ? type.sizes.back() : type.sizes[1]};
  });
  return result;
}

// The runtime runs an epilogue on any thread, and has no way to hear of a failure.
bool is_plain_map(const Kernel& kernel, const std::vector<Buffer>& buffers) {
  bool is_plain = !kernel.split && std::ranges::all_of(kernel.members, [&](const Member& member) {
    return member.computation.kind == Computation::Kind::Map &&
           !can_fail(member.computation.value) && !can_fail(member.computation.target) &&
           buffers[member.buffer()].kind != Buffer::Kind::Input;
  });
  kernel.for_each_node([&](const ExprNode& node) {
    is_plain = is_plain && node.kind != ExprNode::Kind::Random && is_true(node.guard);
  });
  return is_plain;
}

// The kernel over the result's rows and columns, if it reads each element only at its own place.
std::optional<Kernel> over_tiles(Kernel kernel, const Result& result, const Sym& elements) {
  if (result.columns.example() < kMostLanes || product(kernel.extents) != elements)
    return std::nullopt;
  const Sym rows = floordiv(elements, result.columns);
  const auto extents = common_refinement(
      kernel.extents, rows == 1 ? Shape{result.columns} : Shape{rows, result.columns});
  if (!extents || extents->back() != result.columns) return std::nullopt;
  kernel.reindex(*extents, axes_within(kernel.extents, *extents));
  const Sym place = linearize(axes(*extents), *extents);
  bool is_pointwise = true;
  kernel.for_each_node([&](const ExprNode& node) {
    if (node.kind == ExprNode::Kind::Load && node.id == result.buffer && node.index != place)
      is_pointwise = false;
  });
  if (Kernel turned = kernel; !is_pointwise || turn_towards_transposes(turned)) return std::nullopt;
  kernel.split = extents->size() - 1;
  kernel.is_epilogue = true;
  return kernel;
}

}  // namespace

void attach_epilogues(std::vector<Launch>& launches, const std::vector<Buffer>& buffers) {
  for (size_t at = 1; at < launches.size(); ++at) {
    const auto* kernel = std::get_if<Kernel>(&launches[at].work);
    if (kernel == nullptr || !is_plain_map(*kernel, buffers)) continue;
    const Accesses own = accesses(*kernel);
    // A routine may finish a tile twice, so a kernel that updates an operand does not qualify.
    if (intersect(own.reads, own.writes)) continue;
    for (size_t place = at; place > 0 && at - place <= kFurthestMove; --place) {
      const Launch& before = launches[place - 1];
      const auto* call = std::get_if<RoutineCall>(&before.work);
      const Accesses other =
          std::visit([](const auto& work) { return accesses(work); }, before.work);
      if (before.phase != launches[at].phase || before.is_frozen != launches[at].is_frozen ||
          (call != nullptr && call->can_fail()) || intersect(own.writes, other.reads) ||
          intersect(own.writes, other.writes))
        break;
      if (!intersect(own.reads, other.writes)) continue;
      const auto* follower = std::get_if<Kernel>(&launches[place].work);
      const auto result = tiled_result(before, buffers);
      if (!result || (follower != nullptr && follower->is_epilogue)) break;
      if (auto tiled = over_tiles(*kernel, *result, buffers[result->buffer].elements)) {
        launches[at].work = *std::move(tiled);
        const auto moved = launches.begin() + static_cast<std::ptrdiff_t>(at);
        std::rotate(launches.begin() + static_cast<std::ptrdiff_t>(place), moved, moved + 1);
      }
      break;
    }
  }
}

}  // namespace graphopt::cpu
