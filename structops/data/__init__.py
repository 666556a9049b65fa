"""Collating samples into batches, and loading them through shared memory."""

from structops.data._collating.collate import collate
from structops.data._collating.fields import Padded
from structops.data._loader import Loader

__all__ = ["Loader", "Padded", "collate"]
