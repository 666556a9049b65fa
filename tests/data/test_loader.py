"""The Loader's promises, without workers and with real ones on both kinds of shared memory."""

import functools
import gc
import importlib.util
import itertools
import os
import resource
import signal
import sys
import threading
import traceback
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from structops.data import Loader, collate
from tests.data.helpers import BATCH, BIG, SIZE, Holder, Rig, big, running, segment_of, segments

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    """No worker; one on memfd; two on POSIX shared memory. Each starts when first asked for."""
    made = {}

    def get(workers):
        if workers not in made:
            made[workers] = Rig(tmp_path_factory.mktemp("rig"), workers)
            with pytest.MonkeyPatch.context() as patch:
                if workers == 2:
                    patch.delattr(os, "memfd_create", raising=False)
                made[workers].pids()
        return made[workers]

    yield get
    for rig in made.values():
        rig.loader.close()


@pytest.fixture(params=[0, 1, 2], ids=["in-process", "memfd", "posix"])
def rig(request, rigs):
    return rigs(request.param)


@pytest.fixture(params=[1, 2], ids=["memfd", "posix"])
def remote(request, rigs):
    return rigs(request.param)


def expected(step):
    return np.stack([big(i) for i in range(step * BATCH, (step + 1) * BATCH)])


def check_kept(batches):
    assert len(batches) == SIZE // BATCH
    for step, batch in enumerate(batches):
        assert_array_equal(batch, expected(step))


def test_batches_come_in_order_as_jax_arrays(rig):
    def sample(i):
        return {"x": big(i), "r": np.full((i % 3, 3), i), "e": np.zeros((0, 3)), "s": str(i)}

    batches = list(rig(sample, functools.partial(collate, ragged="r")))
    check_kept([batch["x"] for batch in batches])
    for step, batch in enumerate(batches):
        members = range(step * BATCH, (step + 1) * BATCH)
        assert batch.pop("s") == list(map(str, members))
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch))
        assert batch["e"].shape == (BATCH, 0, 3)
        assert_array_equal(batch["r"].values, np.concatenate([sample(i)["r"] for i in members]))


@linux
def test_jax_adopts_the_memory_that_collate_wrote(rig, cpu_only):
    def witness(samples, out):
        batch = collate(samples, out=out)
        names = [name for span, name in segments().items() if batch.ctypes.data in span]
        return batch, names, batch.ctypes.data

    batch, names, address = next(rig(big, witness))
    if rig.workers:
        assert names == [segment_of(batch)]
        assert names[0].startswith("/memfd" if rig.workers == 1 else "/dev/shm")
        assert "(deleted)" in names[0]
    else:
        assert batch.unsafe_buffer_pointer() == address


@jax.jit
def slowly(x):
    return x + jax.lax.fori_loop(0, 2_000_000, lambda _, s: jnp.sin(s), x[0, 0]) * 0


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, np.asarray, lambda x: np.asarray(x)[:, ::-1], jnp.array, slowly],
    ids=["batch", "numpy", "view", "async-copy", "pending"],
)
def test_what_is_kept_never_changes(rig, keep):
    epoch = rig(big)
    kept = keep(next(epoch))
    assert sum(1 for _ in epoch) > 50
    assert_array_equal(kept, expected(0))


def test_batches_are_freed(rig):
    epoch = rig(lambda i: (big(i), Holder(big(i))), functools.partial(collate, ragged=0))
    references = [weakref.ref(leaf) for batch in epoch for leaf in jax.tree.leaves(batch)]
    assert sum(reference() is not None for reference in references) == 0


def test_donating_a_batch(rig):
    step = jax.jit(lambda x: x * 1, donate_argnums=0)
    check_kept([step(batch) for batch in rig(big)])


def reusing_one_buffer():
    state = []

    def custom(samples, out):
        if not state:
            state.append(out((BATCH, BIG), np.float32))
        return np.stack(samples, out=state[0])

    return custom


@pytest.mark.parametrize(
    "custom",
    [
        lambda samples, out: np.stack(samples),
        lambda samples, out: collate(samples[::-1], out=out)[::-1],
        lambda samples, out: collate(samples * 2, out=out)[BATCH:],
        lambda samples, out: collate(samples * 2, out=out)[:BATCH],
        lambda samples, out: jnp.asarray(collate(samples, out=out)),
        lambda samples, out: np.stack(samples).astype(">f8"),
        reusing_one_buffer(),
    ],
    ids=["ignores-out", "reversed", "tail", "head", "jax", "big-endian", "reused"],
)
def test_a_collate_may_return_views_and_foreign_arrays(rig, custom):
    check_kept(list(rig(big, custom)))


def test_one_array_as_two_leaves(rig):
    check_kept([pair[1] for pair in rig(big, lambda s, out: [collate(s, out=out)] * 2)])
    check_kept([pair[0] for pair in rig(big, lambda s, out: [collate(s, out=out)] * 2)])


def test_a_batch_does_not_alias_the_dataset():
    data = np.zeros((64, BIG), np.float32)
    batches = list(Loader(range(64), 8, collate=lambda i: (data[i[0] : i[-1]], data[i[0], 12:])))
    jax.block_until_ready(batches)
    data[:] = 1
    assert not any(np.any(np.asarray(leaf)) for leaf in jax.tree.leaves(batches))


@linux
def test_segments_are_reused_while_small_leaves_are_kept(remote, cpu_only):
    addresses, labels = set(), []
    for batch in remote(lambda i: {"x": np.tile(big(i), 8), "mask": big(i), "y": i}):
        addresses.add(batch["x"].unsafe_buffer_pointer())
        labels.append((batch["y"], batch["mask"]))
    assert len(addresses) <= 8 * remote.workers
    assert_array_equal(np.concatenate([y for y, _ in labels]), np.arange(SIZE))
    check_kept([mask for _, mask in labels])


@linux
def test_keeping_everything_takes_no_descriptors(remote):
    processes = [psutil.Process(pid) for pid in (os.getpid(), *remote.pids())]
    before = sum(p.num_fds() for p in processes)
    kept = list(remote(lambda i: [big(i)] * (40 if i < BATCH else 10)))
    assert sum(p.num_fds() for p in processes) <= before + 10
    check_kept([batch[-1] for batch in kept])
    assert segment_of(kept[-1][-1]) is None
    del kept
    gc.collect()
    for _ in range(2):
        assert sum(1 for _ in remote(lambda i: i)) == SIZE // BATCH
    assert [segments(p.pid) for p in processes[1:]] == [{}] * remote.workers


@linux
def test_without_shared_memory_batches_still_arrive(remote):
    pids = remote.pids()
    limits = resource.prlimit(pids[0], resource.RLIMIT_FSIZE)
    try:
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        batches = list(itertools.islice(remote(lambda i: np.tile(big(i), 64)), 4))
    finally:
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    for step, batch in enumerate(batches):
        assert segment_of(batch) is None
        assert_array_equal(batch, np.tile(expected(step), 64))


def test_epochs_may_be_abandoned_and_interleaved(rig):
    next(rig(big))
    pairs = list(zip(rig.loader.epoch(0), rig.loader.epoch(1), strict=True))
    check_kept([a for a, _ in pairs])
    check_kept([b for _, b in pairs])


def test_types(rig):
    def sample(i):
        return np.float32(i) if i % 2 == 0 else np.float64(i + 0.1), i if i % 2 == 0 else i + 0.5

    want = [0, 1.1, 2, 3.1], [0, 1.5, 2, 3.5]
    assert_array_equal(next(rig(sample)), np.float32(want), strict=True)
    with jax.enable_x64(True):
        assert_array_equal(next(rig(sample)), np.float64(want), strict=True)
        epoch = rig(lambda i: 2**40 + 5)
        assert next(epoch).tolist() == [2**40 + 5] * BATCH
    assert next(epoch).tolist() == [2**40 + 5] * BATCH
    for value, shown in [(2**40 + 5, "1099511627781"), (1e300, r"1e\+300")]:
        with pytest.raises(OverflowError, match=f"'meta.id'.*{shown}"):
            next(rig(lambda i, value=value: {"a": 1, "meta": {"id": value}}))


class Stubborn(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("spoilt"),
        lambda: KeyError("spoilt"),
        lambda: IndexError("spoilt"),
        lambda: FileNotFoundError(2, "spoilt"),
        lambda: StopIteration("spoilt"),
        lambda: Stubborn(3, "spoilt"),
        lambda: ValueError("spoilt", threading.Lock()),
    ],
)
def test_an_exception_arrives_in_turn_with_its_index_and_traceback(rig, make):
    def read_the_sample(i):
        if i == 13:
            raise make()
        return i

    seen, original = [], make()
    with pytest.raises(Exception, match=r"spoilt|StopIteration") as caught:
        for batch in rig(read_the_sample):
            seen += batch.tolist()
    assert seen == list(range(12))
    shown = "".join(traceback.format_exception(caught.value))
    assert all(text in shown for text in ("spoilt", "index 13", "in read_the_sample"))
    assert "generator raised" not in shown
    if type(original) in (KeyError, IndexError, FileNotFoundError) or original.args == ("spoilt",):
        assert type(caught.value) is (
            RuntimeError if isinstance(original, StopIteration) else type(original)
        )


def test_a_collate_error_gives_the_index_in_the_dataset(rig):
    with pytest.raises(ValueError, match=r"(?s)'m.x'.*\(3,\).*\(2,\).*index 14"):
        list(rig(lambda i: {"m": {"x": np.ones(3 if i == 14 else 2)}}))


def test_a_batch_that_cannot_be_pickled(remote):
    with pytest.raises(TypeError, match="pickling the batch"):
        next(remote(big, lambda samples, out: (collate(samples, out=out), threading.Lock())))


def test_a_dataset_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="picklable"):
        list(Loader([threading.Lock()], 1, workers=1))


def test_a_worker_sees_no_accelerator(remote):
    def look(i):
        return jax.config.jax_platforms, os.environ["CUDA_VISIBLE_DEVICES"]

    assert next(remote(look)) == (["cpu"] * BATCH, [""] * BATCH)


@pytest.mark.full(optimized=False)
def test_draws_depend_on_sample_and_epoch_but_not_on_workers():
    def draws(workers):
        transform = lambda i, rng: {"i": i, "u": rng.integers(2**31), "x": np.ones(i)}
        options = {"capacity": 30, "lengths": range(12), "shuffle": True, "seed": 5}
        ragged = functools.partial(collate, ragged="x")
        with Loader(
            range(12), 5, collate=ragged, transform=transform, workers=workers, **options
        ) as loader:
            batches = [*loader, *loader]
        return [
            (b["i"].tolist()[k], b["u"].tolist()[k]) for b in batches for k in range(len(b["x"]))
        ]

    alone = draws(0)
    assert len(alone) == len({u for _, u in alone}) == 24
    assert alone == draws(1) == draws(2)


def test_pytree_classes_that_cannot_be_imported():
    class Scale(eqx.Module):
        weight: np.ndarray
        unit: str = eqx.field(static=True)

        def __init__(self, weight):
            self.weight, self.unit = np.float32(weight), "m"

    class Twice(Scale):
        def __call__(self, x):
            return 2 * self.weight * x

    class Sample(eqx.Module):
        x: np.ndarray = eqx.field(converter=np.asarray)
        scale: Scale
        tag: str = eqx.field(static=True, default="t")

    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, content):
            self.content = content

        def tree_flatten(self):
            return [self.content], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    model = Twice(3)

    def transform(i, rng):
        return Box(Sample(jax.jit(lambda m, x: m(x))(model, i), Twice(i)))

    with Loader(range(2), 2, transform=transform, workers=1) as loader:
        (box,) = loader
    assert (type(box), type(box.content), type(box.content.scale)) == (Box, Sample, Twice)
    assert [leaf.tolist() for leaf in jax.tree.leaves(box)] == [[0, 6], [0, 1]]
    assert (box.content.tag, box.content.scale.unit) == ("t", "m")


def test_a_killed_worker_is_an_error_and_the_next_epoch_starts_anew(rigs):
    rig = rigs(1)
    (pid,) = rig.pids()
    worker, seen = psutil.Process(pid), []
    with pytest.raises(RuntimeError, match=f"pid {pid}.*SIGKILL"):
        for batch in rig(lambda i: os.kill(pid, signal.SIGKILL) if i == 21 else big(i)):
            seen.append(batch)
    assert not running(worker)
    check_kept(list(rig(big)))
    for step, batch in enumerate(seen):
        assert_array_equal(batch, expected(step))


@pytest.mark.full(optimized=False)
def test_a_module_loaded_from_a_file_and_messages_larger_than_the_socket(tmp_path, monkeypatch):
    path = tmp_path / "plugin.py"
    path.write_text("def echo(samples):\n    return b'ab' * 10**6, sum(samples)\n")
    spec = importlib.util.spec_from_file_location("not_on_the_path", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    with Loader(range(400_000), 100_000, collate=module.echo, workers=1) as loader:
        assert sum(total for _, total in loader) == sum(range(400_000))


@pytest.mark.full(optimized=False)
def test_a_module_that_runs_a_loader_on_import(tmp_path, monkeypatch):
    (tmp_path / "unguarded.py").write_text(
        "from structops.data import Loader\n"
        "def same(sample, rng):\n    return sample\n"
        "list(Loader(range(2), 2, transform=same, workers=1))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="__main__"):
        importlib.import_module("unguarded")
