"""Which values have a source in common. The algebra gains nothing on those that have none, and does not try."""

from fxnan.ranges.relations import elements, forms, order, sums, views
from fxnan.ranges.value import Value

_NEAREST = 40
_OPEN = {*forms.OPS, *elements.FOLLOWED, *views.SHUFFLES, *sums.SUMS, *sums.FILTERS, *order.SCATTERS}
_OPEN |= {f"aten::{name}" for name in "prod amax amin max min aminmax logsumexp sort topk cummax cummin".split()}
_OPEN |= {"aten::hypot", "aten::index_put", "aten::floor", "aten::ceil"}
_OPEN -= {"aten::exp", "aten::rsqrt", "aten::reciprocal"}


class Kinship:
    def __init__(self) -> None:
        self._sources: dict[int, frozenset[int]] = {-1: frozenset()}
        self.steps = 0
        """The algebra has taken so many steps on related values."""

    def share_a_source(self, a: Value, b: Value) -> bool:
        return not self._sources_of(a).isdisjoint(self._sources_of(b))

    def is_made_from(self, a: Value, b: Value) -> bool:
        return b.number in self._sources_of(a)

    def _sources_of(self, value: Value) -> frozenset[int]:
        if value.number not in self._sources:
            found, waiting = {value.number}, [value]
            for each in waiting:
                if each.op in _OPEN and len(found) < _NEAREST:
                    new = [x for x in each.operands() if x.range.only is None and x.number not in found]
                    found.update(x.number for x in new)
                    waiting += new
            self._sources[value.number] = frozenset(found)
        return self._sources[value.number]
