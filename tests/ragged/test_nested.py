"""Two levels of raggedness, against Python's lists."""

import functools
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import structops as so
from structops.data import Loader, collate
from structops.ragged import Nested, Ragged

LISTS = [[[1, 2], [], [3]], [], [[4, 5, 6]]]
BOUNDS = {"capacity": (12, 40), "num_segments": 5, "max_length": (3, 4)}


def random_lists(rng, count=4, element=()):
    sentence = lambda: rng.normal(size=(rng.integers(4), *element)).astype(np.float32)
    return [[sentence() for _ in range(rng.integers(i == 0, 4))] for i in range(count)]


def plain(lists):
    lists = lists.to_list() if isinstance(lists, Nested) else lists
    return [[np.asarray(sentence).tolist() for sentence in doc] for doc in lists]


@pytest.mark.parametrize("bounds", [{}, BOUNDS, {"capacity": 40, "max_length": 4}])
@pytest.mark.parametrize("element", [(), (2,)])
def test_lists_come_back_and_collate_builds_the_same(rng, bounds, element):
    for _ in range(5):
        lists = random_lists(rng, element=element)
        docs = Nested.from_list(lists, **bounds)
        dirty = lambda shape, dtype: np.full(shape, 77, dtype)
        collated = collate(lists, nested="", out=dirty, **bounds)
        assert plain(docs) == plain(collated) == plain(iter(docs)) == plain(lists)
        assert jax.tree.structure(docs) == jax.tree.structure(collated)
        jax.tree.map(functools.partial(assert_array_equal, strict=True), docs, collated)
        assert plain(docs[::-2]) == plain(collated[[3, 1]]) == plain(lists[::-2])
        assert plain(pickle.loads(pickle.dumps(collated))) == plain(lists)


def test_one_compilation_pools_both_levels_and_ignores_spare_slots(rng):
    traces = []

    @jax.jit
    @jax.value_and_grad
    def loss(w, docs):
        traces.append(None)
        scaled = docs.map(lambda x: w * x)
        by_sentence = scaled.group(so.ragged.sum(scaled.inner) ** 2)
        return so.ragged.mean(by_sentence).sum() + so.ragged.mean(scaled.flatten()).sum()

    for count in (4, 1, 3):
        lists = random_lists(rng, count)
        docs = Nested.from_list(lists, **BOUNDS)
        values = jnp.where(docs.inner.slot_mask, docs.inner.values, jnp.nan)
        docs = eqx.tree_at(lambda d: d.inner.values, docs, values)
        a = sum(np.mean([s.sum() ** 2 for s in doc]) for doc in lists if doc)
        b = sum(np.concatenate(doc).mean() for doc in lists if sum(map(len, doc)))
        assert_allclose(loss(2.0, docs), (4 * a + 2 * b, 4 * a + b), rtol=1e-5)
    assert len(traces) == 1


def test_regrouping_with_traced_lengths_under_vmap():
    inner = Ragged.from_list([[1, 2], [3], [4, 5]], num_segments=4, capacity=7)

    def build(lengths):
        docs = Nested(inner, lengths, max_length=3)
        return docs.group(docs.inner[:, :1]).to_padded(-1), so.ragged.sum(docs.flatten())

    padded, sums = jax.jit(jax.vmap(build))(jnp.array([[1, 2], [3, 0]]))
    assert padded[..., 0].tolist() == [[[1, -1, -1], [3, 4, -1]], [[1, 3, 4], [-1, -1, -1]]]
    assert sums.tolist() == [[3, 12], [15, 0]]
    with pytest.raises(ValueError, match=r"belongs to no sample .* got 2 at index 2"):
        Nested(inner, [1, 1])
    total = so.unchecked(lambda n: so.ragged.sum(Nested(inner.astype(float), n).flatten()))
    assert np.isnan(jax.jit(total)(jnp.array([1, 1]))).all()


def test_samples_as_people_hold_them():
    pd = pytest.importorskip("pandas")
    column = pd.Series([np.array([1, 2]), np.array([3])])
    samples = [column, column.to_numpy(), ((1, 2), (3,)), Ragged.from_list([[1, 2], [3]])]
    for some in (samples, samples[:1], samples[1:2], samples[3:]):
        expected = [[[1, 2], [3]]] * len(some)
        assert plain(Nested.from_list(some)) == plain(collate(some, nested="")) == expected
    grids = [np.ones((2, 3), int), np.ones((1, 1), int)]
    assert plain(Nested.from_list(grids)) == plain(collate(grids, nested="")) == plain(grids)
    images = [[np.ones((2, 3)), np.ones((1, 2))], [np.ones((3, 1))]]
    assert plain(collate(images, nested="", ragged_axes=2, **BOUNDS | {"max_length": 6})) == plain(
        images
    )
    assert plain(Nested.from_list([[], []], **BOUNDS)) == [[], []] and not Nested.from_list([])
    none = collate([np.zeros((0, 0, 3), np.int8)], nested="", **BOUNDS)
    assert (none.inner.values.shape, none.dtype, plain(none)) == ((40, 3), np.int8, [[]])


def test_a_name_covers_the_fields_below_and_others_take_the_outer_bounds():
    sample = lambda doc: {
        "d": {"ids": doc, "words": [["a"] * len(s) for s in doc]},
        "y": [0] * len(doc),
    }
    batch = collate(map(sample, LISTS), nested="d", ragged="y", **BOUNDS)
    assert plain(batch["d"]["ids"]) == LISTS and batch["d"]["words"][2] == [["a"] * 3]
    assert_array_equal(batch["y"].segment_ids, batch["d"]["ids"].outer.segment_ids)


def test_printing_and_saving():
    docs, file = Nested.from_list(LISTS, **BOUNDS), io.BytesIO()
    assert repr(docs) == (
        "Nested(int32[], lengths=[[2, 0, 1], [], [3]], capacity=(12, 40), num_segments=5, "
        "max_length=(3, 4))"
    )
    assert "<traced>" in str(jax.eval_shape(lambda d: {repr(d): 0}, docs))
    assert "inner=" in repr(jax.eval_shape(lambda: docs))
    so.save(file, docs)
    load = lambda **bounds: so.load(
        io.BytesIO(file.getvalue()), Nested.from_list([[[0]]], **bounds)
    )
    assert plain(load(**BOUNDS)) == LISTS
    with pytest.raises(ValueError, match="max_length of at least 3"):
        load(**BOUNDS | {"max_length": (1, 4)})


DOCS = functools.partial(Nested.from_list, LISTS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DOCS(capacity=(3, 9)), "`capacity` is 3, too small for 4 inner segments"),
        (lambda: DOCS(capacity=(9, 5)), "`capacity` is 5, too small for 6 elements"),
        (lambda: DOCS(max_length=(2, None)), "`max_length` is 2, too small for 3 inner"),
        (lambda: DOCS(max_length=(3, 2)), "`max_length` is 2, too small for a segment"),
        (lambda: DOCS(num_segments=2), "`num_segments` is 2, too small for 3 samples"),
        (lambda: DOCS(capacity=(9, 9, 9)), "a number or a pair"),
        (lambda: DOCS().group(np.ones(3)), r"each of the 4 segments .* got shape \(3,\)"),
        (lambda: DOCS()[0, 1], r"docs\[i\]\[j\]"),
        (lambda: DOCS().map(jnp.add, Nested(DOCS().inner, [2, 1, 1])), "same layout"),
        (lambda: Nested.from_list([[[1]], [[2], 3]]), "item 1 of sample 1 is a scalar"),
        (lambda: Nested.from_list([[[1]], "text"]), "Sample 1 of `lists` must be a list"),
        (lambda: collate(LISTS, nested="", capacity=(3, 9)), "has 4 inner segments"),
        (lambda: collate(LISTS, nested="", max_length=(3, 2)), "3 in item 0 of sample 2"),
        (lambda: collate([[[1]], None], nested=""), "of sample 1: .* got NoneType"),
        (lambda: Loader(LISTS, 2, capacity=(4, 9), lengths=len), "must give a pair"),
        (lambda: Loader(LISTS, 2, capacity=(4, 9), lengths=[(1, 10)] * 3), "capacity 9"),
        (lambda: list(Loader(iter(LISTS), 2, capacity=(4, 9), lengths=len)), "must be a pair"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        Ragged.from_list,
        so.ragged.sum,
        lambda lists: so.ragged.sum(Nested.from_list(lists)),
        lambda lists: Ragged.from_lengths(lists, [1, 1]),
        lambda lists: Ragged.from_padded(lists, [1, 1]),
        lambda lists: jax.jit(Ragged.from_list)(lists),
        lambda lists: so.Kernel(so.kernels.RBF(), lists),
        collate,
        lambda lists: collate([lists[0], lists[0][::-1]]),
        functools.partial(collate, ragged=""),
        functools.partial(collate, pad=""),
        lambda lists: collate([doc[:1] for doc in lists], ragged=""),
        lambda lists: collate([np.array(lists[0], object)], ragged=""),
    ],
)
@pytest.mark.parametrize("convert", [list, np.array])
def test_lists_of_lists_elsewhere_name_nested(call, convert):
    lists = [[convert([1.0, 2.0]), convert([3.0])], [convert([4.0])]]
    with pytest.raises((TypeError, ValueError), match=r"so\.ragged\.Nested"):
        call(lists)


def sizes(sample):
    return len(sample["x"]), sum(map(len, sample["x"]))


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": (6, 10), "lengths": sizes, "shuffle": True},
        {"capacity": {"x": (6, 10)}, "lengths": {"x": sizes}, "stream": True},
        {"capacity": 16, "lengths": lambda sample: sizes(sample)[1]},
        pytest.param(
            {"capacity": (6, 10), "lengths": sizes, "workers": 1},
            marks=pytest.mark.full(optimized=False),
        ),
    ],
)
def test_packed_batches_have_one_shape_and_each_sample_once(rng, options):
    lists, options = random_lists(rng, 30, element=(1024,)), dict(options)  # Over 32 KiB a batch.
    dataset = [{"x": doc, "i": i} for i, doc in enumerate(lists)]
    dataset = iter(dataset) if options.pop("stream", False) else dataset
    with Loader(dataset, 4, collate=functools.partial(collate, nested="x"), **options) as loader:
        batches = list(loader)
    forms = {(jax.tree.structure(b), *(x.shape for x in jax.tree.leaves(b))) for b in batches}
    assert len(forms) == 1 and isinstance(batches[0]["x"].inner.values, jax.Array)
    seen = [pair for b in batches for pair in zip(b["i"].tolist(), plain(b["x"]), strict=False)]
    assert sorted(seen) == list(enumerate(plain(lists)))


def test_the_loader_names_the_sample_at_fault():
    dataset = [[[1]], [[1]], [[1], [2]], [[1], [1, 2, 3]]]
    with pytest.raises(ValueError, match=r"item 1 of sample 1(.|\n)*has index 3 in the dataset"):
        list(Loader(dataset, 2, collate=functools.partial(collate, nested="", max_length=2)))
