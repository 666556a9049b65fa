"""Models over segments, and the calls that run them as ragged, as padded, and as Python loops."""

import collections

import jax.numpy as jnp
import numpy as np

import structops as so
from structops import stochastic as st
from tests.stochastic.helpers import Library, Run

DOCS = [[0.5, -1.0], [], [1.5], [0.2, 0.9, -0.4]]


def batch(docs=DOCS, packed=False):
    """With spare segments and NaN in the spare slots. Many spare segments make a scan pack."""
    r = so.Ragged.from_list(docs, capacity=8, num_segments=40 if packed else 5, max_length=4)
    return r._replace(values=np.where(np.arange(8) < sum(map(len, docs)), r.values, np.nan))


class Segments(Library):
    sum = staticmethod(so.ragged.sum)

    def __init__(self, r):
        self.r = r

    def docs(self, fn, **options):
        return st.plate("docs", fn, over="segments", **options)(self.r)

    def words(self, fn, words, name="words", **options):
        return st.plate(name, fn, **options)(words)

    def length(self, words):
        return words.length * jnp.ones((), int)


class Padded(Segments):
    """The same draws are made for the same key."""

    def docs(self, fn, **options):
        doc = lambda row, n: fn((row, jnp.arange(len(row)) < n))
        plate = st.plate("docs", doc, mask=self.r.segment_mask, **options)
        return plate(self.r.to_padded(), self.r.lengths)

    def words(self, fn, words, name="words", **options):
        return st.plate(name, fn, mask=words[1], **options)(words[0]), words[1]

    def sum(self, words):
        return jnp.where(words[1], words[0], 0).sum()

    def length(self, words):
        return words[1].sum()


class Loops(Run):
    """It also keeps the choices of each site."""

    sum, length = staticmethod(np.sum), staticmethod(len)

    def __init__(self, path, rows=DOCS):
        super().__init__(path)
        self.rows, self.values = rows, collections.defaultdict(list)

    def flip(self, name, logits, estimator=None, **options):
        self.values[name].append(value := super().flip(name, logits))
        return value

    def docs(self, fn, **options):
        doc = lambda i: fn(np.array(self.rows[i]))
        return self.plate("docs", doc, **options)(range(len(self.rows)))

    def words(self, fn, words, name="words", **options):
        return self.plate(name, fn, **options)(words)


def runs(model, theta, rows=DOCS):
    path = []
    while True:
        run = Loops(path, rows)
        returned = model(run, theta)
        run.cost += 0 if returned is None else returned
        yield run
        while path and path[-1] == run.widths[len(path) - 1] - 1:
            path.pop()
        if not path:
            return
        path[-1] += 1


def mixture(m, t, outer=None, inner=None, total=None):
    """A site at each level, and one that all share."""
    shared = m.flip("shared", t[1], outer) if total is None else 1.0

    def doc(words):
        z = m.flip("z", t[0] + shared, outer)
        m.add_cost(0.3 * z)

        def word(x):
            y = m.flip("y", t[1] * x - z, inner)
            m.add_cost((x - y * t[0] - z) ** 2 / 4)

        m.words(word, words)

    m.docs(doc, total=total)


def coupled(m, t, outer=None, inner=None):
    """Costs of a segment's sum, and of all segments'."""

    def doc(words):
        z = m.flip("z", t[0] + m.sum(words) / 2, outer)
        count = m.sum(m.words(lambda x: m.flip("y", t[1] * x + z, inner), words, total=2))
        m.add_cost((count - z) ** 2 / 4)
        return count

    return m.docs(doc, total=6).sum() ** 2 / 20


def chain(m, t, estimator=None, **options):
    """It starts from a number, and has a cost after its end."""

    def step(z, x):
        z = m.flip("state", t[0] + 2 * z * t[1], estimator)
        m.add_cost((x - z * t[0]) ** 2 / 2)
        return z, z * x

    def doc(words):
        m.add_cost(m.scan("time", step, 0.5, words, **options)[0] * t[1])

    m.docs(doc)


def chain_mixture(m, t, estimator=None):
    """Each segment has a kind and a first state. The carry also counts, and moves read the data."""

    def doc(words):
        kind = m.flip("kind", t[0], estimator)

        def step(carry, x):
            z = m.flip("state", t[1] * x + carry[0] - kind + carry[1] / 3, estimator)
            m.add_cost((x - z * t[0] - carry[0]) ** 2 / 4)
            return (z, carry[1] + 1), None

        m.scan("time", step, (m.flip("start", t[1], estimator), 0.0), words)

    m.docs(doc)


def drawn_mask(m, t):
    """A site leaves segments out, and so moves the others' lanes. The carry reads the data."""

    def step(carry, x):
        z = m.flip("state", carry * t[1])
        m.add_cost((x - z * t[0]) ** 2)
        return z + x, None

    def doc(words):
        m.scan("time", step, 0.5, words)

    count = m.r.num_segments if isinstance(m, Segments) else len(m.rows)
    m.docs(doc, mask=np.arange(count, dtype="f") >= m.flip("skip", t[0]))


def repeated(m, t):
    """Each step of a segment's chain reads all its elements."""

    def doc(words):
        def step(z, _):
            z = m.flip("z", t[0] + z)
            m.words(lambda x: m.add_cost((x - z * t[1]) ** 2), words)
            return z, None

        m.scan("time", step, 0.0, length=2)

    m.docs(doc)


def walk(m, t, estimator=None, **options):
    """The carry remembers all draws, and the outputs make a cost."""

    def step(place, x):
        place = place + m.flip("move", t[0] - place * t[1], estimator)
        m.add_cost((place - x) ** 2 / 4)
        return place, place * x

    def doc(words):
        place, steps = m.scan("time", step, 0.0, words, **options)
        m.add_cost(m.sum(steps) ** 2 / 8 + place)

    m.docs(doc)
