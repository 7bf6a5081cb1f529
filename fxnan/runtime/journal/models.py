"""Learn once about each outermost module, and find the names that the user has for things."""

import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fxnan._torch.distributed import is_sharded, is_split
from fxnan._torch.frames import outward
from fxnan._torch.modules import is_compiled, is_compiled_function, unwrapped, users_path
from fxnan.findings import Frame
from fxnan.graph.generators import RandomState, random_state, torch_random_state
from fxnan.graph.sites import is_plumbing
from fxnan.graph.variables import modules_near
from fxnan.runtime.state.finder import StateFinder

_OWN_REFERENCES = 3  # the frame's, a variable's and an argument's; any more is the user's own `locals()`
_TRIAL_CALLS, _LOOKED_EVERY = 3, 4


class ModelFacts:
    """Holds what is known of an outermost module. It refers to the module weakly, and so ends with it."""

    def __init__(self, module: nn.Module) -> None:
        inner = unwrapped(module)
        self.is_open = hasattr(inner, "training_step")
        """Lightning calls its module only to reach another method, so the calls inside are noted one by one."""
        self.replicas = list(map(weakref.ref, _replicas_in(module) or filter(is_split, [module])))
        """These are the outermost DDP and FSDP modules in it, or the module itself under tensor parallelism."""
        self.is_compiled = is_compiled(module)
        self.has_weights = next(module.parameters(), None) is not None
        self.state = StateFinder()
        weakref.finalize(module, self.state.clear)
        self.innocent_alarms = 0
        """So often did its result hold an Inf or NaN that did no harm."""
        self.draws = False
        """It has been seen to draw from PyTorch's generator on the CPU."""
        self.calls, self._draws_outside_torch = 0, False
        frames = [frame for frame in outward(sys._getframe(2)) if not is_plumbing(frame.f_code.co_filename)]
        owners = (_locals_of(frame).get("self") for frame in reversed(frames))
        owner = next((owner for owner in owners if isinstance(owner, nn.Module) and inner in owner.modules()), inner)
        self.owner: weakref.ref[nn.Module] = weakref.ref(unwrapped(owner))
        """This is the outermost module that holds it, among those whose methods were running."""
        self.name = variable_for(module if owner is inner else owner) or type(owner).__name__

    @property
    def is_plain(self) -> bool:
        """Tell whether a call of it needs nothing but its arguments and PyTorch's random state to be noted."""
        is_known = self.calls > _TRIAL_CALLS and not self._draws_outside_torch
        return is_known and not (self.is_open or self.replicas or self.is_compiled)

    def random_state(self) -> RandomState:
        """Reading Python's and NumPy's is slow, so those are kept only for a module that was seen to use them."""
        self.calls += 1
        return random_state() if self._draws_outside_torch or self.calls <= _TRIAL_CALLS else torch_random_state()

    def note_draws(self, before: RandomState) -> None:
        if self.calls <= _TRIAL_CALLS:
            self._draws_outside_torch |= _has_drawn_outside_torch(before)
        if (self.calls <= _TRIAL_CALLS or not self.calls % _LOOKED_EVERY) and not self.draws and "cpu" in before:
            self.draws = not before["cpu"].equal(random_state("cpu")["cpu"])


def _replicas_in(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, DistributedDataParallel) or is_sharded(module):
        return [module]
    return [replica for child in module.children() for replica in _replicas_in(child)]


def _has_drawn_outside_torch(before: RandomState) -> bool:
    return any(random_state(kind)[kind] != before[kind] for kind in ("python", "numpy") if kind in before)


FACTS: weakref.WeakKeyDictionary[nn.Module, ModelFacts] = weakref.WeakKeyDictionary()


def facts_of(module: nn.Module) -> ModelFacts:
    return FACTS.get(module) or FACTS.setdefault(module, ModelFacts(module))


def is_trained(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def models_of(unit: Any, args: Any, kwargs: Any) -> list[nn.Module]:
    """Give the module that is called, or those that a compiled function is given or names."""
    if isinstance(unit, nn.Module):
        return [unit]
    return modules_near(unwrapped(unit), args, kwargs) if is_compiled_function(unit) else []


def step_of_trainer() -> int | None:
    """Give the step that Hugging Face's or Lightning's trainer is at, if one is running. It may have resumed."""
    for frame in outward(sys._getframe(1)):
        if frame.f_globals.get("__name__", "").endswith(("transformers.trainer", "trainer.trainer")):
            trainer = _locals_of(frame).get("self")
            steps = (getattr(owner, "global_step", None) for owner in (getattr(trainer, "state", None), trainer))
            if (step := next((step for step in steps if isinstance(step, int)), None)) is not None:
                return step
    return None


def variable_for(thing: object) -> str:
    """Find the thing's name in the user's running code, or in that which an error has just ended. It may be empty."""
    ended = [frame for frame, _ in traceback.walk_tb(getattr(sys.exception(), "__traceback__", None))]
    frames = [*reversed(ended), *outward(sys._getframe(1))]
    places = [(frame, Frame(frame.f_code.co_filename, 0, "")) for frame in frames]
    places = [(frame, place) for frame, place in places if not (is_plumbing(place.file) or place.in_torch)]
    places.sort(key=lambda pair: pair[1].in_library)
    variables = (pair for frame, place in places for pair in _variables(frame, place))
    return next((name for name, arg in variables if arg is thing and name != "self" and not name.startswith("_")), "")


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a function keeps the dict that it gives, and that would keep a step's tensors to the end."""
    variables = dict(snapshot := frame.f_locals)
    is_kept = isinstance(snapshot, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_kept and sys.getrefcount(snapshot) <= _OWN_REFERENCES:
        snapshot.clear()
    return variables


def _variables(frame: FrameType, place: Frame) -> Iterator[tuple[str, Any]]:
    """The fields of a named tuple count too, since a replay buffer gives its batch in one."""
    variables = _locals_of(frame)
    yield from variables.items()
    yield from getattr(variables.get("self"), "__dict__", {}).items()
    yield from [] if place.in_library else list(frame.f_globals.items())
    for name, value in variables.items():
        if isinstance(value, tuple):
            yield from (
                (f"{name}.{key}", item) for key, item in zip(getattr(value, "_fields", ()), value, strict=False)
            )


def names_in_running_code(model: nn.Module | None) -> Callable[[object], str]:
    """Name a weight or a module by its path in the model or in any other that has been seen, or by its variable."""
    names: dict[int, str] = {}

    def name_of(thing: object) -> str:
        roots = () if names else (model, *(facts.owner() for facts in list(FACTS.values())))
        for root in (root for root in roots if root is not None):
            for name, part in (*root.named_modules(), *root.named_parameters(), *root.named_buffers()):
                names.setdefault(id(part), users_path(name))
        return names[id(thing)] if id(thing) in names else variable_for(thing)

    return name_of


def root_of(modules: Iterable[nn.Module]) -> nn.Module:
    """Give a module under which these have the paths that the user knows. Several models keep their variables."""
    owners = {owner: facts.name for facts in map(facts_of, modules) if (owner := facts.owner()) is not None}
    stateful = [owner for owner in owners if next(owner.parameters(), None) is not None] or list(owners)
    inner = {module for owner in stateful for module in owner.modules() if module is not owner}
    outermost = [owner for owner in stateful if owner not in inner]
    if len(outermost) == 1:
        return outermost[0]
    root = nn.Module()
    for number, owner in enumerate(outermost):
        root.add_module(f"{owners[owner]}_{number}" if hasattr(root, owners[owner]) else owners[owner], owner)
    return root
