"""What happens to open databases when the process exits or forks."""

import atexit
import contextlib
import os
import sys
import weakref

from . import _native
from ._errors import Error

_open: "weakref.WeakSet[_native.Database]" = weakref.WeakSet()


def install_hooks() -> None:
    # Registered at import, so that the program's own exit handlers run first and can still write.
    atexit.register(_close_all)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_native.close_inherited_files)


def close_at_exit(database: _native.Database) -> None:
    _open.add(database)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        # Its forked children leave through os._exit, which skips atexit.
        from multiprocessing.util import Finalize

        Finalize(database, _close_if_alive, [weakref.ref(database)], exitpriority=0)


def is_failure(exception: object) -> bool:
    """Whether a program that ends with it has died rather than finished."""
    if isinstance(exception, SystemExit):
        return exception.code not in (None, 0)
    return exception is not None and not isinstance(exception, GeneratorExit)


def uncaught_exception() -> object:
    """The one that is ending the process. At a prompt, earlier ones have ended nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def close(database: _native.Database, exception: object) -> None:
    if is_failure(exception):
        # Whatever stops this stops the close too, which reports it.
        with contextlib.suppress(Error):
            database._abandon_run()
    database.close()


def _close_if_alive(reference: "weakref.ref[_native.Database]") -> None:
    if (database := reference()) is not None:
        database.close()


def _close_all() -> None:
    # One that fails must not keep the others from committing.
    with contextlib.ExitStack() as stack:
        for database in list(_open):
            stack.callback(close, database, uncaught_exception())
