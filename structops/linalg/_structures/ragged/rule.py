"""The block-diagonal matrix of a ragged kernel, segment by segment."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from structops._core.arrays import TooLargeError
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import LARGEST_PART, Made, Plan, Rule, Spectrum, of_type
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.verdicts import divisor_status, root_status
from structops.linalg._structures.ragged.factor import SegmentFactor, check_longest
from structops.linalg._structures.ragged.functions import (
    SegmentCholesky,
    SegmentRoot,
    segment_spectra,
)
from structops.linalg._structures.ragged.joined import JoinedFactor, as_blocks
from structops.linalg._structures.roots import StructuredRoot
from structops.operators._ragged.function import Blocks
from structops.ragged._segments import longest


def _factor(view: View, plan: Plan) -> Factor | None:
    blocks = as_blocks(view)
    if blocks is None:
        return None
    return JoinedFactor(SegmentFactor(blocks, plan), plan.needs_positive(blocks))


def _report(segments: Int[Array, " segments"], spare: Int[Array, ""], plan: Plan) -> Report:
    return Report.exact(jnp.maximum(jnp.max(segments, initial=0), spare), plan.dtype)


def _root(view: View, plan: Plan) -> Made | None:
    blocks = as_blocks(view)
    if blocks is None or longest(blocks.rows) > LARGEST_PART:
        return None
    root = SegmentRoot(blocks)
    report = _report(root.each_status(), root_status(blocks.spare_diagonal, 1), plan)
    return root if view.is_bare else StructuredRoot(view.op, root), report


def _cholesky(view: View, plan: Plan) -> Made | None:
    if (blocks := as_blocks(view)) is None:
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
    blocks = as_blocks(view)
    if blocks is None or longest(blocks.rows) > plan.max_rows:
        return None
    check_vectors(blocks, plan)
    values, vectors, status = segment_spectra(blocks)
    spare = first_failure((non_finite(blocks.spare_diagonal), Status.NON_FINITE))
    return Spectrum(values.astype(plan.dtype), vectors, _report(status, spare, plan))


RULE = Rule(of_type(Blocks), _factor, root=_root, cholesky=_cholesky, spectrum=_spectrum)
