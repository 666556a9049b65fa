"""Plates over segments, against enumeration in Python's loops and against the padded form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import structops as so
from structops import stochastic as st
from structops.stochastic._trace.segments.places import of_scan
from tests.stochastic.helpers import (
    KEY,
    THETA,
    assert_unbiased,
    derivatives,
    differences,
    estimates,
    jit,
)
from tests.stochastic.segment_models import (
    DOCS,
    Padded,
    Segments,
    batch,
    chain,
    chain_mixture,
    coupled,
    drawn_mask,
    mixture,
    repeated,
    runs,
    walk,
)

pytestmark = pytest.mark.usefixtures("quick_compile")
slow = pytest.mark.full(optimized=False)
SHORT = [[0.5, -1.0], [], [1.5]]
LISTS = [[[1.0, 2.0], [3.0]], [[4.0], [5.0]]]
T = THETA.astype(np.float32)


def case(*values):
    return pytest.param(*values, marks=slow)


def expected(model, docs):
    return differences(lambda t: sum(r.probability * r.cost for r in runs(model, t, docs)))


def summed(model, docs):
    likelihood = lambda t: sum(r.probability * np.exp(-r.cost) for r in runs(model, t, docs))
    return differences(lambda t: -np.log(likelihood(t)))


def over(r, model, **options):
    return lambda t: model(Segments(r), t, **options)


def close(found, exact, tolerance=2e-5):
    np.testing.assert_allclose(found, exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("model", "packed"), [(mixture, False), case(chain_mixture, True), case(repeated, False)]
)
def test_marginal_to_the_second_order(model, packed):
    close(derivatives(st.marginal(over(batch(SHORT, packed), model))), summed(model, SHORT))


@pytest.mark.parametrize("packed", [False, case(True)])
def test_a_summed_site_may_mask_the_segments_of_a_scan(packed):
    loss = st.marginal(over(batch(SHORT, packed), drawn_mask))
    close(np.append(*jit(jax.value_and_grad(loss))(T)), summed(drawn_mask, SHORT)[:3])


@pytest.mark.parametrize(("capacity", "longest"), [(23, 5), (200, 3)])
def test_the_lanes_hold_each_element_once(capacity, longest):
    rng, deal = np.random.default_rng(0), jit(of_scan)
    for choices in [range(longest + 1), [0, longest], [1, longest - 1, longest]] * 10:
        lengths = rng.choice(choices, 300)
        docs = [np.zeros(n) for n in lengths[lengths.cumsum() <= capacity]]
        r = so.Ragged.from_list(docs, capacity=capacity, num_segments=300, max_length=longest)
        places = jax.device_get(deal(r, r.segment_mask))
        slots = list(range(sum(map(len, docs))))
        assert sorted(places.slots[places.live]) == slots
        assert places.slots.ravel()[places.lanes.places[slots]].tolist() == slots


@slow
def test_one_compilation_serves_all_batches():
    traces = []

    @st.marginal
    def loss(t, r):
        traces.append(r)
        chain(Segments(r), t)

    step = jit(jax.value_and_grad(loss))
    for docs in (DOCS, [[], [1.0, 2.0, 0.0, -1.0], [0.3, 0.1]], [[], []], [], [[0.4]] * 6):
        close(np.append(*step(T, batch(docs, packed=True))), summed(chain, docs)[:3])
    assert len(traces) == 1


@slow
@pytest.mark.parametrize("model", [mixture, chain])
def test_enumeration_is_exact(model):
    options = dict.fromkeys(
        ["outer", "inner"] if model is mixture else ["estimator"], st.Enumerate()
    )
    loss = st.expectation(over(batch(SHORT, True), model, **options))
    found = jit(lambda t: jax.value_and_grad(loss)(t, key=KEY))(T)
    close(np.append(*found), expected(model, SHORT)[:3])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        case(coupled, {"outer": st.Score(3)}),
        case(mixture, {"outer": st.DisARM(), "inner": st.Score(2, baseline=1.0), "total": 7}),
        case(mixture, {"outer": st.Enumerate(), "inner": st.UnorderedSet(1)}),
    ],
)
def test_estimators_give_what_they_do_when_padded(model, options):
    def slope(calls):
        loss = st.expectation(lambda t, r: model(calls(r), t, **options))
        return np.append(*jit(lambda t, r: jax.value_and_grad(loss)(t, r, key=KEY))(T, batch()))

    close(slope(Segments), slope(Padded))


@slow
@pytest.mark.parametrize(("packed", "options"), [(True, {"n": 2}), (False, {})])
def test_a_scan_is_unbiased(packed, options):
    loss = st.expectation(over(batch(SHORT, packed), walk, **options))
    assert_unbiased(estimates(loss, draws=4000, order=1), expected(walk, SHORT))


@slow
def test_a_beam_that_covers_each_segment_is_exact():
    loss = st.expectation(over(batch(SHORT, True), walk, n=4, replace=False))
    found = jit(lambda t: jax.value_and_grad(loss)(t, key=KEY))(T)
    close(np.append(*found), expected(walk, SHORT)[:3])


@pytest.mark.parametrize("model", [walk, case(functools.partial(mixture, total=3))])
def test_a_segment_is_credited_with_its_own_costs(model):
    @st.expectation
    def loss(ts, r):
        def doc(words, t):
            calls = Segments(r)
            calls.docs = lambda fn, **_: fn(words)
            model(calls, t)

        st.plate("docs", doc, over="segments")(r, ts)

    slope, ts = jit(lambda ts, r: jax.grad(loss)(ts, r, key=KEY)), np.tile(T, (40, 1))
    before = slope(ts, batch(DOCS, True))
    after = slope(ts, batch([[9.0, 7.0, 8.0], [1.0], [-5.0], DOCS[3]], True))
    assert np.all(before[3] != 0) and np.any(before[0] != after[0]) and not np.any(before[4:])
    close(after[3], before[3], 1e-6)


@pytest.mark.parametrize("inner", ["plate", case("scan")])
def test_masked_empty_and_spare_segments_affect_nothing(inner):
    r, mask = batch([[1.0, 3.0], [], [np.nan], [2.0, 6.0, 4.0]]), np.array([1, 1, 0, 1, 1], bool)

    @st.marginal
    def loss(t, r, scales):
        def doc(words, scale):
            mean = so.ragged.mean(words) * t  # This is 0 if the segment is empty.
            word = lambda x: st.add_cost(jnp.log(mean) * scale + jnp.sqrt(x * t))
            if inner == "plate":
                st.plate("words", word)(words)
            else:
                st.scan("time", lambda _, x: (None, word(x)), None, words)

        st.plate("docs", doc, mask=mask, over="segments")(r, scales)

    scales = np.float32([1, np.nan, np.nan, 2, np.nan])
    both = jit(jax.value_and_grad(lambda t, x, s: loss(t, r.with_values(x), s), (0, 1, 2)))
    value, (by_t, by_x, by_scale) = both(1.0, r.values, scales)
    roots = np.sqrt([1, 3, 2, 6, 4])
    close([value, by_t], [2 * np.log(2) + 6 * np.log(4) + roots.sum(), 8 + roots.sum() / 2])
    close(by_x, np.insert([0.5] * 5 + 0.5 / roots, [2, 5, 5], 0))
    close(by_scale, [2 * np.log(2), 0, 0, 3 * np.log(4), 0])


def test_a_segment_has_the_arithmetic_and_reductions_of_a_batch():
    def doc(words, others, shift):
        centred = (words - so.ragged.mean(words) + shift) * 2
        kept = st.plate("words", lambda x: x, mask=words > 0)(words)
        sums = so.ragged.sum(kept), so.ragged.max(others, empty=shift), words.length
        return centred, so.ragged.cumsum(words.positions), sums

    r, other = batch(), batch([[1.0], [2.0, 3.0], [], []])
    model = lambda r, s: st.plate("docs", doc, over="segments")(r, s, jnp.arange(5.0))
    (centred, counts, sums), _ = jit(lambda *x: st.simulate(model)(*x, key=KEY))(r, other)
    for i, words in enumerate(map(np.array, DOCS)):
        close(centred[i], 2 * (words - words.sum() / max(len(words), 1) + i))
        assert counts[i].tolist() == np.cumsum(range(len(words))).tolist()
    close(sums, [[0.5, 0, 1.5, 1.1, 0], [1, 3, 2, 3, 0], [2, 0, 1, 3, 0]])


@pytest.mark.parametrize(("model", "site"), [case(mixture, "y"), (walk, "move")])
def test_simulated_values_are_ragged_and_can_be_given(model, site):
    r = batch(packed=True)
    run = lambda given, key: st.simulate(over(r, model), given)(T, key=key)[1]
    both = lambda a, b: (first := run({}, a), run(first, b), run({}, b))
    first, again, other = jit(both)(KEY, jax.random.key(1))
    assert first[site].lengths.tolist() == r.lengths.tolist() and not first[site].values[6:].any()
    assert again[site].values.tolist() == first[site].values.tolist()
    assert other[site].values.tolist() != first[site].values.tolist()
    with pytest.raises(TypeError, match="must be a Ragged"):
        run({site: jnp.zeros(8)}, KEY)


@slow
def test_reports_keep_the_plates_around_and_inside():
    def doc(words):
        def step(total, x):
            each = lambda k: st.report("sum", k * (total + x))
            st.plate("inside", each)(jnp.arange(3.0))
            return total + x, None

        st.scan("time", step, 0.0, words)

    def model(values, lengths):
        one = lambda x, n: st.plate("docs", doc, over="segments")(so.Ragged.from_lengths(x, n))
        st.plate("around", one)(values, lengths)

    values, lengths = np.arange(8, dtype="f").reshape(2, 4), np.int32([[1, 2], [3, 1]])
    found = jit(lambda *x: st.expectation(model, reports=True)(*x, key=KEY))(values, lengths)[1]
    assert found["sum"].lengths.tolist() == lengths.tolist()
    close(found["sum"].values, np.multiply.outer([[0, 1, 3, 0], [4, 9, 15, 7]], range(3)))


def test_a_segments_table_is_not_copied_to_its_elements():
    r = so.Ragged.from_list([np.arange(n, dtype=np.uint8) % 50 for n in (900, 0, 100)])

    @st.marginal
    def loss(logits):
        def doc(words, logits):
            cost = lambda w: -st.Categorical(logits=logits).log_prob(w) + logits[w]
            st.plate("words", lambda w: st.add_cost(cost(w)))(words)

        st.plate("docs", doc, over="segments")(r, logits)

    logits = np.random.default_rng(0).normal(size=(3, 77)).astype("f")
    assert "1000,77" not in str(jax.make_jaxpr(jax.grad(loss))(logits))
    close(jit(loss)(logits), np.log(np.exp(logits).sum(1)) @ [900, 0, 100])


@slow
def test_long_segments_in_single_precision():
    lengths = [129, 0, 30_000, 1, 127, 256]
    r = so.Ragged.from_list([np.full(n, 0.1) for n in lengths], capacity=31_000, num_segments=8)

    @st.marginal
    def loss(scales, r):
        doc = lambda words, scale: words.map(lambda x: st.add_cost(x * scale))
        st.plate("docs", doc, over="segments")(r, scales)

    each = jit(jax.vmap(loss, (0, None)))(np.eye(8, dtype="f"), r)
    np.testing.assert_allclose(each, 0.1 * np.array([*lengths, 0, 0]), rtol=5e-6)


@slow
@pytest.mark.parametrize(("longest", "is_cyclic"), [(70, False), (70, True)])
def test_chains_against_the_forward_algorithm(longest, is_cyclic):
    rng = np.random.default_rng(0)
    docs = [rng.normal(size=n) * 4 for n in [longest, 0, *rng.integers(9, size=20)]]
    logits = np.where(is_cyclic & (np.roll(np.eye(3), 1, 1) == 0), -np.inf, rng.normal(size=(3, 3)))

    def forward(t):
        moves, total = scipy.special.softmax(logits + t[0] * np.eye(3), 1), 0
        for ys in docs:
            chances = np.eye(3)[1]
            for y in ys:
                chances = chances @ moves * np.exp(-((y - t[1] * np.arange(3)) ** 2))
                total, chances = total - np.log(chances.sum()), chances / chances.sum()
        return total

    @st.marginal
    def loss(t):
        def step(z, y):
            z = st.sample("z", st.Categorical(logits=(logits.astype("f") + t[0] * jnp.eye(3))[z]))
            st.add_cost((y - t[1] * z.astype("f")) ** 2)
            return z, None

        Segments(so.Ragged.from_list(docs)).docs(lambda ys: st.scan("time", step, 1, ys)[1])

    close(np.append(*jit(jax.value_and_grad(loss))(T)), differences(forward)[:3], 1e-4)


def test_describe():
    assert st.describe(over(batch(), coupled), T).splitlines() == [
        "plate docs: 5 segments, total 6",
        "  site z: float32[], Bernoulli by Score",
        "  plate words: a member for each element, total 2",
        "    site y: float32[], Bernoulli by Score <- z",
        "  cost <- z, y[all words]",
        "cost (returned) <- z[all docs], y[all docs, all words]",
    ]
    assert "scan time: a step for each element" in st.describe(over(batch(), walk), T)


def test_two_levels():
    docs = so.ragged.Nested.from_list([[[1.0, 2.0], [3.0]], [], [[4.0]]])

    def model(docs):
        sums = st.plate("sentences", so.ragged.sum, over="segments")(docs.inner)
        return st.plate("docs", so.ragged.prod, over="segments")(docs.group(sums))

    assert jit(lambda docs: st.simulate(model)(docs, key=KEY)[0])(docs).tolist() == [9, 1, 4]
    with pytest.raises(TypeError, match=r"got a Nested\. Pass its `inner`"):
        st.describe(lambda: st.plate("docs", so.ragged.sum, over="segments")(docs))


@pytest.mark.parametrize(
    ("doc", "error", "message"),
    [
        (lambda w: st.scan("time", None, 0.0, batch()), TypeError, "got a whole Ragged"),
        (lambda w: st.scan("time", None, 0.0, w, 3), ValueError, "`length` must be None"),
        (lambda w: st.plate("a", max)(w, jnp.ones(8)), TypeError, "must be segments"),
        (lambda w: w.map(lambda x: w + x), ValueError, "can't be inside"),
        (lambda w: st.plate("a", lambda: w, size=2)(), TypeError, "can't be stacked"),
        (lambda w: jnp.sum(w), TypeError, "a reduction such as|Segment"),
        (lambda w: st.Normal(0.0, 1.0).log_prob(w), TypeError, "an inner `st.plate`"),
        (lambda w: w + batch(), TypeError, "with a whole batch"),
        (lambda w: w * jnp.ones(8), ValueError, "against one element"),
        (lambda w: st.marginal(lambda: w.map(st.add_cost))(), ValueError, "the whole Ragged"),
        (lambda w: st.plate("a", max, over="segments")(LISTS), TypeError, "Nested.from_list"),
        (lambda w: st.plate("a", max)(LISTS), ValueError, "Nested.from_list"),
        (lambda w: st.scan("a", None, 0.0, LISTS), ValueError, "Nested.from_list"),
        (lambda w: len(w), TypeError, "use its `length`"),
        (lambda w: so.ragged.top_k(w, 2), TypeError, "needs a whole Ragged"),
        (lambda w: st.plate("a", max, over="rows"), ValueError, "`over` must be"),
        (lambda w: st.plate("a", max, over="segments")(T), TypeError, "needs a Ragged"),
        (lambda w: st.plate("a", max, over="segments")(batch(), T), ValueError, "spare ones"),
    ],
)
def test_mistakes(doc, error, message):
    with pytest.raises(error, match=message):
        st.describe(lambda: Segments(batch()).docs(doc))


def test_weighted_outcomes_may_not_be_coupled():
    loss = st.expectation(over(batch(), coupled, inner=st.Enumerate()))
    with pytest.raises(ValueError, match="couples several members of plate 'words'"):
        jax.eval_shape(lambda: loss(T, key=KEY))
