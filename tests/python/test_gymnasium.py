"""The recorders against a log that each environment keeps of its own steps."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import replaydb
from replaydb.gymnasium import Recorder, VectorRecorder

BOX = spaces.Box(-1, 1, (2, 3))
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (4, 4), np.uint8),
    rest=spaces.Tuple((spaces.Discrete(5, start=-2), spaces.Dict(bits=spaces.MultiBinary(3)))),
    mission=spaces.Text(5),
)
PAIR = spaces.Tuple((spaces.MultiDiscrete([3, 4]), spaces.Box(0, 1, (), np.float64)))
SPACES = [(BOX, spaces.Discrete(3)), (spaces.Discrete(1000), BOX), (NESTED, PAIR), (PAIR, NESTED)]


def flat(name, value):
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, inner in items for k, v in flat(f"{name}/{key}", inner).items()}
    return {name: np.asarray(value).tolist()}


class Logged(gymnasium.Env):
    """Random observations and ends. `episodes` has every real step."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.episodes.append([])
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        step = flat("observation", self.observation) | flat("action", action)
        if isinstance(self.observation, np.ndarray):
            self.observation[...] = self.observation_space.sample()
        else:
            self.observation = self.observation_space.sample()
        reward = int(self.np_random.integers(2**20))
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        self.episodes[-1].append(step | flat("next_observation", self.observation))
        return (
            copy.deepcopy(self.observation) if terminated or truncated else self.observation,
            reward,
            terminated,
            truncated,
            {},
        )


def assert_recorded(table, logs):
    expected = [episode for log in logs for episode in log if episode]
    recorded = []
    for episode in table.episodes():
        columns = {name: values.tolist() for name, values in table.episode(episode.id).items()}
        recorded.append([{k: v[t] for k, v in columns.items()} for t in range(episode.length)])
    assert len(expected) > 10
    assert {e[0]["reward"]: e for e in recorded} == {e[0]["reward"]: e for e in expected}


@pytest.mark.parametrize("autoresets", [False, True])
@pytest.mark.parametrize("both_spaces", SPACES)
def test_one_environment(table, both_spaces, autoresets):
    logged = Logged(*both_spaces)
    env = Recorder(gymnasium.wrappers.Autoreset(logged) if autoresets else logged, table, stream=2)
    env.reset(seed=0)
    for step in range(1, 100):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if step % 9 == 0 or ((terminated or truncated) and not autoresets):
            env.reset()
    assert_recorded(table, [logged.episodes])


def drive(env, mode, seed):
    """Steps, with some environments reset by hand now and then, and all of them too."""
    env.reset(seed=seed)
    for step in range(1, 80):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        mask = (np.arange(env.num_envs) == step % 7) | (
            (terminated | truncated) & (mode == AutoresetMode.DISABLED)
        )
        if step % 10 == 0:
            env.reset()
        elif mask.any():
            env.reset(options={"reset_mask": mask})
        yield


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("both_spaces", SPACES)
def test_two_vector_environments_in_one_table(table, both_spaces, mode):
    envs = [
        SyncVectorEnv([lambda: Logged(*both_spaces)] * 3, autoreset_mode=mode, copy=False)
        for _ in range(2)
    ]
    recorders = [VectorRecorder(env, table, first_stream=3 * i) for i, env in enumerate(envs)]
    list(zip(drive(recorders[0], mode, 0), drive(recorders[1], mode, 10), strict=True))
    assert_recorded(table, [log for env in envs for log in env.get_attr("episodes")])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_environments_in_forked_processes(table, mode):
    env = AsyncVectorEnv([lambda: Logged(BOX, PAIR)] * 2, autoreset_mode=mode, context="fork")
    recorder = VectorRecorder(env, table)
    list(drive(recorder, mode, 0))
    assert_recorded(table, env.get_attr("episodes"))
    env.close()


def test_recorded_cartpole_can_join_its_dataset(table, datasets):
    table.import_dataset(datasets / "cartpole.hdf5")
    env = VectorRecorder(gymnasium.make_vec("CartPole-v1", 4), table)
    env.reset(seed=0)
    real_steps = sum(env.step(env.action_space.sample())[1].sum() for _ in range(100))
    assert len(table) == 7525 + real_steps < 7525 + 400


def test_what_cannot_be_recorded_is_refused(table):
    with pytest.raises(replaydb.InvalidInputError, match="observation/0.*Sequence"):
        Recorder(Logged(spaces.Tuple([spaces.Sequence(BOX)]), BOX), table)
    env = Recorder(Logged(BOX, spaces.Discrete(3)), table)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(replaydb.InvalidInputError, match="action.*1.5"):
        env.step(1.5)


def test_steps_past_a_time_limit_are_not_taken_for_fillers(table):
    env = Recorder(gymnasium.make("Pendulum-v1", max_episode_steps=5), table)
    env.reset()
    for _ in range(8):
        env.step(env.action_space.sample())
    assert len(table) == 8


def test_an_environment_that_resets_in_the_same_step_without_saying_so_is_refused(table):
    class Undeclared(gymnasium.vector.VectorEnv):
        num_envs, single_observation_space = 1, spaces.Discrete(9)
        single_action_space = single_observation_space

        def reset(self, **_):
            return np.array([0]), {}

        def step(self, _):
            return np.array([0]), [1.0], [True], [False], {"final_obs": [8]}

    envs = VectorRecorder(Undeclared(), table)
    envs.reset()
    with pytest.raises(replaydb.InvalidInputError, match="SAME_STEP"):
        envs.step([0])
    assert len(table) == 0
