"""Train a character-level transformer on packed paragraphs, and continue some prompts.

The text is the Python language reference, by the Python Software Foundation, as it ships in
`pydoc_data`. Stop the script at any time and run it again: it resumes from its last checkpoint, in
mid-epoch, and ends with the weights of a run that was never stopped.

Usage: python examples/char_transformer.py [checkpoint.npz]
"""

import functools
import pathlib
import sys
from pydoc_data.topics import topics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import structops as so
from structops import ragged

CHARACTERS, END, LONGEST = 128, ord("\n"), 512
HEADS, WINDOW, DROPOUT = 4, 64, 0.05
EPOCHS, RATE, CAPACITY, SAVE_EVERY = 6, 1e-2, 2048, 50
PROMPTS = ["The ", "If the class ", "When an exception is "]


def encode(text):
    return np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)


def paragraphs():
    """Each distinct paragraph of prose, cut to `LONGEST` characters, in a fixed random order."""
    parts = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    prose = sorted(part for part in parts if part[:1].isalpha())
    order = np.random.default_rng(0).permutation(len(prose))
    return [encode(prose[i] + "\n")[:LONGEST] for i in order]


def nearer_is_likelier(score, head, i, j):
    """A penalty on distance, of another slope in each head, in place of position embeddings."""
    return score - (i - j).astype(float) / 4.0 ** head.astype(float)


class Block(eqx.Module):
    norms: list[eqx.nn.RMSNorm]
    qkv: eqx.nn.Linear
    out: eqx.nn.Linear
    mlp: eqx.nn.MLP

    def __init__(self, width, key):
        keys = jax.random.split(key, 3)
        self.norms = [eqx.nn.RMSNorm(width) for _ in range(2)]
        self.qkv = eqx.nn.Linear(width, 3 * width, key=keys[0])
        self.out = eqx.nn.Linear(width, width, key=keys[1])
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, key=keys[2])

    def project(self, x):
        """One character's query, and its key and value together."""
        qkv = self.qkv(self.norms[0](x)).reshape(3, HEADS, -1)
        return qkv[0], qkv[1:]

    def finish(self, x, attended, key=None):
        x = x + self.out(attended.ravel())
        dropout = eqx.nn.Dropout(DROPOUT, inference=key is None)
        return x + dropout(self.mlp(self.norms[1](x)), key=key)

    def __call__(self, x, q, kv, key=None):
        k, v = kv.map(tuple)
        attended = ragged.attention(q, k, v, "end", window=WINDOW, score=nearer_is_likelier)
        keys = [] if key is None else [x.with_values(jax.random.split(key, x.capacity))]
        return x.map(self.finish, attended, *keys)


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list[Block]
    head: eqx.nn.Sequential

    def __init__(self, key, width=64, depth=2):
        first, last, *keys = jax.random.split(key, depth + 2)
        self.embedding = eqx.nn.Embedding(CHARACTERS, width, key=first)
        self.blocks = [Block(width, key) for key in keys]
        linear = eqx.nn.Linear(width, CHARACTERS, key=last)
        self.head = eqx.nn.Sequential([eqx.nn.RMSNorm(width), linear])

    def __call__(self, tokens, key=None):
        """The logits of the character after each of `tokens`. A key turns dropout on."""
        x = tokens.map(self.embedding)
        for i, block in enumerate(self.blocks):
            x = block(x, *x.map(block.project), None if key is None else jax.random.fold_in(key, i))
        return x.map(self.head)

    def empty_caches(self, texts, room):
        """For each block, a segment for each text, with `room` for its keys and values."""
        element = 2, HEADS, self.embedding.embedding_size // HEADS
        return [so.Ragged.from_list([np.zeros((room, *element))] * texts) for _ in self.blocks]

    def extend(self, tokens, caches, seen):
        """The logits after `tokens`, which follow `seen` cached characters, and the new caches."""
        x, updated = tokens.map(self.embedding), []
        places = tokens.positions + ragged.broadcast(seen, tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            q, kv = x.map(block.project)
            updated.append(cache + ragged.scatter(kv, places, cache))
            x = block(x, q, updated[-1][:, : seen + tokens.lengths])
        return jax.vmap(self.head)(x[:, -1]), updated


@eqx.filter_jit
def loss(model, tokens, key=None):
    """Nats a character. Each paragraph is predicted as if it followed an `END`."""
    logits = model(ragged.shift(tokens, 1, fill=END), key)
    losses = logits.map(optax.softmax_cross_entropy_with_integer_labels, tokens)
    return ragged.sum(losses).sum() / tokens.lengths.sum()


@eqx.filter_jit
def update(model, state, tokens, key, rate):
    value, gradient = eqx.filter_value_and_grad(loss)(model, tokens, key)
    updates, state = optax.adam(rate).update(gradient, state)
    return eqx.apply_updates(model, updates), state, value


def train(model, texts, checkpoint, epochs=EPOCHS):
    """Yield the steps taken, the model and its loss after each step, from `checkpoint` on."""
    collate = functools.partial(so.data.collate, ragged="")
    packing = {"capacity": CAPACITY, "lengths": len}
    with so.data.Loader(texts, 64, collate=collate, shuffle=True, **packing) as loader:
        total = epochs * len(loader)
        schedule = optax.cosine_decay_schedule(RATE, total)
        step, state = 0, optax.adam(RATE).init(eqx.filter(model, eqx.is_array))
        if checkpoint.exists():
            step, model, state = so.load(checkpoint, (step, model, state))
        yield step, model, None
        while step < total:
            epoch, start = divmod(step, len(loader))
            for tokens in loader.epoch(epoch, start=start):
                key, rate = jax.random.key(step), jnp.float32(schedule(step))
                model, state, value = update(model, state, tokens, key, rate)
                step += 1
                if step % SAVE_EVERY == 0 or step == total:
                    so.save(checkpoint, (step, model, state))
                yield step, model, value


def generate(model, prompts, length, key, temperature=0.5):
    """`length` more characters for each prompt. Each step computes only the newest character."""
    tokens = so.Ragged.from_list([encode("\n" + prompt) for prompt in prompts])
    caches = model.empty_caches(len(prompts), tokens.max_length + length)
    extend, seen, chosen = eqx.filter_jit(Transformer.extend), jnp.zeros_like(tokens.lengths), []
    for draw in jax.random.split(key, length):
        logits, caches = extend(model, tokens, caches, seen)
        seen += tokens.lengths
        chosen.append(jax.random.categorical(draw, logits / temperature))
        tokens = so.Ragged.from_lengths(chosen[-1], [1] * len(prompts))
    return ["".join(map(chr, row)) for row in np.transpose(chosen)]


def main(path="build/char_transformer.npz"):
    checkpoint, texts = pathlib.Path(path), paragraphs()
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    held_out, texts = so.Ragged.from_list(texts[:100]), texts[100:]
    for step, model, value in train(Transformer(jax.random.key(0)), texts, checkpoint):
        if value is None or step % SAVE_EVERY == 0:
            print(f"step {step}: {loss(model, held_out):.3f} nats a held-out character", flush=True)
    for prompt, rest in zip(PROMPTS, generate(model, PROMPTS, 120, jax.random.key(1)), strict=True):
        print(prompt + rest.partition("\n")[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
