"""Compiling plain Python loops with Numba, and keeping the machine code for the next run.

A compiled function cannot allocate: its caller passes every array that it writes. That leaves out reference
counting, which threads would otherwise contend for. It releases Python's lock, and checks no index.
"""

import hashlib
import inspect
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
import platformdirs
from llvmlite import ir
from numba.core import serialize, types
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.extending import intrinsic

from fedids.core.storage import write_file

Function = TypeVar("Function", bound=Callable[..., Any])

_njit: Any = numba.njit  # its stubs lack some options
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile a loop that Python calls. Pass it the same types each time, or it is compiled again."""
    dispatcher = _njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a step that only compiled functions call, and copy its code into each caller."""
    return cast(Function, _njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """Compile a long or seldom taken step without copying it, so that its compiled callers stay small."""
    return cast(Function, _njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.PointerType(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(3), number(1)])

    return types.void(address), generate


prefetch: Callable[[Any], None] = _prefetch  # type: ignore[assignment]
"""Ask the processor for the memory at an address, which a compiled loop will soon need."""


class _Cache(NullCache):
    """Keeps compiled code on disk, under a hash of all that the code depends on.

    Numba's own cache misses a change to a constant or a function in another file, such as a threshold.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        name = self._name(sig, target_context.codegen())
        for folder in _folders():
            # A file from another release may name a class that has moved since.
            with suppress(OSError, pickle.UnpicklingError, EOFError, AttributeError, ImportError):
                return CompileResult._rebuild(target_context, *pickle.loads((folder / name).read_bytes()))
        _tell_once()
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        name, content = self._name(sig, cres.codegen), serialize.dumps(cres._reduce())
        for folder in _folders():
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                return write_file(folder / name, content)
        return None

    def _name(self, signature: Any, codegen: Any) -> str:
        parts = [
            sys.version,
            numba.__version__,
            _OPTIONS,
            os.environ.get("NUMBA_BOUNDSCHECK"),
            codegen.magic_tuple(),
            tuple(signature),
        ]
        digest = hashlib.sha256(repr([*parts, *_definition(self._function, set())]).encode())
        return f"{self._function.__module__}.{self._function.__name__}.{digest.hexdigest()[:32]}.nbc"


@cache
def _tell_once() -> None:
    if sys.stderr and sys.stderr.isatty():
        print(
            "fedids: compiling for this processor. That takes about a minute, and only once.", file=sys.stderr
        )


def _folders() -> Iterator[Path]:
    """Yield the places for compiled code: beside the package, the user's cache, and a temporary folder.

    The last one serves an account that has no home.
    """
    yield Path(__file__).parents[1] / "__pycache__"
    yield platformdirs.user_cache_path("fedids") / "compiled"
    temporary = Path(tempfile.gettempdir(), f"fedids-compiled-{os.geteuid()}")
    try:
        temporary.mkdir(mode=0o700, exist_ok=True)
        found = temporary.lstat()
    except OSError:
        return
    # What is loaded from here runs, so nobody else may be able to write it.
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077:
        yield temporary


def _definition(function: Any, seen: set[Any]) -> Iterator[object]:
    """Yield a function's code, the code of the functions that it calls, and the constants that they use."""
    if function in seen:
        return
    seen.add(function)
    code, scope = function.__code__, function.__globals__
    yield code.co_code, code.co_names, function.__defaults__
    yield [value for value in code.co_consts if not isinstance(value, CodeType)]
    values = [scope[name] for name in code.co_names if name in scope]
    for module in [one for one in values if isinstance(one, ModuleType) and one.__name__[:6] == "fedids"]:
        values += [vars(module)[name] for name in code.co_names if name in vars(module)]
    for value in values:
        if hasattr(value, "py_func"):
            yield value.targetoptions
            yield from _definition(value.py_func, seen)
        elif hasattr(value, "_defn"):  # an intrinsic
            yield inspect.getsource(value._defn)
        elif isinstance(value, np.ndarray):
            yield hashlib.sha256(value.tobytes()).digest()
        elif isinstance(value, int | float | tuple | np.generic):
            yield value
