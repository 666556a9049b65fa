"""What a plate maps over: rows of arrays, segments, or the elements of a batch or a segment."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from structops._core.arrays import check_fixed
from structops._core.meshes import replicated
from structops.ragged import Ragged
from structops.ragged._ragged import expect_ragged
from structops.ragged._segments import add_up
from structops.stochastic._segment import (
    Segment,
    advice_on_lists,
    is_batch,
    one_layout,
    refuse_nested,
)
from structops.stochastic._trace.program import Axis
from structops.stochastic._trace.segments.places import Places, of_plate
from structops.stochastic._trace.tracing import Scope


class Members:
    """A plate's arguments, with the mapped arrays apart and their mapped axes first."""

    size: int
    arrays: list[Array]
    live: Bool[Array, "members"] | None
    """The mask of the members that count, or `None` if all do."""
    segment: Segment | None = None
    """The segment whose elements are the members, if they are."""

    def __init__(
        self,
        name: str,
        arguments: Any,
        in_axes: Any,
        size: int | None,
        mask: Any,
        over_segments: bool,
        scope: Scope,
    ) -> None:
        self._name, self._over_segments, self._scope = name, over_segments, scope
        self._leaves, self._structure = jax.tree.flatten(arguments, is_leaf=is_batch)
        self._given = [*arguments[0], *arguments[1].values()]
        self._ragged: Ragged | None = None
        axes = self._axes(arguments, in_axes)
        self._mapped = [i for i, axis in enumerate(axes) if axis is not None]
        mapped = [self._leaves[i] for i in self._mapped]
        for leaf, axis in zip(self._leaves, axes, strict=True):
            if axis is not None:
                refuse_nested(leaf, f"Plate {name!r}")
                if axis != 0 and isinstance(leaf, Ragged | Segment):
                    raise ValueError(f"`in_axes` of a Ragged must be 0 or None, got {axis}.")
        if any(isinstance(x, Segment) for x in [*mapped, mask]):
            self._of_segment(mapped, size, mask)
            return
        if over_segments:
            self._check_segments(mapped)
        self.arrays = [self._rows(self._leaves[i], axes[i]) for i in self._mapped]
        self.live = self._checked(size, mask)
        if over_segments:
            real = {id(r.segment_mask): r.segment_mask for r in mapped if isinstance(r, Ragged)}
            masks = replicated([*real.values(), *([] if self.live is None else [self.live])])
            self._is_masked = len(masks) > 1
            self.arrays, self.live = replicated(self.arrays), jnp.stack(masks).all(0)
        elif self._ragged is not None:
            used = self._ragged.slot_mask
            self.live = used if self.live is None else used & self.live

    def _axes(self, arguments: Any, in_axes: Any) -> list[Any]:
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes: list[int | None] = []
        try:
            jax.tree.map(
                lambda axis, part: axes.extend([axis] * len(jax.tree.leaves(part, is_batch))),
                (in_axes, 0),
                arguments,
                is_leaf=lambda x: x is None,
            )
        except ValueError:
            raise ValueError(
                f"`in_axes` of plate {self._name!r} must be an integer, None, or a prefix of its "
                f"{len(arguments[0])} positional arguments, got {in_axes!r}."
            ) from None
        return axes

    def _check_segments(self, mapped: list[Any]) -> None:
        if not any(isinstance(x, Ragged) for x in mapped):
            raise TypeError(
                f"Plate {self._name!r} is over segments, so it needs a Ragged among its mapped "
                f"arguments, got {[type(x).__name__ for x in self._given]}."
                + (advice_on_lists(self._given) or " See `Ragged.from_list`.")
            )
        if self._scope.elements is not None:
            raise ValueError(
                f"Plate {self._name!r} is over segments, so it can't be inside "
                f"{self._scope.elements.name!r}, which is over the elements of a segment."
            )

    def _of_segment(self, mapped: list[Any], size: int | None, mask: Any) -> None:
        who, given = f"Plate {self._name!r}", mapped + ([] if mask is None else [mask])
        if self._over_segments or size is not None:
            raise ValueError(
                f"{who} was given one segment, whose elements are its members. So it takes neither "
                '`size` nor `over="segments"`.'
            )
        self.segment, self.arrays = one_layout(given, who, self._scope)
        self.size, self._is_masked = self.segment._whole.capacity, mask is not None
        self.live = self.segment._slot_mask()
        if mask is not None:
            if (mask := self.arrays.pop()).dtype != bool or mask.ndim != 1:
                raise ValueError(
                    f"`mask` of plate {self._name!r} must have one boolean for each element, got "
                    f"{mask.dtype} with shape {mask.shape[1:]}."
                )
            self.live &= mask

    def _rows(self, leaf: Any, axis: int) -> Array:
        if isinstance(leaf, Ragged) and self._over_segments:
            return jnp.asarray(expect_ragged(leaf, "a plate's Ragged").lengths)
        if isinstance(leaf, Ragged):
            what = f"The Ragged arguments of plate {self._name!r}"
            self._ragged = leaf if self._ragged is None else self._ragged._matched(leaf, what)
            return jnp.asarray(leaf.values)
        if not (eqx.is_array(leaf) and -leaf.ndim <= axis < leaf.ndim):
            got = f"shape {leaf.shape}" if eqx.is_array(leaf) else repr(leaf)
            raise ValueError(
                f"Plate {self._name!r} maps over axis {axis} of each argument, so it needs arrays "
                f"that have it, got {got}. Close over what the members share, or use `in_axes`."
                + advice_on_lists(self._given)
            )
        check_fixed((leaf.shape[axis],), f"Plate {self._name!r}", "its members")
        return jnp.moveaxis(leaf, axis, 0)

    def _checked(self, size: int | None, mask: Any) -> Bool[Array, "members"] | None:
        """The user's mask as an array. This also sets `size`."""
        sizes = [len(x) for x in self.arrays] + ([] if size is None else [size])
        if mask is not None:
            mask = jnp.asarray(mask.values if isinstance(mask, Ragged) else mask)
            sizes = sizes or list(mask.shape[:1])
        if len(set(sizes)) != 1:
            hint = " A Ragged has `num_segments`, spare ones included." * self._over_segments
            raise ValueError(
                f"Plate {self._name!r} needs one size, from its mapped arguments or from `size`, "
                f"got {sizes or 'none'}.{hint}{advice_on_lists(self._given)}"
            )
        self.size = sizes[0]
        if mask is not None and (mask.dtype != bool or mask.shape != (self.size,)):
            raise ValueError(
                f"`mask` of plate {self._name!r} must be boolean with shape {(self.size,)}, got "
                f"{mask.dtype} with shape {mask.shape}."
            )
        return mask

    def _counts(self) -> Array:
        """The number of live elements in each segment."""
        assert self.segment is not None and self.live is not None
        if self._is_masked:
            return add_up(self.live.astype(jnp.int32), self.segment._whole)
        return jnp.where(self.segment._live, self.segment._whole.lengths, 0)

    def places(self) -> Places:
        assert self.segment is not None and self.live is not None
        is_plain = self.size > 0 and not self._is_masked and self.segment._mask is None
        return of_plate(self.segment._whole, self.live, self._counts() > 0, is_plain)

    def count(self) -> Any:
        """The number of live members, or 1 if none, weakly typed so that it widens no cost."""
        if self.live is None:
            return max(self.size, 1)
        if self.segment is None:
            return jnp.maximum(jax.lax.reduce_sum(jnp.where(self.live, 1.0, 0.0), [0]), 1)
        count = jnp.maximum(self.segment._own(self._counts()), 1)
        return jax.lax.convert_element_type(count, float)

    def arguments(self, arrays: tuple[Array, ...], axis: Axis, plate: Callable[..., Any]) -> Any:
        """The arguments of one member, given its part of each mapped array."""
        leaves = list(self._leaves)
        for i, x in zip(self._mapped, arrays, strict=False):
            if self._over_segments and isinstance(r := leaves[i], Ragged):
                leaves[i] = Segment.of(r, self.live if self._is_masked else None, axis, x, plate)
            else:
                leaves[i] = x
        return jax.tree.unflatten(self._structure, leaves)

    def result(self, stacked: Array, layout: Ragged | None) -> Any:
        """An output as the plate's caller gets it. One that was a segment has a `layout`."""
        if self.segment is not None:
            return self.segment._around(stacked)
        layout = self._ragged if layout is None else layout
        return stacked if layout is None else layout.with_values(stacked)
