"""Put saved arrays into a skeleton, whichever kind of file they come from."""

from collections.abc import Mapping
from typing import Any

from structops._storage import checks, forms, parts
from structops._storage.leaves import convert, is_stored, kept
from structops._storage.parts import Path
from structops._storage.remake import Notes, remake
from structops.operators import Kernel


def restore(
    like: Any,
    arrays: Mapping[Path, Any],
    notes: Mapping[Path, Notes],
    records: Mapping[Path, checks.Record] | None = None,
) -> Any:
    """`like` with `arrays`, which fit its given leaves. Each part is checked before it is used."""
    points = {
        (*path, *inner)
        for path, part in parts.walk(like)
        if isinstance(part, Kernel)
        for inner in parts.given_leaves(part)
        if inner[0].name in ("x", "y")
    }
    numbers = forms.constants(like, arrays, records)

    def change(path: Path, part: Any) -> Any:
        if path in arrays:
            return convert(arrays[path], part, parts.label(path), path in points)
        if is_stored(part):
            return kept(part, f"the array {parts.label(path)}, which a function closes over")
        made = remake(part, notes[path]) if path in notes else part
        if records is not None:  # An inverse or a root may come back as an equal operator.
            own = made if type(made) is type(part) else part
            checks.check(own, records.get(path, {}), parts.label(path))
        checks.check_bounds(made, parts.label(path))
        return forms.in_memory(made, numbers.get(path), parts.label(path))

    return parts.rebuilt(like, change)
