import subprocess
import sys

import pytest

import structops as so


@pytest.mark.full(optimized=False)
def test_importing_structops_imports_no_client():
    clients = "{'scipy.sparse', 'lineax', 'numpyro'}"
    code = f"import sys, structops as so; so.interop.to_scipy; print(*{clients} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code], text=True).strip()


@pytest.mark.parametrize("name", [name for name in so.interop.__all__ if "arrays" not in name])
def test_a_missing_library_is_named(name, monkeypatch):
    library = name.split("_")[1]
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"{name} needs {library}.*pip install {library}"):
        getattr(so.interop, name)(so.Identity(2))
