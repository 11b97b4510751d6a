// The functions that PyTorch turns into other ops before a graph is captured.
#pragma once

#include <string_view>

namespace graphopt::rules {

inline constexpr std::string_view kPrelude = R"(
def T(input): aten.t(input)
def mT(input): aten.transpose(input, -2, -1)
def swapaxes(input, axis0, axis1): aten.transpose(input, axis0, axis1)
def view_as(input, other): aten.reshape(input, other.shape)
def reshape_as(input, other): aten.reshape(input, other.shape)
def expand_as(input, other): aten.expand(input, other.shape)
def concat(tensors, dim=0): aten.cat(tensors, dim)
def bfloat16(input): aten.to(input, bfloat16)
def double(input): aten.to(input, float64)
def float(input): aten.to(input, float32)
def half(input): aten.to(input, float16)
def long(input): aten.to(input, int64)
def type_as(input, other): aten.to(input, other.dtype)

def square(input): input ** 2
def clip(input, min=None, max=None): clamp(input, min, max)
def relu6(input): hardtanh(input, 0.0, 6.0)
def logsigmoid(input): log_sigmoid_forward(input)[0]
def softmax(input, dim, dtype=None): _softmax(input.to(dtype), dim, False)
def log_softmax(input, dim, dtype=None): _log_softmax(input.to(dtype), dim, False)
def dropout(input, p=0.5, training=True): when(training, native_dropout(input, p, training)[0], input)
def pad(input, pad, value=0.0): constant_pad_nd(input, pad, value)

def linear(input, weight, bias=None): input @ weight.T + bias
def conv1d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1): convolution(
    input, weight, bias, stride, padding, dilation, False, [0], groups)
def conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1): convolution(
    input, weight, bias, stride, padding, dilation, False, [0, 0], groups)
def conv3d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1): convolution(
    input, weight, bias, stride, padding, dilation, False, [0, 0, 0], groups)
def conv_transpose2d(
    input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
): convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)
def max_pool2d(
    input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False
): max_pool2d_with_indices(
    input, kernel_size, when(stride, stride, spellings([], [], kernel_size)), padding, dilation,
    ceil_mode)[0]
pattern scaled_dot_product_attention(
        query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    capture usual: Scalar
    match   _scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
    match   _scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, _, dropout_p, is_causal, scale=scale)[0]
    match   _scaled_dot_product_cudnn_attention(
        query, key, value, attn_mask, _, dropout_p, is_causal, False, scale=scale)[0]
    match   _scaled_dot_product_flash_attention(
        query, key, value, dropout_p, is_causal, False, scale=scale)[0]
    where   not is_causal or query.size(2) == key.size(2)
    with    attn_mask = None
    match   _scaled_dot_product_flash_attention(
        query, key, value, dropout_p, is_causal, False, scale=usual)[0]
    where   (not is_causal or query.size(2) == key.size(2)) and usual == 1.0 / sqrt(query.size(-1))
    with    attn_mask = None
    with    scale = None

def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5): native_layer_norm(
    input, normalized_shape, weight, bias, eps)[0]
def group_norm(input, num_groups, weight=None, bias=None, eps=1e-5): spellings(
    native_group_norm(input.contiguous(), weight, bias, input.size(0), input.size(1),
                      input.numel() // (input.size(0) * input.size(1)), num_groups, eps)[0],
    native_group_norm(input, weight, bias, _, _, _, num_groups, eps)[0])
def batch_norm(
    input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5
): when(
    training,
    _native_batch_norm_legit_functional(
        input, weight, bias, running_mean, running_var, training, momentum, eps)[0],
    _native_batch_norm_legit_no_training(
        input, weight, bias, running_mean, running_var, momentum, eps)[0])
def _widened(input): input.to(either(float32, float64))
def _over_root_mean_square(input, eps): input * rsqrt(input.pow(2).mean(-1, True) + eps)
def rms_norm(input, normalized_shape, weight=None, eps=None): spellings(
    aten.rms_norm(input, normalized_shape, weight, eps),
    aten.rms_norm(input, normalized_shape, weight, eps),
    with_last_size(
        (_over_root_mean_square(
            _widened(input), when(eps, eps, either(1.1920928955078125e-07, 2.220446049250313e-16))
        ) * weight).to(input.dtype),
        normalized_shape))
def normalize(input, p=2.0, dim=1, eps=1e-12): input / linalg_vector_norm(
    input, p, dim, True).clamp_min(eps).expand(input.shape)

def nll_loss(input, target, weight=None, ignore_index=-100, reduction="mean"): nll_loss_forward(
    input, target, weight, reduction_number(reduction), ignore_index)[0]
def cross_entropy(input, target, weight=None, ignore_index=-100, reduction="mean"): nll_loss(
    log_softmax(input, -1), target, weight, ignore_index, reduction)
def mse_loss(input, target, reduction="mean"): aten.mse_loss(
    input, target, reduction_number(reduction))
)";

}  // namespace graphopt::rules
