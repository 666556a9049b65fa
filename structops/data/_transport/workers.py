"""Who makes the batches: worker processes, or the loop's own process.

Both take tasks with `submit`, which returns a function that waits for the batch, and learn of the
job's changes by `update`.
"""

import collections
import concurrent.futures
import contextlib
import functools
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from structops.data._errors import Failure
from structops.data._job import Batch, Job, Runner, Stage, Task, listed
from structops.data._transport.channel import Channel, close_all
from structops.data._transport.child import Assignment
from structops.data._transport.memory import map_block, private_block, shared_block
from structops.data._transport.pickling import Shipment, is_shipped, load_result, ship
from structops.data._transport.pool import Borrower, Changes, Pool
from structops.data._transport.sharing import Store

_IN_WORKER = "STRUCTOPS_LOADER_WORKER"
_JOB = "dataset, transform and collate"
# How long workers get to run their exit handlers before they are killed.
_GRACE_SECONDS = 1.0
# A longer gap between two checks means that the run was suspended, which is no timeout.
_LONGEST_GAP_SECONDS = 0.5


class InProcess:
    """Makes each batch when it is asked for, in a pool of private memory."""

    def __init__(self, job: Job) -> None:
        self._job, self._runner = job, Runner(job)
        self._memory = Pool(private_block), Borrower()
        self._lock = threading.RLock()
        self.usable = True

    def update(self, job: Job, salt: tuple[int, ...]) -> None:
        if job is not self._job:
            self._job, self._runner = job, Runner(job)

    def submit(self, task: Task) -> Callable[[], Batch]:
        return functools.partial(self._run, task)

    def _run(self, task: Task) -> Batch:
        with self._lock:
            # Another thread may call `stop` meanwhile.
            pool, borrower = self._memory
            pool.take_back(borrower.returned())
            batch = self._runner.run(task, pool.allocate, [0, 0])
            loans = pool.lend(batch.arrays)
            borrower.update(pool.end_batch())
            return Batch(borrower.borrow(loans), batch.rebuild, batch.skipped)

    def stop(self) -> None:
        self._memory = Pool(private_block), Borrower()


def _environment() -> dict[str, str]:
    """A worker's environment: no accelerator, one thread, and the loop's random number streams."""
    hidden = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    inherited = ("jax_default_prng_impl", "jax_threefry_partitionable", "jax_enable_x64")
    settings = jax.config.values
    return {
        "OMP_NUM_THREADS": "1",
        **{key: value for key, value in os.environ.items() if key != "JAX_DEFAULT_DEVICE"},
        **dict.fromkeys(hidden, ""),
        **{name.upper(): str(settings[name]) for name in inherited if name in settings},
        "JAX_PLATFORMS": "cpu",
        "JAX_PLATFORM_NAME": "cpu",
        _IN_WORKER: "1",
    }


class _Worker:
    """One process, the segments it has shared, and the batches it owes, oldest first."""

    def __init__(self, watched: bool) -> None:
        self.classes: list[type] = []
        memfd = hasattr(os, "memfd_create")
        block, progress_fd = shared_block(16, memfd) if watched else (np.zeros(16, np.uint8), None)
        self.progress = block.view(np.int64)
        progress_fds = [] if progress_fd is None else [progress_fd]
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self.borrower = Borrower()
        self.owed: collections.deque[tuple[Task, concurrent.futures.Future[Batch]]]
        self.owed = collections.deque()
        on_main_thread = threading.current_thread() is threading.main_thread()
        arguments = (theirs.fileno(), os.getpid(), on_main_thread, memfd, progress_fd)
        # Unlike multiprocessing's, this start never runs the main script again.
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; "
            f"sys.argv[:] = {list(map(str, sys.argv))!a}; "
            f"from structops.data._transport.child import main; main{arguments}"
        )
        # The worker inherits the mask, so Ctrl-C can't interrupt its imports.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *progress_fds],
                env=_environment(),
            )
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
            close_all(progress_fds)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def has_replied(self) -> bool:
        poll = select.poll()
        poll.register(self.channel, select.POLLIN)
        return bool(poll.poll(0))

    def lateness(self, timeout: float) -> TimeoutError:
        """The error for a worker that has kept the loop waiting."""
        stage, index = self.progress.tolist()
        doing = "was not responding"
        if self.owed:
            epoch, members, _ = self.owed[0][0]
            doing = "was collating" if stage == Stage.COLLATING else "had not begun"
            doing += f" the samples at indices {listed(members.indices)} (epoch {epoch})"
            if stage == Stage.LOADING:
                doing = f"was loading the sample at index {index} (epoch {epoch})"
        return TimeoutError(
            f"no batch came within the Loader's timeout of {timeout:g} s: its worker {doing}. "
            "The epoch is incomplete."
        )

    def death(self) -> RuntimeError:
        """The error for a worker that has ended, or is about to."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_GRACE_SECONDS)
        code = self.process.returncode
        if code is None:
            how = "closed its connection"
        elif code >= 0:
            how = f"exited with code {code}"
        else:
            how = f"was killed by {({s.value: s.name for s in signal.Signals}).get(-code, -code)}"
            if code == -signal.SIGKILL:
                how += ", perhaps because the machine ran out of memory"
        return RuntimeError(
            f"a Loader's worker (pid {self.process.pid}) died: it {how}. The epoch is incomplete. "
            "Run with workers=0 to debug the dataset in this process."
        )


@contextlib.contextmanager
def _pickling(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TypeError(
            f"with workers > 0, {what} must be picklable by cloudpickle, which says: {error}. "
            "Open files and connections on first use."
        ) from error


class Workers:
    """Worker processes that take tasks in turn. Any fault in the traffic stops them all.

    `salt` has the numbers that set their random draws apart from those of other workers.
    """

    def __init__(self, job: Job, salt: tuple[int, ...], count: int, timeout: float | None) -> None:
        if os.name != "posix":
            raise NotImplementedError("worker processes need Linux or macOS; pass workers=0")
        if _IN_WORKER in os.environ:
            raise RuntimeError(
                "a Loader's worker tried to start workers of its own. If a module runs a Loader "
                'when it is imported, put that code under `if __name__ == "__main__":`.'
            )
        self._pid = os.getpid()
        self._timeout = timeout
        self._workers: list[_Worker] = []
        self._stopped = False
        self._submitted = 0
        self._lock = threading.RLock()
        self._store, self._jobs = Store(), 0
        classes = self._ship(job)
        with self._traffic():
            for _ in range(count):
                self._workers.append(_Worker(watched=timeout is not None))
            self._hand_out(classes, salt)

    def update(self, job: Job, salt: tuple[int, ...]) -> None:
        """Send the job again, if anything in it has changed."""
        with self._lock:
            with _pickling(_JOB):
                if is_shipped(job, self._shipment, self._store):
                    return
            classes = self._ship(job)
            with self._traffic():
                self._hand_out(classes, salt)

    def _ship(self, job: Job) -> list[type]:
        """Keep the job as the workers will get it, and return its classes."""
        store = Store()
        try:
            with _pickling(_JOB):
                shipment, classes = ship(job, [], store, files=True, again=self._jobs > 0)
            self._shipment: Shipment = shipment
            self._store, store = store, self._store
        finally:
            store.close()
        return classes

    def _hand_out(self, classes: list[type], salt: tuple[int, ...]) -> None:
        self._jobs += 1
        for place, worker in enumerate(self._workers):
            worker.classes += classes
            order = Assignment(self._shipment, (*salt, self._jobs, place), len(self._workers))
            self._send(worker, pickle.dumps(order), self._store.fds)

    @property
    def usable(self) -> bool:
        """False once stopped, and in a forked copy of the process that started the workers."""
        return not self._stopped and self._pid == os.getpid()

    def submit(self, task: Task) -> Callable[[], Batch]:
        future: concurrent.futures.Future[Batch] = concurrent.futures.Future()
        indices, _, samples = task.members
        with self._lock, contextlib.closing(Store()) as store:
            self._check_usable()
            worker, shipment = self._workers[self._submitted % len(self._workers)], None
            if samples is not None:
                task = task._replace(members=task.members._replace(samples=None))
                with _pickling(f"the stream's samples at indices {listed(indices)}"):
                    shipment, classes = ship(samples, worker.classes, store, files=False)
                worker.classes += classes
            with self._traffic():
                self._submitted += 1
                message = pickle.dumps((task, shipment, worker.borrower.returned()))
                self._send(worker, message, store.fds)
                worker.owed.append((task, future))
        return functools.partial(self._wait, worker, future)

    def _wait(self, worker: _Worker, future: concurrent.futures.Future[Batch]) -> Batch:
        with self._traffic():
            self._check_alive()
            while not future.done():
                self._receive(worker)
        return future.result()

    @contextlib.contextmanager
    def _traffic(self) -> Iterator[None]:
        with self._lock:
            self._check_usable()
            try:
                yield
            except BaseException:
                # A message may be half sent or half read, after Ctrl-C too.
                self.stop(grace=0.0)
                raise

    def _check_usable(self) -> None:
        if not self.usable:
            raise RuntimeError("this epoch's workers have been stopped; start the epoch again")

    def _check_alive(self) -> None:
        self._check_usable()
        for worker in self._workers:
            if worker.process.poll() is not None:
                raise worker.death()

    def _watch(self, worker: _Worker) -> Callable[[], None]:
        """A check to repeat while waiting for `worker`. The timeout runs once that has started."""
        last, waited = time.monotonic(), 0.0

        def check() -> None:
            nonlocal last, waited
            self._check_alive()
            now = time.monotonic()
            if worker.progress[0] != Stage.STARTING:
                waited += min(now - last, _LONGEST_GAP_SECONDS)
            last = now
            if self._timeout is not None and waited > self._timeout and not worker.has_replied():
                raise worker.lateness(self._timeout) from None

        return check

    def _send(self, worker: _Worker, message: bytes, fds: Sequence[int]) -> None:
        watch = self._watch(worker)

        def stalled() -> None:
            nonlocal watch
            watch()
            # The worker may itself be stuck, sending to us.
            if worker.has_replied():
                self._receive(worker)
                watch = self._watch(worker)

        try:
            worker.channel.send(message, fds, stalled)
        except ConnectionError:
            self._check_usable()
            raise worker.death() from None

    def _receive(self, worker: _Worker) -> None:
        """Settle the oldest batch that `worker` owes. If nobody waits for it, its leases end."""
        try:
            message, fds = worker.channel.receive(stalled=self._watch(worker))
        except (EOFError, ConnectionError):
            self._check_usable()
            raise worker.death() from None
        try:
            sizes, dropped, result = pickle.loads(message)
            created = {key: map_block(fd, sizes[key]) for key, fd in zip(sizes, fds, strict=True)}
        finally:
            close_all(fds)
        worker.borrower.update(Changes(created, dropped))
        _, future = worker.owed.popleft()
        if isinstance(result, Failure):
            future.set_exception(result.rebuild(worker.classes))
        else:
            classes = worker.classes[: result.classes]
            rebuild = lambda arrays: load_result(result.frame, classes + arrays)
            future.set_result(Batch(worker.borrower.borrow(result.loans), rebuild, result.skipped))

    def stop(self, grace: float = _GRACE_SECONDS) -> None:
        """End the workers. Batches that are still in use keep their own segments."""
        if not self.usable:
            return
        self._stopped = True
        workers = list(self._workers)
        try:
            # This wakes any other thread that waits for a worker, and so frees the lock.
            for worker in workers:
                worker.channel.hang_up()
            with self._lock:
                self._workers = []
                self._store.close()
                for worker in workers:
                    worker.channel.close()
            deadline = time.monotonic() + grace
            for worker in workers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.wait()
                worker.owed.clear()
                worker.borrower = Borrower()
