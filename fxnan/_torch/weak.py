"""Refer to tensors weakly, in a way that `torch.utils.swap_tensors` does not object to.

It refuses a tensor that has a weak reference, since that would come to mean other contents. fxnan's references mean the
Python object, so they are hidden from it. They outlive every block, and so does this patch.
"""

import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch.utils
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

Referent = TypeVar("Referent")


class Ref(weakref.ref[Referent]):
    __slots__ = ()


class _IdRef(WeakIdRef):
    __slots__ = ()


def still_alive(references: Iterable[weakref.ref[Referent]]) -> list[Referent]:
    return [thing for reference in references if (thing := reference()) is not None]


def by_tensor() -> WeakIdKeyDictionary:
    """Make a dict whose entries end with the tensors that are their keys."""
    return WeakIdKeyDictionary(ref_type=_IdRef)


def _others_references(thing: Any) -> list[Any]:
    return [reference for reference in weakref.getweakrefs(thing) if type(reference) not in (Ref, _IdRef)]


vars(torch.utils)["weakref"] = SimpleNamespace(**vars(weakref) | {"getweakrefs": _others_references})
