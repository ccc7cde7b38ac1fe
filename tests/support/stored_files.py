"""A listed cache folder of plain files, with which the store can be tried without compiling anything."""

import json
import random


def make_files(count, size, seed=0):
    source = random.Random(seed)
    return {f"{number % 7}/{seed}-{number}": source.randbytes(size) for number in range(count)}


def write_files(cache, files):
    cache.mkdir(mode=0o700, exist_ok=True)
    for name, content in files.items():
        path = cache / "listed" / "TOOL" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def read_files(cache):
    folder = cache / "listed" / "TOOL"
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def phases(workspace, names, cache=None, store=None):
    """The words of a run of these phases alone."""
    settings = {"cache.local": cache or workspace.cache, "cache.store": store or workspace.store}
    return workspace.preheat("run", "--phases", names, settings={**settings, "cache.folders": ["TOOL"]})


def upkeep(workspace, *words, code=0, store=None):
    """What `preheat cache ... --json` prints."""
    result = workspace.run(["preheat", "cache", *words, "--store", store or workspace.store, "--json"])
    return json.loads(result.expect(code).stdout)
