"""Giving each worker random numbers of its own.

Workers get equal copies of the generators that a dataset holds, and import the same seeded modules.
"""

import gc
import random
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def generator_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    own = (random.Random, np.random.Generator, np.random.RandomState)
    return own if torch is None else (*own, torch.Generator)


def has_random_state(obj: Any) -> bool:
    """Whether `obj` is a generator, or may be a JAX key or the count of a stream of keys."""
    if isinstance(obj, jax.Array):
        raw = obj.dtype == np.uint32 and obj.shape in ((), (2,))
        return raw or jax.dtypes.issubdtype(obj.dtype, jax.dtypes.prng_key)
    return isinstance(obj, generator_types())


class Reseeder:
    """Seeds this process's generators anew, each from its own state and from `salt`.

    `held` has what `has_random_state` in the job, since the collector doesn't list all of that.
    It is emptied, so that a key lives only as long as the job holds it.
    """

    def __init__(self, salt: Iterable[int], held: list[Any]) -> None:
        self._salt = list(salt)
        self._seeded: dict[int, Any] = {}
        self.reseed(held)
        keys = [weakref.ref(key) for key in held if isinstance(key, jax.Array)]
        held.clear()
        self._keys = [key for key in keys if key() is not None]

    def reseed(self, held: Iterable[Any] = ()) -> bool:
        """Seed every generator, and say whether any is new since the last time."""
        torch, kinds = sys.modules.get("torch"), generator_types()
        objects = [*held, *self._seeded.values(), *gc.get_objects()]
        objects += [torch.default_generator] if torch else []
        found = {id(obj): obj for obj in objects if issubclass(type(obj), kinds)}
        for generator in found.values():
            self._seed(generator)
        before, self._seeded = self._seeded, found
        return len(found) > len(before)

    def _seed(self, generator: Any) -> None:
        def sequence(draw: int) -> np.random.SeedSequence:
            return np.random.SeedSequence(int(draw), spawn_key=self._salt)

        number = lambda draw: int(sequence(draw).generate_state(1, np.uint64)[0])
        if isinstance(generator, random.Random):
            # A subclass may give these methods other meanings.
            random.Random.seed(generator, number(random.Random.getrandbits(generator, 128)))
        elif isinstance(generator, np.random.Generator | np.random.RandomState):
            for bits in gc.get_referents(generator):
                if isinstance(bits, np.random.BitGenerator):
                    # Unlike setting the state, this also renews what `spawn` draws from.
                    type(bits).__init__(bits, sequence(bits.random_raw()))
            if isinstance(generator, np.random.RandomState):
                generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})
        else:
            draw = sys.modules["torch"].randint(2**62, (), generator=generator)
            generator.manual_seed(number(draw))

    def check_keys(self) -> None:
        """Refuse a job that advances a JAX key. One that is only read must stay as it is."""
        if any(key() is None for key in self._keys):
            raise RuntimeError(
                "the dataset, transform or collate replaces a JAX key that it holds, so all "
                "workers would draw the same numbers. Make the key in `transform`, as "
                "jax.random.key(rng.integers(2**31)), or fold the sample's index into a fixed key."
            )
