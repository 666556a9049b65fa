"""Save a version's cases with the importable release. A case that is in the archive stays as it is.

PYTHONPATH=<a checkout of the release> python tests/release/generate.py v1
"""

import importlib
import io
import pathlib
import sys
import types
import zipfile

import equinox as eqx
import jax
import numpy as np

HERE = pathlib.Path(__file__).parent

if __name__ == "__main__":
    # The cases are those beside this script, and not the release's own tests.
    sys.modules["tests"] = types.ModuleType("tests")
    sys.modules["tests"].__path__ = [str(HERE.parent)]
    import structops as so
    from tests.release.cases import SAVED, Values

    version = sys.argv[1]
    module = "cases" if version == "v1" else f"cases_{version}"
    found = importlib.import_module(f"tests.release.{module}")
    cases = found.CASES
    is_bare = version in ("v1", "v2")
    save, suffix = (eqx.tree_serialise_leaves, "eqx") if is_bare else (so.save, "npz")
    jax.config.update("jax_disable_most_optimizations", True)
    with zipfile.ZipFile(HERE / version / "saved.zip", "a") as archive:
        for name, case in cases.items():
            if f"{name}.{suffix}" not in archive.namelist():
                file = io.BytesIO()
                save(file, case(Values(SAVED))[0])
                entry = zipfile.ZipInfo(f"{name}.{suffix}")
                archive.writestr(entry, file.getvalue(), zipfile.ZIP_DEFLATED, compresslevel=9)
    for name in getattr(found, "DICTS", ()):
        if not (path := HERE / version / f"{name}.npz").exists():
            np.savez(path, **so.interop.to_arrays(cases[name](Values(SAVED))[0]))
