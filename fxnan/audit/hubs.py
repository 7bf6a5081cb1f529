"""Models by name, each in training mode with an example of what it usually reads."""

import inspect
import math
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from fxnan._util.files import nearest_hint
from fxnan.audit.targets import Input, Target
from fxnan.errors import InputError
from fxnan.graph.program import positional_names
from fxnan.guarantees import Boxes, Labels, Mask, TokenIds

_BATCH, _TOKENS, _SAMPLES, _SIDE = 2, 16, 16_000, 224
_LANGUAGE_HEADS = ("CausalLM", "MaskedLM", "LMHeadModel", "ConditionalGeneration", "MTModel")
_ADAPTER_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
_ONE_LABEL = "single_label_classification"

Arguments = dict[str, Any]
"""Of `analyze`."""


def from_hub(target: Target) -> Arguments:
    package, build = _HUBS[target.source]
    try:
        library = import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(f"{target.source}: targets need the package {error.name}; install it") from None
    return build(library, target)


def _with_example(model: Any, target: Target, inputs: Mapping[str, Input], ranges: Mapping[str, Any]) -> Arguments:
    """The user's inputs and ranges go before the default ones."""
    inputs, ranges = {**inputs, **target.inputs}, {**ranges, **target.ranges}
    if not inputs:
        raise InputError(
            f"fxnan knows no example for {type(model).__name__}; give one with --input, or write a factory"
        )
    return {"model": model.train(), "example_input": drawn(inputs, ranges), "ranges": ranges}


def _check_name(name: str, known: list[str]) -> None:
    if name not in known:
        hint = nearest_hint(name, known)
        raise InputError(f"no model is called `{name}`" + f"; {hint}" * hint.endswith("?"))


def _timm(timm: Any, target: Target) -> Arguments:
    _check_name(target.member.partition(".")[0], timm.list_models())
    model = timm.create_model(target.member, pretrained=False)
    shape = (_BATCH, *model.pretrained_cfg["input_size"])
    return _with_example(model, target, {positional_names(model)[0]: Input(shape)}, {})


def _torchvision(torchvision: Any, target: Target) -> Arguments:
    _check_name(name := target.member.lower(), torchvision.models.list_models())
    build = torchvision.models.get_model_builder(name)
    model = build(**{"weights_backbone": None} if "weights_backbone" in inspect.signature(build).parameters else {})
    family, names = build.__module__.split(".")[2], positional_names(model)
    if family == "detection":
        return _detector(model, target)
    weights = next(iter(torchvision.models.get_model_weights(name)), None)
    crop = getattr(weights.transforms(), "crop_size", [_SIDE]) if weights else [_SIDE]
    shape = (_BATCH, 3, *[16] * (family == "video"), crop[0], crop[-1])
    return _with_example(model, target, dict.fromkeys(names[: 1 + (family == "optical_flow")], Input(shape)), {})


def _detector(model: Any, target: Target) -> Arguments:
    """It takes a list of images and a list of their objects, and gives a dict of losses."""
    arguments = _with_example(model, target, {"images": Input((_BATCH, 3, _SIDE, _SIDE))}, {"images": (0, 1)})
    images = arguments["example_input"]["images"]
    side = min(images.shape[-2:])
    boxes = side * torch.tensor([[0.1, 0.1, 0.6, 0.5], [0.3, 0.4, 0.9, 0.8]])
    objects = {"boxes": boxes, "labels": torch.ones(2, dtype=torch.int64)}
    heads = getattr(model, "roi_heads", None)
    if heads is not None and heads.has_mask():
        objects["masks"] = (torch.rand(2, *images.shape[-2:]) > 0.5).byte()
    if heads is not None and heads.has_keypoint():
        point = torch.tensor([0.45 * side, 0.45 * side, 1])
        objects["keypoints"] = point.repeat(2, heads.keypoint_predictor.out_channels, 1)
    return arguments | {
        "example_input": (list(images), [dict(objects) for _ in images]),
        "ranges": {"targets.*.boxes": Boxes(0, side), "targets.*.labels": (1, 1), **arguments["ranges"]},
        "loss_fn": lambda losses: sum(losses.values()),
    }


def _transformers(hf: Any, target: Target) -> Arguments:
    hf.logging.disable_progress_bar()
    adapter = _adapter_config(target.member)
    base = adapter.base_model_name_or_path if adapter else target.member
    config = hf.AutoConfig.from_pretrained(base, trust_remote_code=False)
    kind = getattr(hf, (config.architectures or ["AutoModel"])[0], hf.AutoModel)
    kind = getattr(hf, _ADAPTER_HEADS.get(adapter.task_type, ""), kind) if adapter else kind
    model = kind.from_pretrained(base, trust_remote_code=False)
    accepted, head = inspect.signature(model.forward).parameters, type(model).__name__
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    known = _what_it_reads(model, vocabulary) | _labels(config, head, vocabulary)
    if "labels" not in known and config.is_encoder_decoder and vocabulary:
        known["decoder_input_ids"] = Input((_BATCH, _TOKENS)), TokenIds(vocabulary)
    known = {name: each for name, each in known.items() if name in accepted}
    inputs = {name: each for name, (each, _) in known.items()}
    if (given := target.inputs.get(model.main_input_name)) is not None:  # the others follow its batch and length
        sizes = given.shape[: 2 if model.main_input_name == "input_ids" else 1]
        inputs = {n: e._replace(shape=(*sizes, *e.shape[len(sizes) :])[: len(e.shape)]) for n, e in inputs.items()}
    if adapter:
        model = import_module("peft").PeftModel.from_pretrained(model, target.member, is_trainable=True)
    return _with_example(model, target, inputs, {name: said for name, (_, said) in known.items() if said is not None})


def _adapter_config(folder: str) -> Any:
    """If the folder holds a saved adapter, and no model of its own."""
    if not Path(folder, "adapter_config.json").is_file() or Path(folder, "config.json").is_file():
        return None
    try:
        config = import_module("peft").PeftConfig.from_pretrained(folder)
    except ModuleNotFoundError as error:
        raise InputError(f"{folder} holds an adapter, which needs the package {error.name}; install it") from None
    if not config.base_model_name_or_path:
        raise InputError(f"the adapter in {folder} does not name its base model; set base_model_name_or_path")
    return config


def _what_it_reads(model: Any, vocabulary: int | None) -> dict[str, tuple[Input, Any]]:
    config, main = model.config, model.main_input_name
    known: dict[str, tuple[Input, Any]] = {}
    if main == "input_ids" and vocabulary:
        known["input_ids"] = Input((_BATCH, _TOKENS)), TokenIds(vocabulary)
        known["attention_mask"] = Input((_BATCH, _TOKENS), torch.int64), Mask()
    if main == "pixel_values" or (hasattr(config, "vision_config") and not hasattr(config, "image_token_id")):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(vision, "image_size", None) or _SIDE
        sides = size if isinstance(size, list | tuple) else (size, size)
        known["pixel_values"] = Input((_BATCH, getattr(vision, "num_channels", 3), *sides), model.dtype), None
    if main == "input_values":
        known[main] = Input((_BATCH, _SAMPLES), model.dtype), None
    if main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        known[main] = Input((_BATCH, config.num_mel_bins, 2 * config.max_source_positions), model.dtype), None
    return known


def _labels(config: Any, head: str, vocabulary: int | None) -> dict[str, tuple[Input, Any]]:
    """So that the model's own loss is audited too. A causal model drops the first label of each row."""
    if head.endswith(_LANGUAGE_HEADS) and vocabulary:
        return {"labels": (Input((_BATCH, _TOKENS)), Labels(vocabulary, at_least=2))}
    if head.endswith("Classification") and config.num_labels > 1 and config.problem_type in (None, _ONE_LABEL):
        shape = (_BATCH, _TOKENS) if head.endswith("TokenClassification") else (_BATCH,)
        return {"labels": (Input(shape), Labels(config.num_labels))}
    return {}


_HUBS = {"hf": ("transformers", _transformers), "timm": ("timm", _timm), "torchvision": ("torchvision", _torchvision)}


def drawn(inputs: Mapping[str, Input], ranges: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: _tensor(name, each, ranges.get(name)) for name, each in inputs.items()}


def _tensor(name: str, wanted: Input, declared: Any) -> torch.Tensor:
    shape, dtype = wanted.shape, getattr(torch, wanted.dtype) if isinstance(wanted.dtype, str) else wanted.dtype
    match declared:
        case TokenIds(count) | Labels(count):
            return torch.randint(count, shape).to(dtype or torch.int64)
        case Mask(keep=keep):
            return torch.full(shape, keep, dtype=dtype or torch.bool)
        case Boxes(low, high):
            if shape[-1:] != (4,):
                raise InputError(f"`{name}` holds boxes, so its last size must be 4")
            return torch.tensor([low, low, high, high], dtype=dtype or torch.float32).expand(shape).clone()
    dtype = dtype or torch.float32
    if dtype == torch.bool:
        return torch.ones(shape, dtype=dtype)
    if declared is None:
        return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)
    # Near 0 if the range is wide, since an example should be one that works.
    centre = min(max(0.0, declared[0]), declared[1])
    low, high = max(declared[0], centre - 10), min(declared[1], centre + 10)
    if dtype.is_floating_point:
        return (low + (high - low) * (0.05 + 0.9 * torch.rand(shape, dtype=torch.float64))).to(dtype)
    return torch.randint(math.ceil(low), max(math.floor(high), math.ceil(low)) + 1, shape).to(dtype)
