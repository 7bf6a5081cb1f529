"""Hear of each save of a checkpoint before its first byte is written, and of each file that is about to be lost."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxnan._torch.autograd import passed_through
from fxnan._torch.frames import outward
from fxnan._torch.patches import wrapping

OnSave = Callable[[Any, Any], None]
"""It is given what is saved, or None if that is unknown, and the path or the open file."""
OnLoss = Callable[[Any, Any], None]
"""It is given a path that is about to be emptied, replaced or deleted, and the file that replaces it, or None."""
_SAVE = torch.serialization.save.__code__


@contextlib.contextmanager
def hearing_saves(on_save: OnSave, on_loss: OnLoss) -> Iterator[None]:
    """Inner functions are wrapped where there are any, since a library may have imported the outer ones by name."""

    @passed_through
    def check_file(original: Any, file: Any) -> Any:
        saving = next((frame for frame in outward(sys._getframe(1)) if frame.f_code is _SAVE), None)
        if saving is not None and not torch.is_storage(payload := saving.f_locals["obj"]):  # pickle saves each so
            on_save(payload, file)
        return original(file)

    def saving(payload: str | None, position: int, path: str) -> Callable[..., Any]:
        @passed_through
        def save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            target = args[position] if len(args) > position else kwargs.get(path)
            target = getattr(target or kwargs.get("storage_writer"), "path", target)
            on_save(payload and (args[0] if args else kwargs.get(payload)), target)
            return original(*args, **kwargs)

        return save

    @passed_through
    def open_file(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode")
        if type(mode) is str and "w" in mode and "b" in mode:
            on_loss(args[0] if args else kwargs.get("file"), None)
        return original(*args, **kwargs)

    @passed_through
    def lose_file(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if paths := [path for path in (*args, *kwargs.values()) if isinstance(path, str | os.PathLike)]:
            on_loss(paths[-1], paths[0] if len(paths) > 1 else None)
        return original(*args, **kwargs)

    wrappers = {
        "torch.serialization:_check_save_filelike": check_file,
        "safetensors.torch:save_file": saving("tensors", 1, "filename"),
        "safetensors.torch:serialize_file": saving(None, 1, "filename"),
        "torch.distributed.checkpoint:async_save": saving("state_dict", 1, "checkpoint_id"),
        "torch.distributed.checkpoint.state_dict_saver:_save_state_dict": saving("state_dict", 1, "storage_writer"),
        **dict.fromkeys(("builtins:open", "io:open"), open_file),
        **dict.fromkeys(("os:remove", "os:unlink", "os:rename", "os:replace"), lose_file),
    }
    with wrapping(wrappers):
        yield


TENSOR_BUILDERS: dict[str, Callable[..., Any]] = {
    f"torch._utils.{name}": getattr(torch._utils, name)
    for name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
}
"""A file of `torch.save` makes its tensors with these functions, which `weights_only` allows too."""
