import io


class Error(Exception):
    """Any failure of replaydb. The message names the file, the place and the cause."""


class InvalidInputError(Error, ValueError):
    """An argument or a source file is wrong. Nothing was changed."""


class NotFoundError(Error, ValueError, LookupError):
    """A table, checkpoint, episode or step does not exist."""


class NothingToSampleError(Error, ValueError):
    """No step in the table fits the sampler."""


class TimedOutError(Error, TimeoutError):
    """A write or a batch has waited for as long as its timeout. Nothing was changed."""


class OutOfMemoryError(Error, MemoryError):
    """The call needs more memory than the process can get. Nothing was changed."""


class ClosedError(Error, ValueError):
    """The database has been closed, or was opened before this process was forked."""


class ReadOnlyError(Error, io.UnsupportedOperation):
    """The database was opened read-only."""


class StorageError(Error, OSError):
    """A file cannot be read or written."""


class MissingFileError(StorageError, FileNotFoundError):
    """A file or folder does not exist."""


class CorruptError(StorageError):
    """Stored bytes are damaged."""


class LockedError(StorageError):
    """Another process is writing to the database."""


class StaleIdsError(Error, ValueError):
    """An update to a server or a shard has ids from before a restore or a crash, and is refused."""


class DisconnectedError(Error, ConnectionError):
    """The server cannot be reached, or a crash has lost uncommitted writes or updates."""


class DeniedError(Error, PermissionError):
    """The server wants another token, or is another user's."""


class ResumeWarning(UserWarning):
    """`resume` has left a table as others changed it, or has set steps aside."""
