"""Choose the call that a capture of a watched step holds, and find the rest of its batch."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from fxnan.graph.nested import named_tensors
from fxnan.runtime.capture.call import ModelCall
from fxnan.runtime.eager.modules import KnownNames
from fxnan.runtime.eager.tape import Tape, View, view_of

aten = torch.ops.aten


@dataclass
class CallToCapture:
    """A call, with where on the tape it was made and after how many `backward()` calls."""

    model_call: ModelCall
    start: int = 0
    backwards: int = 0

    def gives_way_to(self, module: nn.Module, backwards: int) -> bool:
        """The first module with weights to train since the last `backward()` is the one, if there is any."""
        model = self.model_call.model
        return model is None or (_is_trained(module) and (backwards > self.backwards or not _is_trained(model)))

    def completed(self, tape: Tape, names: KnownNames) -> ModelCall:
        """With what forward has read since, outside the model or as the argument of another call, and has not made."""
        module = self.model_call.module
        inside = set(module.modules()) if module is not None else set()
        arguments = map(view_of, named_tensors((self.model_call.args, self.model_call.kwargs)).values())
        passed = {memory for memory, (role, _) in names.tensors.items() if role != "input"}
        passed.update(view.memory for view in arguments if view is not None)
        found: list[View] = []
        for entry in tape.entries[self.start :]:
            is_outside = entry.module not in inside or entry.op is aten.alias.default
            if is_outside and entry.running is None and entry.op is not aten.lift_fresh.default:
                found += (view for view in entry.operands if view.memory not in passed and view.shape)
            passed.update(view.memory for view in (*entry.operands, *entry.outputs))
        tensors = (view.on(view.memory()) for view in dict.fromkeys(found))
        return replace(self.model_call, others=tuple(each for each in tensors if each is not None))


def _is_trained(model: nn.Module) -> bool:
    return any(weight.requires_grad for weight in model.parameters())
