"""The handle on its segment that a member of a plate over segments is given."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int, PyTree

from structops._core.arrays import is_traced, usual_promotion
from structops._core.meshes import replicated
from structops._core.narrowing import UNEVEN
from structops.ragged import Nested, Ragged
from structops.ragged._checks import cast, is_uneven, where_else
from structops.ragged._elementwise import Arithmetic
from structops.ragged._layout import gather, rows
from structops.stochastic._trace.program import UNNAMED, Axis, Locate
from structops.stochastic._trace.segments.places import Places
from structops.stochastic._trace.tracing import Layout, Scope, current_scope

_REDUCTIONS = {
    *("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "logsumexp"),
    "quantile",
}
_TRANSFORMS = {"softmax", "log_softmax", "cumsum", "shift", "sort"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Segment(Arithmetic):
    """One segment of a `Ragged`. It has the arithmetic of one, and `map`, `astype` and `positions`.

    It holds the whole batch. Work on that is done once, and each member reads its own part.
    """

    length: Int[Array, ""]
    """The number of elements."""
    _whole: Ragged
    _source: Ragged
    """The plate's argument, whose layout is known outside the plate."""
    _mask: Bool[Array, "segments"] | None
    """The live segments, if any other may have elements."""
    _axis: Axis
    _plate: Callable[..., Any]

    @classmethod
    def of(cls, r: Ragged, mask: Any, axis: Axis, length: Array, plate: Any) -> "Segment":
        segment = cls(length, replicated(r), r, mask, axis, plate)
        return segment if mask is None else segment._around(segment._values(1))

    @property
    def _live(self) -> Bool[Array, "segments"]:
        return jnp.asarray(self._whole.segment_mask) if self._mask is None else self._mask

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self._whole.dtype

    @property
    def positions(self) -> "Segment":
        """Each element's index."""
        return self._around(self._whole._positions)

    def map(self, fn: Callable[..., PyTree], *others: "Segment") -> PyTree:
        """Apply `fn` to each element, and to the same element of each of `others`."""
        name = f"{UNNAMED}{current_scope('plate').names.num_axes})"
        return self._plate(name, fn)(self, *others)

    def astype(self, dtype: DTypeLike) -> "Segment":
        """The segment with each element converted to `dtype`."""
        return self._around(self._values().astype(dtype))

    def _around(self, values: Array) -> "Segment":
        return dataclasses.replace(self, _whole=self._whole._replace(values=values))

    def _slot_mask(self) -> Bool[Array, "capacity"]:
        used = self._whole.slot_mask
        return used if self._mask is None else used & gather(self._mask, self._whole.segment_ids)

    def _values(self, fill: int = 0) -> Array:
        """The values of the batch, with `fill` in the slots of no live segment."""
        values = jnp.asarray(self._whole.values)
        return jnp.where(rows(self._slot_mask(), values), values, cast(fill, values.dtype))

    def _own(self, per_segment: Array) -> Array:
        return gather(per_segment, jax.lax.axis_index(self._axis.name))

    def _returned_from(self, plate: Axis) -> Ragged:
        if plate is not self._axis:
            raise TypeError(
                f"Plate {plate.name!r} returns a segment of plate {self._axis.name!r}, which can't "
                "be stacked. Return a reduction of it, such as `so.ragged.sum`."
            )
        return self._source

    def _apply_to_segment(self, fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A function of `structops.ragged`, whose entry points call this."""
        name, empty = fn.__name__, options.pop("empty", None)
        if name not in _REDUCTIONS | _TRANSFORMS:
            raise TypeError(
                f"`so.ragged.{name}` needs a whole Ragged, got one segment. Apply it outside the "
                f"plate. A segment takes {sorted(_REDUCTIONS | _TRANSFORMS)}."
            )
        if is_traced(args, options):
            raise TypeError(
                f"On one segment, the options of `so.ragged.{name}` other than `empty` must be "
                "Python's or NumPy's numbers, got a JAX array."
            )
        result = fn(self._whole, *args, **options)
        if name in _TRANSFORMS:
            return self._around(result.values)
        result = self._own(result)
        if empty is None:
            return result
        with usual_promotion():
            return where_else(self.length > 0, result, empty, "empty", result.shape)

    def _combine(self, op: Callable[..., Any], other: Any, reflected: bool = False) -> Any:
        apply = (lambda a, b: op(b, a)) if reflected else op
        if isinstance(other, Segment):
            return self.map(apply, other)
        if is_batch(other):
            raise TypeError(
                "A segment can't be combined with a whole batch. Give that batch to plate "
                f"{self._axis.name!r} as another argument, and use the segment that it hands over."
            )
        element = self._whole.values.shape[1:]
        if op is not operator.matmul and np.ndim(other) > len(element):
            raise ValueError(
                f"An array operand must broadcast against one element, of shape {element}, got "
                f"shape {np.shape(other)}. For one value an element, give the plate a Ragged. To "
                "make each element larger, use the segment's `map`."
            )
        return self.map(lambda x: apply(x, other))

    def __matmul__(self, other: Any) -> Any:
        return self._combine(operator.matmul, other)

    def __eq__(self, other: Any) -> Any:
        return self._combine(operator.eq, other)

    def __ne__(self, other: Any) -> Any:
        return self._combine(operator.ne, other)

    __hash__ = object.__hash__

    def __neg__(self) -> "Segment":
        return self.map(operator.neg)

    def __abs__(self) -> "Segment":
        return self.map(abs)

    def __invert__(self) -> "Segment":
        return self.map(operator.invert)

    def _is_no_array(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"Expected an array, got {self!r}.")

    __array__ = __len__ = __iter__ = __getitem__ = __bool__ = _is_no_array

    def __repr__(self) -> str:
        return (
            f"<a segment of plate {self._axis.name!r}, whose length isn't fixed: use its `length` "
            "or `map`, an inner `st.plate` or `st.scan`, or a reduction such as `so.ragged.sum`>"
        )


def is_batch(x: Any) -> bool:
    return isinstance(x, Ragged | Nested)


def refuse_nested(x: Any, who: str) -> None:
    if isinstance(x, Nested):
        raise TypeError(
            f"{who} takes one level of segments, got a Nested. Pass its `inner`, for a segment for "
            "each sentence; or `flatten()` or `group(per_sentence)`, for one for each document."
        )


def advice_on_lists(arguments: Sequence[Any]) -> str:
    """What an error adds if one of these is a list of lists or of arrays that differ in length."""
    lists = [x for x in arguments if isinstance(x, list)]
    is_ragged = any(is_uneven(x) or any(map(is_uneven, x)) for x in lists)
    return f" One argument is a list.{UNEVEN}" if is_ragged else ""


def one_layout(segments: Sequence[Any], who: str, scope: Scope) -> tuple[Segment, list[Array]]:
    """The first of these segments, which must all be as long, and the values of each."""
    if others := [type(x).__name__ for x in segments if not isinstance(x, Segment)]:
        raise TypeError(
            f"{who} runs over a segment's elements, so all that it maps must be segments, got "
            f"{others}. Close over what the elements share, and give any other values to the "
            "plate around as a Ragged."
        )
    first = segments[0]
    if first._axis not in scope.masked or any(x._axis is not first._axis for x in segments):
        raise ValueError(
            f"{who} must be given the segments of one plate, and be inside that plate, with no "
            "`st.marginal` or other model between them. Return the members' draws from the plate, "
            "and give that model those and the whole Ragged."
        )
    if scope.elements is not None:
        raise ValueError(
            f"{who} runs over a segment's elements, so it can't be inside "
            f"{scope.elements.name!r}, which does too. Compute what the elements need beforehand."
        )
    if scope.beam is not None and scope.beam.order > first._axis.order:
        raise ValueError(
            f"{who} runs over a segment's elements, so it can't be inside scan "
            f"{scope.beam.name!r}, which samples without replacement."
        )
    failed: Any = False
    for x in segments[1:]:
        if x._source is not first._source:
            failed |= first._whole._mismatch(x._whole, f"The segments of {who[0].lower()}{who[1:]}")
    values = [jnp.asarray(x._whole.values) for x in segments]
    return first, values if failed is False else first._whole._spoil(values, failed)


def locate(scope: Scope, places: Places, axis: Axis, time: Axis | None = None) -> None:
    layout = Layout(lambda _: True)
    arrays = layout.split(dataclasses.replace(places, axis=axis, time=time))
    scope.emit(Locate(axis, layout.join), arrays, [])
