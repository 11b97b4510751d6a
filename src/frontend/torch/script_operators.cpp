#include "frontend/torch/script_operators.h"

#include "frontend/torch/effects.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

// These only move a tensor, or compare it through the dispatcher.
constexpr std::string_view kOnContainers =
    "Delete IfThenElse ModuleContainerIndex TupleIndex TupleUnpack __contains__ __getitem__ __is__ "
    "__isnot__ _set_item _unwrap_optional add add_ append clear copy count dict eq extend get "
    "index insert items keys len list mul mul_ ne pop popitem remove reverse select setdefault "
    "slice sort sorted unchecked_unwrap_optional update values";

// These ask for a tensor's type, or call ops through the dispatcher.
constexpr std::string_view kOnTensors =
    "ConstantChunk VarConcat VarStack __interpolate __upsample __upsample_bilinear "
    "__upsample_nearest _index_put_impl_ "
    "_list_to_tensor _no_grad_embedding_renorm_ _no_grad_fill_ _no_grad_normal_ _no_grad_uniform_ "
    "_no_grad_zero_ _unsafe_index _unsafe_index_put abs as_tensor copy_ cpu cuda device dim dtype "
    "einsum element_size get_device index_put index_put_ is_cpu is_cuda is_ipu is_maia is_meta "
    "is_mkldnn is_mps is_mtia is_nested is_quantized is_sparse is_sparse_csr is_vulkan is_xla "
    "is_xpu itemsize layout mH mT matrix_H nbytes numpy_T split tensor to";

constexpr std::string_view kOnNumbers =
    "Bool Complex Float Int Size __and__ __derive_index __lshift__ __not__ __or__ __range_length "
    "__round_to_zero_floordiv __rshift__ __xor__ _infer_size acos acosh all angle any asin asinh "
    "atan atan2 atanh broadcast_shapes ceil copysign cos cosh degrees div divmod erf erfc exp "
    "expm1 fabs factorial floor floordiv fmod frexp gamma gcd ge gt isfinite isinf isnan ldexp le "
    "lgamma log log10 log1p lt mathremainder max min modf neg polar pow radians rangelist "
    "remainder round sin sinh sqrt sub sum tan tanh";

constexpr std::string_view kOnText =
    "EnumName EnumValue StringIndex bin capitalize center chr endswith expandtabs find format hash "
    "hex isalnum isalpha isdecimal isdigit isidentifier islower isnumeric isprintable isspace "
    "istitle isupper join ljust lower lstrip oct ord partition percentFormat replace rfind rindex "
    "rjust rpartition rsplit rstrip splitlines startswith str strip swapcase title type upper "
    "zfill";

// A library is never traced or autocast, so the answers here hold for each of its calls.
constexpr std::string_view kOnSettings =
    "_get_tracing_state get_autocast_dtype has_torch_function is_autocast_cpu_enabled "
    "is_autocast_enabled is_scripting";

}  // namespace

void refuse_unknown_operator(std::string_view kind, bool takes_tensor) {
  const std::string_view name = kind.substr(kind.rfind(':') + 1);
  if (kind.starts_with("aten::") || kind.starts_with("prim::")) {
    if (is_among(name, kOnContainers) || is_among(name, kOnTensors) || is_among(name, kOnSettings))
      return;
    if (!takes_tensor && (is_among(name, kOnNumbers) || is_among(name, kOnText))) return;
  }
  const char* help = "do that outside the model";
  if (is_among(name, "Generator initial_seed manual_seed seed"))
    help = "call torch.manual_seed before the model, whose draws then follow it";
  if (is_among(name, "backward grad")) help = "to train, capture the model with graphopt.export";
  if (name == "set_grad_enabled") help = "use `with torch.no_grad()`";
  fail<UnsupportedError>("{} reads or changes something that a graph cannot hold\n  help: {}", kind,
                         help);
}

}  // namespace graphopt::readers
