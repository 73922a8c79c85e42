"""One handle's calls to the shards, and what it must remember of them."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayActorError

from .._errors import ClosedError, DisconnectedError, Error, StaleIdsError
from ._ids import Ids, Ledger, Route, with_shard
from ._shard import Reply

Calls = Mapping[int, tuple[Any, ...]]

# The calls that hold their shard's lock. Commits, imports and waits go on beside them.
_EXCLUSIVE = {
    *("on_table", "add_vector", "update", "update_priorities", "update_each", "survey", "draw"),
    *("restore", "resume", "settle_schema", "number_copy"),
}
# A call that kills its shard every time must fail in the end.
_RETRIES = 10
_LONGEST_HOLD_SECONDS = 0.1


class Link:
    def __init__(self, actors: list[Any], epochs: list[int]) -> None:
        self.actors = actors
        self.is_closed = False
        self._callers: dict[tuple[int, bool, str | None], Any] = {}
        self._lock, self._commit_lock = threading.Lock(), threading.Lock()
        self._ledgers = [Ledger(epoch) for epoch in epochs]
        # The shard, life and epoch of each write since the last commit.
        self._uncommitted: set[tuple[int, str, int]] = set()
        # Updates that nobody waits for. No later call may overtake them.
        self._held: dict[int, list[tuple[Any, ...]]] = {}
        self._sending = threading.Lock()
        self._timer: threading.Timer | None = None
        self._unreported: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.actors, [ledger.epoch for ledger in self._ledgers])

    def __len__(self) -> int:
        return len(self.actors)

    def ask(self, shard: int, method: str, *arguments: Any) -> Any:
        return self.call(method, {shard: arguments})[shard].value

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        calls = dict.fromkeys(range(len(self)), arguments)
        return [reply.value for reply in self.call(method, calls).values()]

    def call(
        self, method: str, calls: Calls, *, is_write: bool = False, repeats: bool = True
    ) -> dict[int, Reply]:
        """Calls shards side by side, and raises the first failure once all have answered.

        A call is sent again after its shard has died only if it `repeats` harmlessly.
        """
        self._check_open()
        self._send_held()
        return self._call(method, calls, is_write, repeats)

    def _check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the sharded database has been closed")

    def _call(self, method: str, calls: Calls, is_write: bool, repeats: bool) -> dict[int, Reply]:
        group = None
        if method == "admit":
            [(_, is_writer, *_)] = calls.values()
            group = "writers" if is_writer else "samplers"
        pending = {
            shard: self._caller(shard, repeats, group).remote((method, method in _EXCLUSIVE, given))
            for shard, given in calls.items()
        }
        replies: dict[int, Reply] = {}
        errors: list[Exception] = []
        for shard, future in pending.items():
            try:
                reply = replies[shard] = ray.get(future)
            except (RayActorError, ActorUnschedulableError) as cause:
                errors.append(self._explain_death(shard, cause, repeats))
                continue
            if isinstance(reply.error, Error):
                errors.append(type(reply.error)(f"shard {shard}: {reply.error}"))
            elif reply.error is not None:
                errors.append(reply.error)
            elif is_write and not (method.startswith("update") and reply.value is None):
                with self._lock:
                    self._uncommitted.add((shard, reply.life, reply.epoch))
        if errors:
            raise errors[0]
        return replies

    def _caller(self, shard: int, repeats: bool, group: str | None) -> Any:
        if (caller := self._callers.get((shard, repeats, group))) is None:
            options = {"max_task_retries": _RETRIES if repeats else 0, "concurrency_group": group}
            caller = self._callers[shard, repeats, group] = self.actors[shard].call.options(
                **options
            )
        return caller

    def _explain_death(self, shard: int, cause: Exception, was_repeated: bool) -> Exception:
        if was_repeated:
            error = DisconnectedError(f"shard {shard} has been closed, or cannot be restarted")
            error.__cause__ = cause
            return error
        try:
            # Waits for the restart, so that the caller's next write goes through.
            self.ask(shard, "table_names")
        except Error as error:
            return error
        return DisconnectedError(
            f"shard {shard} was down during a write, which is not sent again since it may have "
            "landed; the shard is back"
        )

    def commit(self) -> None:
        with self._commit_lock:
            self._send_held()
            with self._lock:
                written, self._uncommitted = self._uncommitted, set()
            try:
                replies = self.call("on_database", dict.fromkeys(range(len(self)), ("commit",)))
            except BaseException:
                with self._lock:
                    self._uncommitted |= written
                raise
        now = {(shard, reply.life, reply.epoch) for shard, reply in replies.items()}
        if lost := sorted({shard for shard, _, _ in written - now}):
            raise DisconnectedError(
                f"shards {lost} have restarted or been restored, and may have lost what this "
                "handle wrote to them between its last commit and then; all else is committed"
            )
        self._report_failure()

    def note_restore(self, replies: Mapping[int, Reply], is_whole: bool) -> None:
        with self._lock:
            for shard, reply in replies.items():
                self._ledgers[shard].move_to(reply.epoch)
            # What the restore has kept it has committed, but only if the shard still had it.
            self._uncommitted = {
                (shard, life, epoch)
                for shard, life, epoch in self._uncommitted
                if not is_whole
                and (life != replies[shard].life or epoch + 1 < replies[shard].epoch)
            }

    def hand_over(self, shard: int, epoch: int, ids: Ids) -> Ids:
        """Notes a shard's ids as given to the caller, and returns them as the caller sees them."""
        with self._lock:
            self._ledgers[shard].hand_over(epoch, ids.ravel())
        return with_shard(ids, shard)

    def is_current(self, epochs: Iterable[tuple[int, int]]) -> bool:
        return all(epoch >= self._ledgers[shard].epoch for shard, epoch in epochs)

    def _with_epochs(self, table: str, routes: Mapping[int, Route], values: Calls) -> Calls:
        calls = {}
        with self._lock:
            for shard, (_, ids) in routes.items():
                ledger = self._ledgers[shard]
                ledger.count(len(ids))
                if ledger.has_stale(ids):
                    raise _stale([shard], "nothing was changed")
                calls[shard] = (table, ledger.epoch, ids, *values[shard])
        return calls

    def update(self, method: str, table: str, routes: Mapping[int, Route], values: Calls) -> int:
        """Sends each shard its ids with the epoch that they are of, and counts the live ones."""
        calls = self._with_epochs(table, routes, values)
        replies = self.call(method, calls, is_write=True)
        if refused := [shard for shard, reply in replies.items() if reply.value is None]:
            with self._lock:
                for shard in refused:
                    self._ledgers[shard].refuse(replies[shard].epoch, routes[shard].ids)
            raise _stale(refused, "only other shards were updated")
        return sum(reply.value for reply in replies.values())

    def hold_priorities(self, table: str, routes: Mapping[int, Route], values: Calls) -> None:
        """They go before this handle's next call, with the others that are held by then."""
        self._check_open()
        self._report_failure()
        calls = self._with_epochs(table, routes, values)
        with self._lock:
            for shard, call in calls.items():
                self._held.setdefault(shard, []).append(call)
            if self._timer is None:
                self._timer = threading.Timer(_LONGEST_HOLD_SECONDS, self._send_held)
                self._timer.start()

    def _send_held(self) -> None:
        with self._sending:
            with self._lock:
                held, self._held, timer, self._timer = self._held, {}, self._timer, None
            if timer is None:
                return
            timer.cancel()
            try:
                calls = {shard: (updates,) for shard, updates in held.items()}
                replies = self._call("update_each", calls, is_write=False, repeats=True)
            except Exception as error:
                self._unreported = error
                return
            with self._lock:
                # One that was refused keeps its old epoch, so the next commit says that it is lost.
                for shard, reply in replies.items():
                    self._uncommitted |= {(shard, reply.life, call[1]) for call in held[shard]}

    def _report_failure(self) -> None:
        if (error := self._unreported) is not None:
            self._unreported = None
            raise error


def _stale(shards: list[int], outcome: str) -> StaleIdsError:
    return StaleIdsError(
        f"the ids are from before a restore or crash of shards {shards}; {outcome}"
    )
