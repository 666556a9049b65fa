"""How a process reads new points, which is static but depends on its data, and so is saved."""

import ast
from collections.abc import Callable
from typing import Any

from structops._storage import parts
from structops._storage.internals import Model
from structops._storage.parts import Path
from structops.kernels._input.admit import Frame


def as_text(frame: Frame) -> str:
    return repr(tuple(frame))


def with_frames(like: Any, saved: Callable[[Path, Frame], Frame]) -> Any:
    """`like`, where each process has the frame that `saved` gives for its path and its own."""

    def change(path: Path, part: Any) -> Any:
        if not isinstance(part, Model) or (frame := saved(path, part.frame)) == part.frame:
            return part
        return part.with_frame(frame)

    return parts.rebuilt(like, change)


def from_text(text: str, own: Frame, path: Path) -> Frame:
    try:
        return own if text == as_text(own) else Frame(*ast.literal_eval(text))
    except (ValueError, SyntaxError) as error:  # Columns may be named by dates, for example.
        raise ValueError(
            f"{parts.label(path)} must be built on the saved x, whose columns and origins are "
            f"{text}, but has {as_text(own)}."
        ) from error


def without_origins(path: Path, own: Frame) -> Frame:
    """Versions 1 and 2 counted every point from 0."""
    return own._replace(origins=())
