import subprocess
import sys

import pytest

SCRIPT = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
import structops as so

def loss(w, values, lengths):
    r = so.Ragged.from_lengths(values, lengths, max_length=3) * w
    centred = r - so.ragged.broadcast(w * jnp.arange(2.0), r)
    product = so.Kernel(so.kernels.RBF(w), centred.map(jnp.sin)) @ so.ragged.softmax(r)
    return so.ragged.scan(lambda c, x: (c * x + x, None), 0.0, product)[0].sum()

def together(w, values, lengths):
    return jax.vmap(loss, (None, 0, 0))(w, values.reshape(2, 4), lengths.reshape(2, 2)).sum()

apart = jax.shard_map(
    lambda *args: jax.lax.psum(loss(*args), "d"),
    mesh=jax.sharding.Mesh(jax.devices(), "d"),
    in_specs=(jax.P(), jax.P("d"), jax.P("d")),
    out_specs=jax.P(),
)
args = 0.9, np.arange(8) / 3, np.array([1, 3, 2, 1])
results = [jax.jit(jax.value_and_grad(f))(*args) for f in (apart, together)]
np.testing.assert_allclose(*results, rtol=1e-5)
"""


@pytest.mark.full(optimized=False)
def test_a_ragged_batch_on_each_device():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
