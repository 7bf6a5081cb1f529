"""Save, restore and seed the generators of random numbers: PyTorch's on each device, Python's and NumPy's."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from fxnan._torch.tensors import built_for
from fxnan.graph.devices import accelerator_type, started_accelerator

RandomState = Mapping[Any, Any]
"""By "python", "numpy", a device's name or a `torch.Generator`. It holds only tensors and plain numbers."""


def random_state(*generators: Any) -> RandomState:
    """By default, of all that are in use. Reading a GPU's does not wait for it."""
    return {each: _access(each)[0]() for each in generators or _in_use()}


def torch_random_state() -> RandomState:
    """Of PyTorch's generators on the CPU and on the current device, which are the quickest to read."""
    kind = None if built_for() is None else started_accelerator()
    return {"cpu": torch.default_generator.get_state()} if kind is None else random_state("cpu", kind)


def set_random_state(state: RandomState) -> None:
    for generator, value in state.items():
        with contextlib.suppress(ValueError):  # a capture's may be of another kind than NumPy has here
            _access(generator)[1](value)


@contextlib.contextmanager
def drawing_from(state: RandomState) -> Iterator[None]:
    """Draw from this state, and go on afterwards from where its generators were.

    Those that this process lacks are left out, since a capture may come from another machine.
    """
    known = _in_use(starting=True)
    state = {key: value for key, value in state.items() if not isinstance(key, str) or key in known}
    present = random_state(*state)
    try:
        set_random_state(state)
        yield
    finally:
        set_random_state(present)


def seed_everything(seed: int) -> None:
    """Just those in use: `torch.manual_seed` would also reach a GPU that starts later."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if (kind := started_accelerator()) is not None:
        module: Any = torch.get_device_module(kind)
        (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)


def _in_use(*, starting: bool = False) -> list[str]:
    """An accelerator's kind alone names its current device. Unless `starting`, only one that has started counts."""
    names = ["cpu", "python", *["numpy"] * ("numpy" in sys.modules)]
    kind = accelerator_type() if starting and torch.accelerator.is_available() else started_accelerator()
    count = 0 if kind is None else torch.get_device_module(kind).device_count()
    return [*names, *(f"{kind}:{index}" for index in range(count)), *filter(None, [kind])]


def _access(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if generator == "python":
        return random.getstate, random.setstate
    if generator == "numpy":
        numpy = sys.modules["numpy"].random
        return lambda: _plain(numpy.get_state()), numpy.set_state
    if isinstance(generator := torch.default_generator if generator == "cpu" else generator, torch.Generator):
        return generator.get_state, generator.set_state
    device = torch.device(generator)
    module: Any = torch.get_device_module(device)
    return partial(module.get_rng_state, device), partial(module.set_rng_state, device=device)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(each) for key, each in state.items()}
    return tuple(map(_plain, state)) if isinstance(state, tuple) else getattr(state, "tolist", lambda: state)()
