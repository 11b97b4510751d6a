#include "frontend/torch/quantization.h"

#include <algorithm>
#include <limits>
#include <map>

#include "support/format.h"

namespace graphopt::readers {
namespace {

// One call. The input is split into blocks, each of which has one scale and one zero point.
class AffineQuantization {
 public:
  AffineQuantization(Recorder& recorder, const Keywords& arguments)
      : recorder_(recorder), arguments_(arguments), input_(required("input").as<Value*>()) {
    const Shape& sizes = input_->type().sizes;
    const auto& blocks = required("block_size").as<Arg::List>();
    if (blocks.size() != sizes.size()) fail("block_size needs an entry for each dim");
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const Sym& block = blocks[dim].as<Sym>();
      if (block.example() < 1) fail("a block cannot have the size {}", block);
      counts_.push_back(block == sizes[dim] ? 1 : floordiv(sizes[dim], block));
      if (block != sizes[dim] || block == 1) {
        blocked_.push_back(counts_.back());
        per_block_.push_back(counts_.back());
      }
      if (block == 1) continue;
      within_block_.emplace_back(std::ssize(blocked_));
      blocked_.push_back(block);
      per_block_.emplace_back(1);
    }
  }

  Results quantize() {
    const DType dtype = required("output_dtype").as<DType>();
    const auto [lowest, highest] = code_range(dtype);
    Value* inverse = op("reciprocal", {view(required("scale"), per_block_)});
    Value* codes = op("round", {op("mul.Tensor", {view(input_, blocked_), inverse})});
    codes = op("add.Tensor", {codes, view(required("zero_point"), per_block_)});
    return {cast(view(op("clamp", {codes, lowest, highest}), input_->type().sizes), dtype)};
  }

  Results dequantize() {
    const DType dtype = given("output_dtype", DType::F32).as<DType>();
    Value* values = cast(view(input_, blocked_), dtype);
    if (const Arg zero = given("zero_point"); !zero.is_none())
      values = op("sub.Tensor", {values, cast(view(zero, per_block_), dtype)});
    values = op("mul.Tensor", {values, view(required("scale"), per_block_)});
    return {cast(view(values, input_->type().sizes), dtype)};
  }

  Results choose_scale_and_zero() {
    const auto [lowest, highest] = code_range(required("target_dtype").as<DType>());
    const std::string& mapping = required("mapping_type").as<std::string>();
    const DType dtype = input_->type().dtype;
    // The smallest normal number, which bfloat16 shares with float32.
    const Arg eps = given("eps", dtype == DType::F16   ? 0x1p-14
                                 : dtype == DType::F64 ? std::numeric_limits<double>::min()
                                                       : double{std::numeric_limits<float>::min()});
    const Arg keeps_dims = given("keepdim", false);
    Value* blocks = view(input_, blocked_);
    Value* least = op("clamp", {op("amin", {blocks, within_block_, keeps_dims}), Arg(), 0});
    Value* most = op("clamp", {op("amax", {blocks, within_block_, keeps_dims}), 0});
    const auto over = [&](Value* x, double divisor) { return op("div.Tensor", {x, divisor}); };
    const auto steps = static_cast<double>(highest - lowest);
    Value* scale = nullptr;
    if (mapping == "ASYMMETRIC") {
      scale = over(op("sub.Tensor", {most, least}), steps);
    } else if (mapping == "SYMMETRIC") {
      scale = over(op("maximum", {op("neg", {least}), most}), steps / 2);
    } else if (mapping == "SYMMETRIC_NO_CLIPPING_ERR") {
      Value* below = over(least, static_cast<double>(lowest));
      Value* above = over(most, static_cast<double>(highest));
      scale = op("where.self", {op("gt.Tensor", {below, above}), below, above});
    } else {
      fail<UnsupportedError>("the mapping type {} is not supported", mapping);
    }
    scale = op("clamp", {scale, eps});
    Value* zero = nullptr;
    if (mapping == "ASYMMETRIC") {
      zero = op("rsub.Scalar", {op("round", {op("div.Tensor", {least, scale})}), lowest});
      zero = op("clamp", {zero, lowest, highest});
    } else {
      zero = op("full_like", {scale, (highest + lowest + 1) / 2});
    }
    const auto result = [&](Value* x, const Arg& wanted) {
      return cast(keeps_dims == Arg(true) ? view(x, counts_) : x, wanted.as<DType>());
    };
    return {result(scale, given("scale_dtype", dtype)),
            result(zero, given("zero_point_dtype", mapping == "ASYMMETRIC" ? DType::I32 : dtype))};
  }

 private:
  [[nodiscard]] const Arg* find(std::string_view name) const {
    for (const auto& [key, value] : arguments_) {
      if (key == name && !value.is_none()) return &value;
    }
    return nullptr;
  }
  [[nodiscard]] Arg given(std::string_view name, const Arg& otherwise = {}) const {
    return find(name) != nullptr ? *find(name) : otherwise;
  }
  [[nodiscard]] const Arg& required(std::string_view name) const {
    if (find(name) == nullptr) fail("it has no argument '{}'", name);
    return *find(name);
  }

  [[nodiscard]] std::pair<int64_t, int64_t> code_range(DType dtype) const {
    static const std::map<DType, std::pair<int64_t, int64_t>> ranges = {
        {DType::U8, {0, UINT8_MAX}},
        {DType::I8, {INT8_MIN, INT8_MAX}},
        {DType::I16, {INT16_MIN, INT16_MAX}},
        {DType::I32, {INT32_MIN, INT32_MAX}}};
    if (!ranges.contains(dtype)) fail<UnsupportedError>("codes of {} are not supported", dtype);
    const auto bound = [&](std::string_view name, int64_t otherwise) {
      return static_cast<int64_t>(given(name, otherwise).to_real().example());
    };
    return {bound("quant_min", ranges.at(dtype).first),
            bound("quant_max", ranges.at(dtype).second)};
  }

  Value* op(const std::string& name, std::vector<Arg> args) {
    return recorder_.tensor("aten." + name, std::move(args));
  }
  Value* view(const Arg& x, const Shape& sizes) { return op("reshape", {x, sizes}); }
  Value* cast(Value* x, DType dtype) {
    return x->type().dtype == dtype ? x
                                    : recorder_.tensor("aten._to_copy", {x}, {{"dtype", dtype}});
  }

  Recorder& recorder_;
  const Keywords& arguments_;
  Value* input_;
  Shape counts_;            // of blocks, along each of the input's dims
  Shape blocked_;           // the input's sizes, with dims of their own within a block
  Shape per_block_;         // the same, with 1 for those dims
  Arg::List within_block_;  // those dims
};

}  // namespace

std::optional<Results> expand_quantization(Recorder& recorder, std::string_view op,
                                           const Keywords& arguments) {
  static const std::map<std::string_view, Results (AffineQuantization::*)()> expansions = {
      {"torchao.choose_qparams_affine.default", &AffineQuantization::choose_scale_and_zero},
      {"torchao.dequantize_affine.default", &AffineQuantization::dequantize},
      {"torchao.quantize_affine.default", &AffineQuantization::quantize}};
  const auto found = expansions.find(op);
  const auto is_it = [&](const std::string& name) { return op_family(name) == op_family(op); };
  if (found == expansions.end() || std::ranges::any_of(recorder.keep(), is_it)) return std::nullopt;
  return (AffineQuantization(recorder, arguments).*found->second)();
}

}  // namespace graphopt::readers
