"""Small, untrained models from transformers that have little in common, each with a batch."""

import torch
import transformers as hf

TEXT = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2}
BLOCKS = {"num_attention_heads": 4, "intermediate_size": 48}
SEQ2SEQ = {
    "d_model": 32,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}


def tokens(length=12):
    return torch.randint(4, 96, (2, length))


def language():
    return {"input_ids": (ids := tokens()), "labels": ids}


def images(side):
    return torch.randn(2, 3, side, side)


def t5():
    config = hf.T5Config(
        vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=2, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config), {"input_ids": tokens(), "labels": tokens(7)}


def mixtral():
    config = hf.MixtralConfig(**TEXT, **BLOCKS, num_key_value_heads=2, num_local_experts=4)
    return hf.MixtralForCausalLM(config), language()


def mamba():
    return hf.MambaForCausalLM(hf.MambaConfig(**TEXT, state_size=4)), language()


def deberta():
    config = hf.DebertaV2Config(
        **TEXT, **BLOCKS, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8
    )
    mask = torch.arange(12) < torch.tensor([[12], [8]])
    return hf.DebertaV2ForMaskedLM(config), language() | {"attention_mask": mask.long()}


def whisper():
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1)
    config = hf.WhisperConfig(
        **SEQ2SEQ, **special, vocab_size=96, max_source_positions=20, decoder_start_token_id=2
    )
    batch = {"input_features": torch.randn(2, 80, 40), "labels": tokens()}
    return hf.WhisperForConditionalGeneration(config), batch


def wav2vec2():
    config = hf.Wav2Vec2Config(
        **TEXT,
        **BLOCKS,
        conv_dim=(16, 16),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
    )
    return hf.Wav2Vec2ForCTC(config), {"input_values": torch.randn(2, 400), "labels": tokens(5)}


def detr():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    config = hf.DetrConfig(**SEQ2SEQ, backbone_config=backbone, num_queries=5)
    return hf.DetrForObjectDetection(config), {"pixel_values": images(40)}


def segformer():
    config = hf.SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[8, 16, 24, 32],
        num_attention_heads=[1, 2, 3, 4],
        decoder_hidden_size=16,
        num_labels=5,
    )
    batch = {"pixel_values": images(64), "labels": torch.randint(5, (2, 64, 64))}
    return hf.SegformerForSemanticSegmentation(config), batch


def swin():
    config = hf.SwinConfig(
        image_size=32, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4
    )
    batch = {"pixel_values": images(32), "labels": torch.tensor([0, 1])}
    return hf.SwinForImageClassification(config), batch


def clip():
    vision = TEXT | BLOCKS | {"image_size": 16, "patch_size": 4}
    text = TEXT | BLOCKS | {"bos_token_id": 1, "eos_token_id": 2}
    config = hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
    batch = {"input_ids": tokens(), "pixel_values": images(16), "return_loss": True}
    return hf.CLIPModel(config), batch


ARCHITECTURES = [t5, mixtral, mamba, deberta, whisper, wav2vec2, detr, segformer, swin, clip]
