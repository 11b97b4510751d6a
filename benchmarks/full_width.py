"""Published models at their full width, with random weights, as workloads of any batch."""

from collections.abc import Callable

import torch
import transformers as hf

from workloads import Loss, Workload, on_images, on_tokens

CLASSES = 1000
# Of SmolLM2's 30. Inductor would take minutes to compile them all. Decoding does use all.
LANGUAGE_LAYERS = 8


def smollm2_config(layers: int, use_cache: bool = False) -> hf.LlamaConfig:
    """SmolLM2-135M."""
    return hf.LlamaConfig(
        num_hidden_layers=layers, hidden_size=576, intermediate_size=1536, num_attention_heads=9,
        num_key_value_heads=3, vocab_size=49152, tie_word_embeddings=True, rms_norm_eps=1e-5,
        use_cache=use_cache,
    )  # fmt: skip


def smollm2(batch: int, length: int = 128) -> Workload:
    return on_tokens(hf.LlamaForCausalLM(smollm2_config(LANGUAGE_LAYERS)), batch, length)


def distilgpt2(batch: int, length: int = 128) -> Workload:
    return on_tokens(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False)), batch, length)


def minilm(batch: int) -> Workload:
    """all-MiniLM-L6-v2, a sentence encoder, under a classifier."""
    config = hf.BertConfig(
        num_hidden_layers=6, hidden_size=384, intermediate_size=1536, num_attention_heads=12,
        num_labels=384,
    )  # fmt: skip
    tokens = torch.randint(config.vocab_size, (batch, 128))
    return Loss(hf.BertForSequenceClassification(config)), (tokens, torch.randint(384, (batch,)))


def whisper(batch: int) -> Workload:
    """The speech encoder of Whisper tiny, on 30 seconds of sound, under a classifier."""
    model = hf.WhisperForAudioClassification(
        hf.WhisperConfig(d_model=384, encoder_layers=4, encoder_attention_heads=6, num_labels=100)
    )
    model.encoder.training = False  # or it would draw whether to skip each layer, at a chance of 0
    return Loss(model), (torch.randn(batch, 80, 3000), torch.randint(100, (batch,)))


def resnet50(batch: int) -> Workload:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=CLASSES))
    return on_images(model, batch, 224)


def mobilenetv2(batch: int) -> Workload:
    config = hf.MobileNetV2Config(num_labels=CLASSES, classifier_dropout_prob=0.0)
    return on_images(hf.MobileNetV2ForImageClassification(config), batch, 224)


def convnext(batch: int) -> Workload:
    """ConvNeXt-T. Its layer scales start at 1e-6, which would hide any error in its blocks."""
    config = hf.ConvNextConfig(num_labels=CLASSES, layer_scale_init_value=0.1)
    return on_images(hf.ConvNextForImageClassification(config), batch, 224)


BY_BATCH: dict[str, Callable[[int], Workload]] = {
    build.__name__: build for build in (smollm2, minilm, whisper, resnet50, mobilenetv2, convnext)
}

TRAINING: dict[str, Callable[[], Workload]] = {
    "smollm2": lambda: smollm2(2, 512),
    "distilgpt2": lambda: distilgpt2(2, 512),
    "minilm": lambda: minilm(16),
    "whisper": lambda: whisper(1),
    "resnet50": lambda: resnet50(8),
    "mobilenetv2": lambda: mobilenetv2(8),
    "convnext": lambda: convnext(4),
}
TRANSFORMERS = ("smollm2", "distilgpt2", "minilm", "whisper")
