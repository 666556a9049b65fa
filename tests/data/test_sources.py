"""Samplers, streams, resuming and skipping, alone and with packing, shards and workers."""

import dataclasses
import functools
import itertools
import threading
import time
import warnings

import equinox as eqx
import jax
import numpy as np
import pytest

from structops.data import Loader, collate


class Stream:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


def draw(i, rng):
    return int(i), int(rng.integers(2**62))


def length(i):
    return i * 7 % 5


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def test_the_order_for_a_seed_is_that_of_the_first_release():
    options = {"collate": list, "shuffle": True, "seed": 3}
    assert list(Loader(range(7), 3, **options).epoch(1)) == [[2, 0, 1], [3, 5, 6], [4]]
    packed = Loader(range(7), 3, capacity=5, lengths=length, **options)
    assert list(packed.epoch(1)) == [[2, 0, 3], [1, 5, 6], [4]]
    assert next(Loader(range(7), 1, transform=draw, **options).epoch(1)) == [
        (2, 1468283729450489181)
    ]


@pytest.mark.parametrize("source", ["shuffle", "sampler", "stream"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_shards_hold_the_epoch_and_resume_without_loading(source, packed, count):
    for size in range(20, 32):
        order = [i * i % size for i in range(size + 5)] if source == "sampler" else range(size)
        options = {"capacity": 9, "lengths": length} if packed else {}
        options |= {"shuffle": source == "shuffle", "collate": list}
        options |= {"sampler": lambda rng, order=order: iter(order)} if source == "sampler" else {}
        dataset, loaded = Stream(range(size)) if source == "stream" else range(size), []
        transform = lambda i, rng, loaded=loaded: loaded.append(i) or draw(i, rng)
        shares = []
        for index in range(count):
            loader = Loader(dataset, 4, transform=transform, shard=(index, count), **options)
            shares.append(whole := list(loader.epoch(2)))
            assert source == "stream" or len(loader) == len(whole)
            for start in (1, len(whole)):
                loaded.clear()
                assert list(loader.epoch(2, start=start)) == whole[start:]
                assert loaded == [i for i, _ in flat(whole[start:])]
            with pytest.raises(ValueError, match=f"start must be at most.* {len(whole)} batches"):
                list(loader.epoch(2, start=len(whole) + 1))
        batches = flat(zip(*shares, strict=True))
        indices = [i for i, _ in flat(batches)]
        assert (sorted(indices) if source == "shuffle" else indices) == list(order)
        assert len({u for _, u in flat(batches)}) == len(order)
        assert all(1 <= len(batch) <= 4 for batch in batches)
        assert not packed or all(sum(length(i) for i, _ in batch) <= 9 for batch in batches)


def test_a_stream_gives_the_batches_of_the_same_list():
    def outcome(dataset, *arguments, **options):
        try:
            return list(Loader(dataset, *arguments, collate=list, **options))
        except ValueError as error:
            return "equal shares" in str(error) or error

    for size, batch, count, drop in itertools.product(range(60), (1, 2, 5), (1, 3), (False, True)):
        options = {"shard": (size % count, count), "drop_last": drop}
        assert outcome(Stream(range(size)), batch, **options) == outcome(
            range(size), batch, **options
        )


def test_a_sampler_is_called_once_an_epoch_with_a_generator_of_its_own():
    calls = []

    def sampler(rng):
        calls.append(rng.integers(0, 50, 3 + 2 * len(calls)).tolist())
        return calls[-1]

    loader = Loader(range(50), 2, collate=list, sampler=sampler)
    assert len(loader) == 2
    assert [flat(loader), flat(loader)] == calls and calls[0] != calls[1][:3]
    assert len(loader) == 3
    for bad, error in [([50], ValueError), ([-1], ValueError), ([True], TypeError), (3, TypeError)]:
        with pytest.raises(error, match="sampler must return"):
            list(Loader(range(50), 2, sampler=lambda rng, bad=bad: bad))


def test_streams_that_are_endless_or_used_up():
    loader = Loader(itertools.count(), 2, collate=list)
    assert next(loader.epoch(0, start=2)) == [4, 5]
    with pytest.raises(RuntimeError, match="only once"):
        next(iter(loader))
    with pytest.raises(TypeError, match="length"):
        len(loader)
    assert len(Loader({1: 1, 2: 2, 3: 3}.values(), 2)) == 2


def test_pytorchs_iterable_dataset_is_a_stream():
    torch = pytest.importorskip("torch")

    class Sized(Stream, torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

    assert list(Loader(Sized(range(3)), 2, collate=list)) == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (Stream([]), {"shuffle": True}, ValueError, "shuffle.*stream"),
        (Stream([]), {"sampler": list}, ValueError, "sampler.*stream"),
        (Stream([]), {"capacity": 3, "lengths": [1]}, TypeError, "stream, lengths"),
        ([1], {"sampler": list, "shuffle": True}, ValueError, "shuffle.*sampler"),
        ([1], {"sampler": [0]}, TypeError, "sampler"),
        ([1], {"timeout": 1}, ValueError, "timeout needs workers"),
        ([1], {"timeout": 0, "workers": 1}, ValueError, "timeout must be positive"),
        ([1], {"timeout": "1", "workers": 1}, TypeError, "timeout"),
        ([1], {"on_error": "ignore"}, ValueError, "on_error"),
    ],
)
def test_what_has_no_meaning_raises_at_construction(dataset, options, error, message):
    with pytest.raises(error, match=message):
        Loader(dataset, 2, **options)


class Spoilt:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index in (1, 4, 5):
            raise (StopIteration if index == 1 else OSError)("spoilt")
        return index


def test_skipping():
    def load(batch_size, **options):
        with pytest.warns(UserWarning) as caught:
            batches = list(Loader(Spoilt(), batch_size, collate=list, on_error="skip", **options))
        for warning, index in zip(caught, (1, 4, 5), strict=True):
            assert f"index {index} " in str(warning.message) and "spoilt" in str(warning.message)
        return batches

    assert load(2) == [[0], [2, 3], [6, 7]]
    assert flat(load(3, capacity=9, lengths=length)) == [0, 2, 3, 6, 7]
    with pytest.raises(RuntimeError, match=r"(?s)StopIteration.*index 1"):
        Loader(Spoilt(), 2, capacity=9, lengths=length)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"\[4, 5\].*step behind"):
        list(Loader(Spoilt(), 2, on_error="skip", shard=(0, 2)))
    options = {"capacity": 3, "lengths": int, "collate": list}
    with pytest.raises(ValueError, match=r"(?s)capacity 3, got 4.*index 1"):
        list(Loader(Stream([1, 4, 2]), 2, **options))
    with pytest.warns(UserWarning, match="index 1 .*capacity 3"):
        assert list(Loader(Stream([1, 4, 2]), 2, on_error="skip", **options)) == [[1, 2]]


@pytest.mark.full(optimized=False)
def test_a_packed_stream_with_faults_does_not_depend_on_workers():
    class Tokens(eqx.Module):
        x: np.ndarray

    @dataclasses.dataclass
    class Sample:
        tokens: Tokens
        u: int

    lock = threading.Lock()  # The stream itself is never pickled.

    def read():
        with lock:
            yield from (Sample(Tokens(np.full((length(i), 2048), i)), i) for i in range(30))
        raise OSError("cut off")

    def transform(sample, rng):
        return Sample(sample.tokens, int(rng.integers(99)) // (sample.u % 7))

    def run(workers):
        options = {"capacity": 8, "lengths": lambda s: len(s.tokens.x), "on_error": "skip"}
        options |= {"collate": functools.partial(collate, ragged="x"), "transform": transform}
        batches = []
        with (
            Loader(read(), 3, workers=workers, **options) as loader,
            warnings.catch_warnings(record=True, action="always") as caught,
            pytest.raises(OSError, match=r"(?s)cut off.*index 30"),
        ):
            batches.extend(loader.epoch(0, start=1))
        assert len({jax.tree.structure(batch) for batch in batches}) == 1
        assert all(isinstance(b, Sample) and type(b.tokens) is Tokens for b in batches)
        leaves = [leaf.tolist() for leaf in jax.tree.leaves(batches)]
        return leaves, [str(warning.message) for warning in caught]

    alone = run(0)
    assert len(alone[1]) >= 3
    assert alone == run(2)


def test_a_timeout_names_the_sample():
    # Starting takes longer than the timeout, and doesn't count.
    hang = lambda i, rng: time.sleep(1000) if i == 9 else i
    options = {"transform": hang, "sampler": lambda rng: [2, 9, 4], "workers": 1, "timeout": 0.3}
    with (
        Loader(range(10), 3, **options) as loader,
        pytest.raises(TimeoutError, match=r"index 9 |9, 4"),
    ):
        list(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_closing_from_another_thread(workers, tmp_path):
    def wait(i, rng):
        (tmp_path / "entered").touch()
        while not (tmp_path / "closed").exists():
            time.sleep(0.01)
        return np.ones(2**15)

    def close():
        while not (tmp_path / "entered").exists():
            time.sleep(0.01)
        loader.close()
        (tmp_path / "closed").touch()

    loader, closer = (
        Loader(range(9), 1, transform=wait, workers=workers),
        threading.Thread(target=close),
    )
    closer.start()
    with pytest.raises(RuntimeError, match="Loader is closed"):
        list(loader)
    closer.join()


def test_what_is_used_up_is_refused():
    generator, order = (i for i in range(4)), iter(range(4))
    for loader in (
        Loader(Stream(iter(range(4))), 2),
        Loader(generator, 2),
        Loader(range(4), 2, sampler=lambda rng: order),
    ):
        assert len(list(iter(loader))) == 2
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"only once|used up"):
                list(iter(loader))
    with pytest.raises(RuntimeError, match="only once"):
        list(Loader(generator, 2))
