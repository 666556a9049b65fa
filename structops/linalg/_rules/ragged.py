"""The block-diagonal matrix of a ragged kernel, segment by segment."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from structops._core.arrays import TooLargeError
from structops.linalg._factors.direct import divisor_status
from structops.linalg._markov.segments import FilteredSegments
from structops.linalg._plan import Plan
from structops.linalg._report import Report, Status, first_failure, non_finite
from structops.linalg._routing import general
from structops.linalg._routing.dispatch import Made, Rule
from structops.linalg._routing.view import View
from structops.linalg._rules import markov
from structops.linalg._segments.factor import RaggedFactor, SegmentFactor, check_longest
from structops.linalg._segments.spectra import SegmentCholesky, SegmentRoot, segment_spectra
from structops.linalg._spectral.root import StructuredRoot
from structops.linalg._spectral.symmetric import Spectrum, root_status
from structops.operators._base import symmetry, with_symmetry
from structops.operators._composites.scaled import diagonal_values
from structops.operators._ragged.function import Blocks
from structops.ragged._segments import longest


def _blocks(view: View) -> Blocks | None:
    """The whole matrix as square blocks, with its scale and its diagonal taken in."""
    blocks = view.core
    if blocks.columns is not None:
        return None
    blocks = blocks if view.is_bare else blocks.scaled(view.scale)
    blocks = blocks if view.diagonal is None else blocks.shifted(diagonal_values(view.diagonal))
    return with_symmetry(blocks, symmetry(view.op))


def _factor(view: View, plan: Plan) -> RaggedFactor | None:
    """This serves a ragged kernel itself too, so it must not decline bare square blocks."""
    blocks = _blocks(view)
    if blocks is None:
        return None
    if markov.serves_segments(blocks, plan):
        return FilteredSegments(blocks, plan)  # type: ignore[arg-type]
    return SegmentFactor(blocks, plan)


def _report(segments: Int[Array, " segments"], spare: Int[Array, ""], plan: Plan) -> Report:
    return Report.exact(jnp.maximum(jnp.max(segments, initial=0), spare), plan.dtype)


def _root(view: View, plan: Plan) -> Made | None:
    blocks = _blocks(view)
    if blocks is None or longest(blocks.rows) > general.LARGEST_PART:
        return None
    root = SegmentRoot(blocks)
    report = _report(root.each_status(), root_status(blocks.spare_diagonal, 1), plan)
    return root if view.is_bare else StructuredRoot(view.op, root), report


def _cholesky(view: View, plan: Plan) -> Made | None:
    if (blocks := _blocks(view)) is None:
        return None
    check_longest(blocks, plan)
    lower, spare = SegmentCholesky(blocks), blocks.spare_diagonal + blocks.rows.slot_mask
    return lower, _report(lower.each_status(), divisor_status(spare, positive=True), plan)


def check_vectors(blocks: Blocks, plan: Plan) -> None:
    """Refuse blocks whose eigenvectors are too large to keep."""
    if excess := plan.excess(blocks, (len(blocks), longest(blocks.rows))):
        raise TooLargeError(
            f"The eigenvectors of every segment are refused: {excess}. Lower max_length, pass a "
            "larger max_bytes=, or pass so.block_diag(op) or op[i] with a small k=."
        )


def _spectrum(view: View, plan: Plan) -> Spectrum | None:
    blocks = _blocks(view)
    if blocks is None or longest(blocks.rows) > plan.max_rows:
        return None
    check_vectors(blocks, plan)
    values, vectors, status = segment_spectra(blocks)
    spare = first_failure((non_finite(blocks.spare_diagonal), Status.NON_FINITE))
    return Spectrum(values.astype(plan.dtype), vectors, _report(status, spare, plan), as_array=True)


RULE = Rule(_factor, root=_root, cholesky=_cholesky, spectrum=_spectrum)
