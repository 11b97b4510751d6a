// What each routine of the runtime is asked to do. The compiler fills these descriptions with
// symbolic sizes, and the runtime reads the same ones back with numbers. Generated source sees
// neither: its tables hold them as description_encoding.h flattens them.
//
// A description declares the tensors that it reads, then those that it writes, then its settings,
// and lists each group in a function of that name. Written tensors never overlap read ones.
// `kName` is the routine's name in reports and traces, and make_NAME in routine.h makes it.
// `kCanFail` says whether the data can make it fail, which orders it against writes to inputs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace graphopt {

enum class Combiner : uint8_t { Sum, Product, Max, Min };

// A default-constructed Tensor is an optional one that is absent.
template <class Tensor, class Integer, class Real>
struct RoutineDescriptions {
  // Products, convolutions and attention take f32, f64, bf16 and f16, and any size including 0.
  // The two half types accumulate in f32.

  // out = a b + addend, for matrices or for batches of them. Those read may have any strides,
  // including 0. On the CPU, an f32 factor beside a bf16 one is rounded to bf16; and `a` may be i8
  // or u8, with `b` i8, `out` i32 and no addend.
  struct Matmul {
    static constexpr std::string_view kName = "matmul";
    static constexpr bool kCanFail = false;

    Tensor a;       // [m, k]
    Tensor b;       // [k, n]
    Tensor addend;  // [m, n], optional
    // [m, n], dense by rows or by columns. On the CPU in f32 and f64, there may be gaps between
    // those. There, and on a GPU, it may be the addend itself. It may be f32 where the factors are
    // a half type.
    Tensor out;
    bool allows_tf32 = false;  // only a GPU uses it

    static auto reads(auto& d) { return std::tie(d.a, d.b, d.addend); }
    static auto writes(auto& d) { return std::tie(d.out); }
    static auto settings(auto& d) { return std::tie(d.allows_tf32); }
  };

  // out = a b + addend, where b = (codes - zeros) * scales + offsets. Rows of `b` share those three
  // in equal groups, whose size is a multiple of 8 unless there is only one. Only the CPU has it.
  struct QuantizedMatmul {
    static constexpr std::string_view kName = "quantized_matmul";
    static constexpr bool kCanFail = false;

    Tensor a;                       // [m, k] in f32, bf16 or f16, with contiguous rows
    Tensor codes;                   // [k, n], with contiguous rows or columns: i8, u8, bf16 or f16
    Tensor zeros, scales, offsets;  // [groups, n], contiguous, f32, optional, only for integers
    Tensor addend;                  // [m, n] with contiguous rows, optional
    Tensor out;                     // [m, n], contiguous

    static auto reads(auto& d) {
      return std::tie(d.a, d.codes, d.zeros, d.scales, d.offsets, d.addend);
    }
    static auto writes(auto& d) { return std::tie(d.out); }
  };

  // As aten._grouped_mm with offsets. One of the three tensors has a first dim for the groups,
  // which divide the dim that the other two share. What no group covers is zero. Only the CPU has
  // it.
  struct GroupedMatmul {
    static constexpr std::string_view kName = "grouped_matmul";
    static constexpr bool kCanFail = true;

    Tensor a, b;
    Tensor ends;  // of the groups: contiguous, i32
    Tensor out;   // contiguous

    static auto reads(auto& d) { return std::tie(d.a, d.b, d.ends); }
    static auto writes(auto& d) { return std::tie(d.out); }
  };

  // Each list has an entry for each of the 1, 2 or 3 spatial dims. The padding at the far end of a
  // dim follows from the tensors' sizes.
  struct Window {
    Integer groups{};
    bool is_transposed = false;
    std::vector<Integer> stride, dilation, padding_before;
    // Only a GPU uses these two.
    bool allows_tf32 = false;
    bool is_deterministic = false;

    static auto settings(auto& d) {
      return std::tie(d.groups, d.is_transposed, d.stride, d.dilation, d.padding_before,
                      d.allows_tf32, d.is_deterministic);
    }
  };

  // In this and its two gradients, activations are dense and channels-last. A weight and its
  // gradient have PyTorch's sizes and any strides.
  struct Convolution {
    static constexpr std::string_view kName = "convolution";
    static constexpr bool kCanFail = false;

    Tensor input, weight;
    Tensor bias;  // contiguous, optional
    Tensor out;
    Window window;

    static auto reads(auto& d) { return std::tie(d.input, d.weight, d.bias); }
    static auto writes(auto& d) { return std::tie(d.out); }
    static auto settings(auto& d) { return std::tie(d.window); }
  };

  struct ConvolutionInputGradient {
    static constexpr std::string_view kName = "convolution_input_gradient";
    static constexpr bool kCanFail = false;

    Tensor grad_out, weight, grad_input;
    Window window;

    static auto reads(auto& d) { return std::tie(d.grad_out, d.weight); }
    static auto writes(auto& d) { return std::tie(d.grad_input); }
    static auto settings(auto& d) { return std::tie(d.window); }
  };

  struct ConvolutionWeightGradient {
    static constexpr std::string_view kName = "convolution_weight_gradient";
    static constexpr bool kCanFail = false;

    Tensor grad_out, input, grad_weight;
    Window window;

    static auto reads(auto& d) { return std::tie(d.grad_out, d.input); }
    static auto writes(auto& d) { return std::tie(d.grad_weight); }
    static auto settings(auto& d) { return std::tie(d.window); }
  };

  // How attention turns the products of queries and keys into probabilities.
  struct Scoring {
    Real scale{};
    Real dropout_probability{};
    bool is_causal = false;
    bool mask_fills = false;  // The mask's nonzero entries replace the logits, and are not added.
    bool hidden_rows_are_nan = false;  // A query that sees no key gets NaN, and not zeros.
    // Only a GPU uses these two.
    bool has_gradient = false;
    bool is_deterministic = false;

    static auto settings(auto& d) {
      return std::tie(d.scale, d.dropout_probability, d.is_causal, d.mask_fills,
                      d.hidden_rows_are_nan, d.has_gradient, d.is_deterministic);
    }
  };

  // As aten._scaled_dot_product_flash_attention_for_cpu.
  struct Attention {
    static constexpr std::string_view kName = "attention";
    static constexpr bool kCanFail = false;

    // [batch, heads, length, depth] with a last stride of 1, like `out`. The number of key heads
    // divides that of the query heads.
    Tensor query, key, value;
    Tensor mask;  // [batch, heads, queries, keys] with any strides, optional
    Tensor seed;  // Its first 8 bytes are dropout's key. It may be absent without dropout.
    Tensor out;
    // [batch, heads, queries] with any strides. With a further dim of 2 it holds the largest logit
    // and the rest separately, which stays exact under a huge but finite mask.
    Tensor logsumexp;
    Scoring scoring;

    static auto reads(auto& d) { return std::tie(d.query, d.key, d.value, d.mask, d.seed); }
    static auto writes(auto& d) { return std::tie(d.out, d.logsumexp); }
    static auto settings(auto& d) { return std::tie(d.scoring); }
  };

  struct AttentionGradient {
    static constexpr std::string_view kName = "attention_gradient";
    static constexpr bool kCanFail = false;

    Tensor grad_out;
    Tensor query, key, value, mask, seed, out, logsumexp;  // those of the Attention
    Tensor grad_query, grad_key, grad_value;
    // By the products of queries and keys, before their scale: contiguous, optional, only on the
    // CPU.
    Tensor grad_products;
    Scoring scoring;

    static auto reads(auto& d) {
      return std::tie(d.grad_out, d.query, d.key, d.value, d.mask, d.seed, d.out, d.logsumexp);
    }
    static auto writes(auto& d) {
      return std::tie(d.grad_query, d.grad_key, d.grad_value, d.grad_products);
    }
    static auto settings(auto& d) { return std::tie(d.scoring); }
  };

  // The cross entropy of each row of input * projection + bias, and the gradients of the weighted
  // sum of those losses, in f32 or f64. The first three and `logits` may be bf16, and the rest are
  // then f32. Vectors are contiguous.
  struct ProjectedLoss {
    static constexpr std::string_view kName = "projected_loss";
    static constexpr bool kCanFail = true;

    Tensor input;        // [n, d]
    Tensor projection;   // [d, c]
    Tensor bias;         // [c], optional
    Tensor target;       // [n], of i64
    Tensor row_weights;  // [n]
    Tensor
        logits;  // [n, c] with contiguous rows, if the program has them anyway. A GPU ignores them.
    Tensor losses;                                  // [n]
    Tensor grad_input, grad_projection, grad_bias;  // dense, and each optional
    bool allows_tf32 = false;                       // only a GPU uses it

    static auto reads(auto& d) {
      return std::tie(d.input, d.projection, d.bias, d.target, d.row_weights, d.logits);
    }
    static auto writes(auto& d) {
      return std::tie(d.losses, d.grad_input, d.grad_projection, d.grad_bias);
    }
    static auto settings(auto& d) { return std::tie(d.allows_tf32); }
  };

  // As aten._embedding_bag, in f32 and i64. All but `weight` are contiguous. Only the CPU has it.
  struct EmbeddingBag {
    static constexpr std::string_view kName = "embedding_bag";
    static constexpr bool kCanFail = true;

    Tensor weight;  // with contiguous rows
    Tensor indices, offsets;
    Tensor factors;  // for each index, optional
    Tensor out;
    Tensor bag_of_index;  // may be empty
    Tensor bag_sizes;
    Tensor largest;  // the index of each maximum; otherwise a zero for each bag
    bool takes_mean = false, takes_maximum = false;
    Integer padding_index{};

    static auto reads(auto& d) { return std::tie(d.weight, d.indices, d.offsets, d.factors); }
    static auto writes(auto& d) { return std::tie(d.out, d.bag_of_index, d.bag_sizes, d.largest); }
    static auto settings(auto& d) {
      return std::tie(d.takes_mean, d.takes_maximum, d.padding_index);
    }
  };

  // Along the last dim of contiguous tensors, in f32, bf16 or f16. Only the CPU has it.
  struct TopK {
    static constexpr std::string_view kName = "top_k";
    static constexpr bool kCanFail = false;

    Tensor input;
    Tensor values, indices;
    bool takes_largest = true, is_sorted = true;

    static auto reads(auto& d) { return std::tie(d.input); }
    static auto writes(auto& d) { return std::tie(d.values, d.indices); }
    static auto settings(auto& d) { return std::tie(d.takes_largest, d.is_sorted); }
  };

  // For the dtypes that generated kernels do not know.
  struct Copy {
    static constexpr std::string_view kName = "copy";
    static constexpr bool kCanFail = false;

    Tensor source, destination;  // with the same sizes and dtype, and any strides

    static auto reads(auto& d) { return std::tie(d.source); }
    static auto writes(auto& d) { return std::tie(d.destination); }
  };

  // Reduces the partial results of a kernel's column reduction.
  struct Combine {
    static constexpr std::string_view kName = "combine";
    static constexpr bool kCanFail = false;

    Tensor partials;  // [parts, n], contiguous
    Tensor out;       // [n], contiguous
    Combiner combiner{};

    static auto reads(auto& d) { return std::tie(d.partials); }
    static auto writes(auto& d) { return std::tie(d.out); }
    static auto settings(auto& d) { return std::tie(d.combiner); }
  };

  // Runs one of two subprograms on the operands. All tensors are contiguous.
  struct Cond {
    static constexpr std::string_view kName = "cond";
    static constexpr bool kCanFail = true;

    Tensor predicate;
    std::vector<Tensor> operands, results;
    int if_true = 0, if_false = 0;  // among the program's subprograms

    static auto reads(auto& d) { return std::tie(d.predicate, d.operands); }
    static auto writes(auto& d) { return std::tie(d.results); }
    static auto settings(auto& d) { return std::tie(d.if_true, d.if_false); }
  };

  // Runs `body` for as long as `condition` gives true. All tensors are contiguous.
  struct WhileLoop {
    static constexpr std::string_view kName = "while_loop";
    static constexpr bool kCanFail = true;

    std::vector<Tensor> operands;  // of both subprograms; the body's results replace the first ones
    std::vector<Tensor> results;   // the final values of those first operands
    int condition = 0, body = 0;   // among the program's subprograms

    static auto reads(auto& d) { return std::tie(d.operands); }
    static auto writes(auto& d) { return std::tie(d.results); }
    static auto settings(auto& d) { return std::tie(d.condition, d.body); }
  };

  // Calls an op through libtorch.
  struct TorchCall {
    static constexpr std::string_view kName = "torch_call";
    static constexpr bool kCanFail = true;

    std::vector<Tensor> arguments;  // An op that works in place also writes some of these.
    std::vector<Tensor> results;    // absent where nothing uses them
    std::string text;               // the op and its other arguments, as in bridge/bridge.h
    std::vector<Integer> integers;  // for the text's integer slots
    std::vector<Real> reals;        // for its float slots

    static auto reads(auto& d) { return std::tie(d.arguments); }
    static auto writes(auto& d) { return std::tie(d.results); }
    static auto settings(auto& d) { return std::tie(d.text, d.integers, d.reals); }
  };

  // Calls a user's C function.
  struct NativeCall {
    static constexpr std::string_view kName = "native_call";
    static constexpr bool kCanFail = true;

    std::vector<Tensor> arguments;  // An op that works in place also writes some of these.
    std::vector<Tensor> results;
    int argument_count = 0;
    // For each argument, and then each item of a list: its kind as in graphopt/kernel.h, and its
    // integer. That of a list or a text is its length.
    std::vector<int> kinds;
    std::vector<Integer> integers;
    std::vector<Real> reals;
    std::string texts;

    static auto reads(auto& d) { return std::tie(d.arguments); }
    static auto writes(auto& d) { return std::tie(d.results); }
    static auto settings(auto& d) {
      return std::tie(d.argument_count, d.kinds, d.integers, d.reals, d.texts);
    }
  };

  // The last two say how to run a generated kernel. The kernel's own arguments follow them in the
  // step's tables.

  struct CpuKernel {
    Integer rows{};
    Integer rows_per_part{};  // 0 lets the runtime cut the rows into a part for each thread
    Integer work{};           // in the unit of `useful_threads`
    Integer scratch_bytes{};  // for each thread
    Integer columns{};        // 0 unless it is an epilogue of the step before it

    static auto settings(auto& d) {
      return std::tie(d.rows, d.rows_per_part, d.work, d.scratch_bytes, d.columns);
    }
  };

  struct CudaKernel {
    Integer blocks{};
    Integer misfit{};  // 0 if the sizes suit the kernel's fast form: wide loads and narrow indices

    static auto settings(auto& d) { return std::tie(d.blocks, d.misfit); }
  };
};

}  // namespace graphopt
