"""The program that a worker process runs."""

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from structops.data._errors import Failure, explain
from structops.data._job import Batch, Runner, Stage, Task
from structops.data._randomness import Reseeder
from structops.data._transport.channel import MOST_DESCRIPTORS, Channel, close_all
from structops.data._transport.memory import Block, map_block, shared_block
from structops.data._transport.pickling import Shipment, dump_result, unship
from structops.data._transport.pool import Pool, Slot

_PR_SET_PDEATHSIG = 1


class Assignment(NamedTuple):
    """The job for the tasks that follow, what to mix into its seeds, and how many share it."""

    job: Shipment
    salt: tuple[int, ...]
    workers: int


class Parcel(NamedTuple):
    """A batch on its way: all but its arrays, pickled, and the arrays.

    `classes` is how many the worker knew of. The loop may have sent more since.
    """

    frame: bytes
    loans: list[Slot | np.ndarray]
    skipped: Sequence[str]
    classes: int


class Reply(NamedTuple):
    """The answer to one task. A descriptor travels with it for each segment in `created`."""

    created: dict[int, int]
    dropped: list[int]
    batch: Parcel | Failure


def main(
    fd: int, parent: int, from_main_thread: bool, memfd: bool, progress_fd: int | None
) -> None:
    """Receive jobs on the socket `fd`, and answer tasks in order, until the socket closes.

    The job's progress goes to the shared memory `progress_fd`, if there is any.
    """
    # Ctrl-C goes to the whole process group; the parent decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    _end_with(parent, from_main_thread)
    os.set_inheritable(fd, False)
    channel = Channel(socket.socket(fileno=fd))
    progress: Any = [Stage.STARTING, 0]
    if progress_fd is not None:
        progress = map_block(progress_fd, os.fstat(progress_fd).st_size).data.cast("q")
        os.close(progress_fd)
    with contextlib.closing(channel), contextlib.suppress(EOFError, ConnectionError):
        _Server(channel, memfd, progress).serve()


def _end_with(parent: int, from_main_thread: bool) -> None:
    """Make sure that this process ends with its parent, even in the middle of a sample."""
    # The kernel's signal needs no GIL, but it comes when the starting *thread* ends.
    if from_main_thread and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="structops-parent-watch", daemon=True).start()


class _Server:
    def __init__(self, channel: Channel, memfd: bool, progress: Any) -> None:
        self._channel = channel
        self._progress = progress
        self._memfd = memfd
        self._pool = Pool(self._create)
        self._fds: list[int] = []
        self._classes: list[type] = []
        # Later shipments would refer to the classes of one that failed, so its error is final.
        self._broken: Failure | None = None

    def _create(self, size: int) -> Block:
        if len(self._fds) == MOST_DESCRIPTORS:
            raise OSError("one reply can carry no more new segments")
        block, fd = shared_block(size, self._memfd)
        self._fds.append(fd)
        return block

    def serve(self) -> None:
        while True:
            message, fds = self._channel.receive()
            order = pickle.loads(message)
            if isinstance(order, Assignment):
                self._take(order, fds)
            else:
                self._answer(fds, *order)
            close_all(fds)
            self._progress[0] = Stage.WAITING

    def _take(self, order: Assignment, fds: list[int]) -> None:
        job, random = self._unship(order.job, fds, "the dataset, transform and collate")
        if not self._broken:
            self._runner, self._reseeder = Runner(job), Reseeder(order.salt, random)
            self._is_new, self._alone = True, order.workers == 1

    def _answer(
        self, fds: list[int], task: Task, shipment: Shipment | None, returned: list[int]
    ) -> None:
        self._pool.take_back(returned)
        batch: Parcel | Failure | None = self._broken
        if shipment is not None and batch is None:
            samples, _ = self._unship(shipment, fds, "the samples of a stream")
            batch = samples if isinstance(samples, Failure) else None
            task = task._replace(members=task.members._replace(samples=samples))
        batch = batch or self._run(task)
        created, dropped = self._pool.end_batch()
        reply = Reply({key: block.size for key, block in created.items()}, dropped, batch)
        self._channel.send(pickle.dumps(reply), self._fds)
        close_all(self._fds)

    def _unship(self, shipment: Shipment, fds: list[int], what: str) -> tuple[Any, list[Any]]:
        """The cargo or a failure, and the cargo's generators and keys."""
        if shipment.classes:
            # New classes may take imports, which count as starting and not against a timeout.
            self._progress[0] = Stage.STARTING
        try:
            cargo, classes, random = unship(shipment, self._classes, fds)
        except Exception as error:
            explain(error, f"While a worker was unpickling {what}.")
            failure = Failure.capture(error, [])
            self._broken = self._broken or (failure if shipment.classes else None)
            return failure, []
        finally:
            close_all(fds)
        self._classes += classes
        return cargo, random

    def _run(self, task: Task) -> Parcel | Failure:
        try:
            if jax.config.read("jax_enable_x64") != task.x64:
                jax.config.update("jax_enable_x64", task.x64)
            batch = self._runner.run(task, self._pool.allocate, self._progress)
            if self._is_new and self._reseeder.reseed():
                # A generator that was made on first use has drawn as in every other worker.
                del batch
                batch = self._runner.run(task, self._pool.allocate, self._progress)
            self._is_new = False
            if not self._alone:
                self._reseeder.check_keys()
            frame = self._dump(batch)
            return Parcel(frame, self._pool.lend(batch.arrays), batch.skipped, len(self._classes))
        except Exception as error:
            return Failure.capture(error, self._classes)

    def _dump(self, batch: Batch) -> bytes:
        # The tree is pickled, and not its structure: that may hold sentinels that can't be copied.
        try:
            return dump_result(batch.rebuild(batch.arrays), self._classes + batch.arrays)
        except Exception as error:
            explain(error, "While a worker was pickling the batch that collate returned.")
            raise
