"""Execute the notebooks named, or all of them, and rewrite their outputs.

Two run at a time, since compiling uses one core. Those that print timings run alone.
"""

import concurrent.futures
import pathlib
import re
import sys
import time

import nbclient
import nbformat

FOLDER = pathlib.Path(__file__).parent


def run(path):
    start = time.perf_counter()
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, record_timing=False).execute(cwd=FOLDER)
    nbformat.write(notebook, path)
    print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    paths = [*map(pathlib.Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb")))]
    timed = [path for path in paths if re.search("perf_counter|timeit", path.read_text())]
    with concurrent.futures.ProcessPoolExecutor(2) as pool:
        list(pool.map(run, [path for path in paths if path not in timed]))
    for path in timed:
        run(path)
