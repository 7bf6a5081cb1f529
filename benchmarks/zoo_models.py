"""The architectures of the zoo, each in training mode with its loss and with what its data guarantees."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf

import fxnan

VOCABULARY, CLASSES, LENGTH = 100, 10, 16
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SMALL | SPECIAL | {"vocab_size": VOCABULARY}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
BART = SPECIAL | {"vocab_size": VOCABULARY, "d_model": 32, "decoder_start_token_id": 1}
BART |= {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("attention_heads", 2))}


@dataclass
class Job:
    """The arguments of `analyze`."""

    model: Any
    example_input: Any
    ranges: dict = field(default_factory=dict)
    loss_fn: Any = None
    target: Any = None


def images(size):
    return torch.randn(2, 3, size, size)


def classifier(build, size=64):
    target = torch.tensor([1, 5])
    return Job(build(num_classes=CLASSES), images(size), {"target": fxnan.Labels(CLASSES)}, F.cross_entropy, target)


def vision(name, size=64):
    return partial(classifier, partial(torchvision.models.get_model, name), size)


def from_timm(name, size=64, **options):
    return partial(classifier, partial(timm.create_model, name, **options), size)


def segmenter(name):
    def loss(output, target):
        return F.cross_entropy(output["out"], target, ignore_index=255)

    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=CLASSES)
    ranges = {"target": fxnan.Labels(CLASSES, ignore_index=255)}
    return Job(model, images(64), ranges, loss, torch.randint(CLASSES, (2, 64, 64)))


def detector(name, size=96, **options):
    if not name.startswith("ssd"):
        options |= {"min_size": 128, "max_size": 128}
    if "rcnn" in name:
        options |= {"box_batch_size_per_image": 16}
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=CLASSES, **options)
    target = {"boxes": torch.tensor([[4.0, 8, 60, 50], [30, 30, 90, 80]]), "labels": torch.tensor([1, 3])}
    target |= {"masks": (torch.rand(2, size, size) > 0.5).byte()} if "mask" in name else {}
    example = [torch.rand(3, size, size) for _ in range(2)], [dict(target) for _ in range(2)]
    ranges = {"targets.*.boxes": fxnan.Boxes(0, size), "targets.*.labels": (1, CLASSES - 1)}
    return Job(model, example, ranges, lambda losses: sum(losses.values()))


def language_model(model, config, *, mask=True, **sizes):
    """The example has no padding, so the analysis has to find the padded path itself."""
    tokens = torch.randint(3, VOCABULARY, (2, LENGTH))
    example = {"input_ids": tokens, "labels": tokens.clone()}
    ranges = {"input_ids": fxnan.TokenIds(VOCABULARY), "labels": fxnan.Labels(VOCABULARY, at_least=2)}
    if mask:
        example["attention_mask"], ranges["attention_mask"] = torch.ones_like(tokens), fxnan.Mask()
    return Job(getattr(hf, model)(getattr(hf, f"{config}Config")(**sizes)), example, ranges)


def causal(name, **sizes):
    return partial(language_model, f"{name}ForCausalLM", name, **sizes)


def masked(name, **sizes):
    return partial(language_model, f"{name}ForMaskedLM", name, **TEXT | sizes)


def image_model(name, **sizes):
    config = getattr(hf, f"{name}Config")(image_size=32, patch_size=8, num_labels=CLASSES, **SMALL | sizes)
    example = {"pixel_values": images(32), "labels": torch.tensor([1, 5])}
    return Job(getattr(hf, f"{name}ForImageClassification")(config), example, {"labels": fxnan.Labels(CLASSES)})


def segformer():
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=CLASSES))
    example = {"pixel_values": images(64), "labels": torch.randint(CLASSES, (2, 64, 64))}
    return Job(model, example, {"labels": fxnan.Labels(CLASSES, ignore_index=255)})


def clip():
    config = hf.CLIPConfig(text_config=TEXT, vision_config=SMALL | {"image_size": 32, "patch_size": 8})
    example = {"input_ids": torch.randint(3, VOCABULARY, (2, LENGTH)), "pixel_values": images(32), "return_loss": True}
    return Job(hf.CLIPModel(config), example, {"input_ids": fxnan.TokenIds(VOCABULARY)})


def whisper():
    config = hf.WhisperConfig(max_source_positions=32, encoder_ffn_dim=64, decoder_ffn_dim=64, **BART)
    example = {"input_features": torch.randn(2, 80, 64), "labels": torch.randint(3, VOCABULARY, (2, 6))}
    return Job(hf.WhisperForConditionalGeneration(config), example, {"labels": fxnan.Labels(VOCABULARY)})


def ctc(name, **options):
    config = getattr(hf, f"{name}Config")(conv_dim=[16] * 7, **TEXT | options)
    example = {"input_values": torch.randn(2, 8000), "labels": torch.randint(3, VOCABULARY, (2, 6))}
    example["attention_mask"] = torch.ones(2, 8000, dtype=torch.long)
    ranges = {"labels": fxnan.Labels(VOCABULARY), "attention_mask": fxnan.Mask(first=True)}
    return Job(getattr(hf, f"{name}ForCTC")(config), example, ranges)


T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_ff": 64, "num_layers": 2, "decoder_start_token_id": 0}
GPT2 = SPECIAL | {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
MAMBA = SPECIAL | {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}

ZOO = {
    "CNN": {
        "torchvision resnet50": vision("resnet50"),
        "torchvision densenet121": vision("densenet121"),
        "torchvision mobilenet_v3_small": vision("mobilenet_v3_small"),
        "torchvision efficientnet_b0": vision("efficientnet_b0"),
        "torchvision convnext_tiny": vision("convnext_tiny"),
        "torchvision shufflenet_v2_x0_5": vision("shufflenet_v2_x0_5"),
        "timm regnety_004": from_timm("regnety_004"),
        "timm nfnet_l0": from_timm("nfnet_l0"),
        "timm convnextv2_atto": from_timm("convnextv2_atto"),
    },
    "ViT": {
        "torchvision swin_v2_t": vision("swin_v2_t"),
        "timm deit_tiny_patch16_224": from_timm("deit_tiny_patch16_224", img_size=64),
        "timm eva02_tiny_patch14_224": from_timm("eva02_tiny_patch14_224", 56, img_size=56),
        "timm xcit_nano_12_p16_224": from_timm("xcit_nano_12_p16_224"),
        "timm mobilevit_xxs": from_timm("mobilevit_xxs"),
        "timm efficientvit_b0": from_timm("efficientvit_b0"),
        "transformers Dinov2": partial(image_model, "Dinov2"),
        "transformers CLIP": clip,
    },
    "detection": {
        "torchvision maskrcnn_resnet50_fpn": partial(detector, "maskrcnn_resnet50_fpn"),
        "torchvision retinanet_resnet50_fpn": partial(detector, "retinanet_resnet50_fpn"),
        "torchvision fcos_resnet50_fpn": partial(detector, "fcos_resnet50_fpn"),
        "torchvision fasterrcnn_mobilenet_v3_large_fpn": partial(detector, "fasterrcnn_mobilenet_v3_large_fpn"),
        "torchvision ssdlite320_mobilenet_v3_large": partial(detector, "ssdlite320_mobilenet_v3_large"),
    },
    "segmentation": {
        "torchvision deeplabv3_mobilenet_v3_large": partial(segmenter, "deeplabv3_mobilenet_v3_large"),
        "torchvision lraspp_mobilenet_v3_large": partial(segmenter, "lraspp_mobilenet_v3_large"),
        "transformers Segformer": segformer,
    },
    "encoder": {
        "transformers Bert": masked("Bert"),
        "transformers DebertaV2": masked("DebertaV2", relative_attention=True, pos_att_type=["c2p", "p2c"]),
        "transformers ModernBert": masked("ModernBert", cls_token_id=1, sep_token_id=2),
    },
    "decoder": {
        "transformers GPT2": partial(language_model, "GPT2LMHeadModel", "GPT2", **GPT2),
        "transformers Llama": causal("Llama", **DECODER),
        "transformers Gemma2": causal("Gemma2", attn_implementation="eager", **DECODER),
        "transformers Bloom": causal("Bloom", vocab_size=VOCABULARY),
    },
    "encoder-decoder": {
        "transformers T5": partial(language_model, "T5ForConditionalGeneration", "T5", **T5),
        "transformers Bart": partial(language_model, "BartForConditionalGeneration", "Bart", **BART),
    },
    "mixture of experts": {
        "transformers Mixtral": causal("Mixtral", output_router_logits=True, **DECODER),
        "transformers Qwen3Moe": causal("Qwen3Moe", norm_topk_prob=True, **DECODER | EXPERTS),
    },
    "state-space": {
        "transformers RWKV": causal("Rwkv", **TEXT),
        "transformers Mamba": causal("Mamba", **MAMBA),
        "transformers Mamba2": causal("Mamba2", num_heads=4, head_dim=16, n_groups=1, chunk_size=8, **MAMBA),
    },
    "speech": {
        "transformers Whisper": whisper,
        "transformers Wav2Vec2": partial(ctc, "Wav2Vec2"),
        "transformers Hubert": partial(ctc, "Hubert", ctc_zero_infinity=True),
    },
}


def zeroed(suffix):
    def change(job):
        for name, weight in job.model.named_parameters():
            if name.endswith(suffix):
                weight.data.zero_()

    return f"`{suffix}` is 0", change


def short_clip(job):
    job.example_input["attention_mask"][1, 1000:] = 0


TRIGGERS = {
    "transformers CLIP": [zeroed("visual_projection.weight"), zeroed("text_projection.weight")],
    "transformers Wav2Vec2": [("a clip has 2 frames for 6 labels", short_clip), zeroed("weight.original1")],
    "transformers Hubert": [zeroed("weight.original1")],
}
"""Changes to a job, inside the printed assumptions, for the warnings that no probe turns into errors."""
