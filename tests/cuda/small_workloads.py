"""The benchmark's seven models, small enough to emulate, and their inputs for 0, 1 or 2."""

import torch
import transformers as hf

import workloads

TOKENS = {"vocab_size": 50, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
ENCODER = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48}
ENCODER |= {"num_attention_heads": 4}


def text(n):
    return [torch.randint(50, (2 + n, 12 + 5 * n)) for _ in range(2)]


def images(side):
    return lambda n: [torch.randn(4 + n, 3, side, side), torch.randint(10, (4 + n,))]


def gpt2():
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = hf.GPT2Config(n_layer=2, n_embd=32, n_head=4, n_positions=32, **dropouts, **TOKENS)
    return hf.GPT2LMHeadModel(config), text


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **ENCODER, **TOKENS)), text


def bert():
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(vocab_size=50, max_position_embeddings=32, **dropouts, **ENCODER)
    return hf.BertForMaskedLM(config), text


def vit():
    config = hf.ViTConfig(image_size=16, patch_size=4, num_labels=10, **ENCODER)
    return hf.ViTForImageClassification(config), images(16)


def resnet18():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [2, 2, 2, 2]}
    config = hf.ResNetConfig(layer_type="basic", num_labels=10, **sizes)
    return hf.ResNetForImageClassification(config), images(40)


def mobilenet():
    sizes = {"depth_multiplier": 0.05, "expand_ratio": 2, "finegrained_output": False}
    config = hf.MobileNetV2Config(num_labels=10, classifier_dropout_prob=0.0, **sizes)
    return hf.MobileNetV2ForImageClassification(config), images(40)


def build(name):
    torch.manual_seed(0)
    if name == "mlp":
        return workloads.Perceptron(), lambda n: [
            torch.randn(5 + n, 64),
            torch.randint(10, (5 + n,)),
        ]
    model, make_arguments = globals()[name]()
    return workloads.Loss(model).train(), make_arguments


def symbolic_dims(arguments):
    is_text = arguments[0].dtype == torch.int64
    return ({0: "batch", 1: "length"} if is_text else {0: "batch"},) * 2
