"""What happens to open databases when the process exits or forks."""

import atexit
import contextlib
import os
import sys
import weakref

from . import _native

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


def _close_if_alive(reference: "weakref.ref[_native.Database]") -> None:
    if (database := reference()) is not None:
        database.close()


def _close_all() -> None:
    # One that fails must not keep the others from committing.
    with contextlib.ExitStack() as stack:
        for database in list(_open):
            stack.callback(database.close)
