"""A wrapper that writes every agent's steps of a PettingZoo parallel environment to a table."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from . import Database, InvalidInputError, Table
from ._spaces import Fields, Flattener, check_was_reset, step_of

__all__ = ["Recorder"]

_ByAgent = dict[Any, Any]
_Tables = Table | Mapping[Any, Table] | Callable[[Any], Table | None]


@dataclass
class _Agent:
    number: int
    table: Table
    flatten_observation: Flattener
    flatten_action: Flattener
    observation: Fields = field(default_factory=dict)
    """Empty unless it is alive."""


def _as_function(tables: _Tables) -> Callable[[Any], Table | None]:
    if isinstance(tables, Table):
        return lambda _: tables
    return tables.get if isinstance(tables, Mapping) else tables


class Recorder(BaseParallelWrapper):
    """Records each agent's life as an episode of its own, so agents may come and end at any time.

    `table` is for all agents, or a mapping or function that gives each one's. An agent without a
    table is not recorded. An agent's number, which is its place in `possible_agents`, is the field
    `agent`, and its stream is `first_stream` plus that. The field `time` counts the environment's
    steps since its reset.
    """

    def __init__(self, env: ParallelEnv, table: _Tables, *, first_stream: int = 0) -> None:
        if not isinstance(env, ParallelEnv):
            raise InvalidInputError(
                "it records parallel environments; make one with parallel_env(), or with "
                "pettingzoo.utils.aec_to_parallel"
            )
        super().__init__(env)
        self._first_stream = first_stream
        self._table_of = _as_function(table)
        self._recorded: dict[Hashable, _Agent | None] = {}
        self._spaces: dict[tuple[Database, str], tuple[Hashable, Any]] = {}
        self._time: int | None = None
        known = list(getattr(env, "possible_agents", []))
        if known and isinstance(table, Mapping) and (unknown := table.keys() - set(known)):
            raise InvalidInputError(f"there is no agent {unknown.pop()!r}, only {known}")
        for name in known:
            self._agent(name)

    def _agent(self, name: Hashable) -> _Agent | None:
        if name in self._recorded:
            return self._recorded[name]
        table = self._table_of(name)
        agent = None
        if table is not None:
            spaces = self.env.observation_space(name), self.env.action_space(name)
            flatteners = Flattener("observation", spaces[0]), Flattener("action", spaces[1])
            outline = [flattener.outline for flattener in flatteners]
            other, expected = self._spaces.setdefault((table.database, table.name), (name, outline))
            if outline != expected:
                raise InvalidInputError(
                    f"the agents {other!r} and {name!r} differ in the shapes or types of their "
                    "spaces; give a mapping from agents to tables, with a table for each kind"
                )
            agent = _Agent(len(self._recorded), table, *flatteners)
        self._recorded[name] = agent
        return agent

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_ByAgent, _ByAgent]:
        observations, infos = self.env.reset(seed=seed, options=options)
        for agent in filter(None, self._recorded.values()):
            self._cut(agent)
        self._time = 0
        self._welcome(observations)
        return observations, infos

    def step(self, actions: _ByAgent) -> tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent]:
        check_was_reset(self._time is not None)
        alive = {name: one for name, one in self._recorded.items() if one and one.observation}
        taken = {
            name: agent.flatten_action(actions[name])
            for name, agent in alive.items()
            if actions.get(name) is not None
        }
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        for name, agent in alive.items():
            if name not in taken or name not in observations:
                self._cut(agent)
                continue
            after = agent.flatten_observation(observations[name])
            flags = bool(terminations[name]), bool(truncations[name])
            step = step_of(agent.observation, taken[name], after, rewards[name], *flags)
            step |= {"agent": np.int32(agent.number), "time": np.int32(self._time or 0)}
            agent.table.add(step, stream=self._first_stream + agent.number)
            agent.observation = {} if any(flags) else after
        self._time = (self._time or 0) + 1
        self._welcome(observations)
        return observations, rewards, terminations, truncations, infos

    def _welcome(self, observations: _ByAgent) -> None:
        for name in self.env.agents:
            agent = self._agent(name)
            if agent and not agent.observation and name in observations:
                agent.observation = agent.flatten_observation(observations[name])

    def _cut(self, agent: _Agent) -> None:
        agent.table.end_episode(self._first_stream + agent.number)
        agent.observation = {}
