"""Notes what the job depends on, so that a later run can tell that nothing has changed.

The job is watched in the record pass alone, where no compiler traces it and a hook cannot change a graph. A note is a
letter, a path or a name, and a NUL. The runner gives them their meaning.
"""

import collections
import os
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from preheat_agent import settings

READ, WRITTEN, LOOKED_FOR, MADE_FOLDER, LISTED, PACKAGES, VARIABLE, ALL_VARIABLES = "RWSMLPVA"

_PATH = os.path.join(settings.RANK_FOLDER, "inputs")
_AGENT = os.path.dirname(os.path.dirname(__file__))
_SYSTEM = tuple({prefix + os.sep for prefix in (sys.prefix, sys.base_prefix)} - {"//"})
_noted: set[tuple[str, str]] = set()


def _note(kind: str, text: str) -> None:
    if (kind, text) in _noted:
        return
    _noted.add((kind, text))
    descriptor = os.open(_PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, os.fsencode(kind + text).replace(b"\0", b"") + b"\0")
    finally:
        os.close(descriptor)


def _note_path(kind: str, path: object) -> None:
    if not isinstance(path, str | bytes | os.PathLike):
        return  # a descriptor
    try:
        text = os.fsdecode(path)
        text = text if text.startswith(os.sep) else os.path.join(os.getcwd(), text)
    except (OSError, TypeError):
        return
    if not text.startswith((settings.RANK_FOLDER, _AGENT)) and "__pycache__" not in text:
        _note(kind, text)


def _is_library(filename: str) -> bool:
    return filename.startswith((*_SYSTEM, "<frozen")) or "-packages/" in filename


def _on_open(path: object, _mode: object, flags: int) -> None:
    if flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL | os.O_APPEND):
        _note_path(READ, path)
    if flags & os.O_ACCMODE != os.O_RDONLY:
        _note_path(WRITTEN, path)


def _on_listing(path: object) -> None:
    # Importing lists whole folders, the job's own too, but depends only on the names that it looks for.
    caller = sys._getframe(2).f_code.co_filename
    if "importlib" not in caller:
        _note_path(LISTED, "." if path is None else path)


def _on_exec(code: Any) -> None:
    # A module that is already byte-compiled is never opened, but its code names its source.
    filename = getattr(code, "co_filename", "<")
    if not filename.startswith("<"):
        _note_path(READ, filename)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "exec": _on_exec,
    "import": lambda _name, library, *_: _note_path(READ, library),
    "ctypes.dlopen": lambda name: _note_path(READ, name if os.sep in str(name) else None),
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "os.mkdir": lambda path, *_: _note_path(MADE_FOLDER, path),
    "os.rename": lambda _source, target, *_: _note_path(WRITTEN, target),
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        _HANDLERS[event](*arguments)


class _Lookup:
    """os.stat and its like raise no audit event. Unlike a function, this does not bind when a class keeps it."""

    def __init__(self, name: str) -> None:
        self.__name__ = self.__qualname__ = name
        self.__wrapped__ = real = getattr(os, name)
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if real in abilities:
                abilities.add(self)

    def __call__(self, path: object, *args: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            _note_path(LOOKED_FOR, path)
        return self.__wrapped__(path, *args, **options)


class _ImportPlaces:
    """Notes where, outside the installed packages, a new file would change what an import finds."""

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> None:
        for folder in sys.path if path is None else path:
            if isinstance(folder, str) and not _is_library(folder + os.sep):
                stem = os.path.join(folder, name.rpartition(".")[2])
                _note_path(READ, stem + ".py")
                _note_path(READ, os.path.join(stem, "__init__.py"))


def _watch_variables() -> None:
    environ = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__
    # A library that copies the environment for a subprocess reads every variable in order, and depends on none.
    copying: collections.deque[Any] = collections.deque()

    def get_and_note(self: Any, name: Any) -> Any:
        if copying and copying[0] == name:
            copying.popleft()
        elif isinstance(name, str | bytes):
            copying.clear()
            _note(VARIABLE, os.fsdecode(name))
        return get(self, name)

    def iterate_and_note(self: Any) -> Iterator[Any]:
        caller = sys._getframe(1)
        while caller.f_back and caller.f_code.co_filename.endswith(("os>", "abc>", "/os.py", "_abc.py")):
            caller = caller.f_back
        if not _is_library(caller.f_code.co_filename):
            _note(ALL_VARIABLES, "")
        names = list(iterate(self))
        copying.clear()
        copying.extend(names)
        return iter(names)

    environ.__getitem__ = get_and_note  # type: ignore[method-assign]
    environ.__iter__ = iterate_and_note  # type: ignore[method-assign]


def note_modules() -> None:
    """Notes every module that is loaded now: in a compiled pass, that includes those that only compiling needs."""
    for module in list(sys.modules.values()):
        # Not getattr, which would wake a module that loads lazily.
        filename = (
            object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, type(sys)) else None
        )
        if isinstance(filename, str) and os.path.isabs(filename):
            _note_path(READ, filename)


def watch() -> None:
    _note_path(READ, sys.executable)
    for folder in [*site.getsitepackages(), site.getusersitepackages(), *sys.path]:
        _note_path(PACKAGES, folder)
    note_modules()
    sys.addaudithook(_audit)
    sys.meta_path.insert(0, _ImportPlaces())
    for name in ("stat", "lstat", "access"):
        setattr(os, name, _Lookup(name))
    _watch_variables()
