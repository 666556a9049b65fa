"""Whole scripts, none with a `__main__` guard: how they end, and what they leave behind."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

import structops
from tests.data.helpers import running

PREAMBLE = """
import dataclasses, os, sys, threading, time
import jax, numpy as np, psutil
from structops.data import Loader, collate
"""


@contextlib.contextmanager
def script(folder, body):
    path = folder / "script.py"
    path.write_text(PREAMBLE + textwrap.dedent(body))
    root = pathlib.Path(structops.__file__).parents[1]
    process = subprocess.Popen(
        [sys.executable, "-u", "-W", "error::ResourceWarning", str(path)],
        env={**os.environ, "PYTHONPATH": str(root), "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


@pytest.mark.full(optimized=False)
def test_a_script_with_its_own_classes_ends_cleanly(tmp_path):
    body = """
    batch = collate([{"r": np.ones(2), "p": [1], "y": 1}], ragged="r", pad="p")
    # This raises once a backend has started.
    jax.config.update("jax_num_cpu_devices", 2)
    assert jax.numpy.ones(3).sum() == 3
    calls = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Sample:
        x: np.ndarray
        unit: str = dataclasses.field(metadata={"static": True})

        def note(self):
            calls.append(self.unit)

    class Spoilt(Exception):
        pass

    class Data:
        def __len__(self):
            return 100

        def __getitem__(self, i):
            if i == 99:
                raise Spoilt("no")
            return Sample(np.full(10_000, i, np.float32), "m")

    for batch in Loader(Data(), 2, workers=1):
        assert len(psutil.Process().children(recursive=True)) == 1
        break
    assert psutil.Process().children(recursive=True) == []
    assert type(batch) is Sample and batch.x[1, 0] == 1
    batch.note()
    assert calls == ["m"]

    left_open = Loader(Data(), 2, workers=1)
    try:
        list(left_open)
    except Spoilt:
        unfinished = iter(left_open)
        kept = next(unfinished)
        print(*(child.pid for child in psutil.Process().children(recursive=True)))
    """
    with script(tmp_path, body) as process:
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert len(output.split()) == 1
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.full(optimized=False)
def test_ctrl_c(tmp_path):
    body = """
    def stuck(i, rng):
        print("stuck")
        time.sleep(1000)

    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = Loader(range(9), 1, transform=stuck, workers=1)
    try:
        list(loader)
    except KeyboardInterrupt:
        print(psutil.Process().children(recursive=True))
    """
    with script(tmp_path, body) as process:
        assert process.stdout.readline() == "stuck\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate() == ("[]\n", "")


@pytest.mark.full(optimized=False)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a worker that holds the GIL")
def test_busy_workers_end_with_a_killed_parent(tmp_path):
    body = """
    def stuck(hold_the_gil, rng):
        import ctypes
        os.write(1, b"%d\\n" % os.getpid())
        (ctypes.PyDLL if hold_the_gil else ctypes.CDLL)(None).sleep(1000)

    def run(hold_the_gil):
        list(Loader([hold_the_gil], 1, transform=stuck, workers=1))

    threading.Thread(target=run, args=[False]).start()
    run(True)
    """
    with script(tmp_path, body) as process:
        workers = [psutil.Process(int(process.stdout.readline())) for _ in range(2)]
        process.kill()
        assert process.communicate() == ("", "")
        while any(map(running, workers)):
            time.sleep(0.05)
