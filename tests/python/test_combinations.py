"""Slices, strides, stacks, windows, n-step returns and hindsight in combination, against a plain
model that keeps each episode as NumPy arrays."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from conftest import ROOT
from numcodecs import Zstd
from numpy.testing import assert_allclose, assert_array_equal

import replaydb

ACHIEVED, DESIRED = "observation/achieved_goal", "observation/desired_goal"
GAMMA = 0.5
SAME = {"fields": None, "slice_length": None, "n_step": None, "frame_stack": None, "windows": {}}


@dataclass(eq=False)
class Episode:
    has_next: bool
    steps: list = field(default_factory=list)
    is_over: bool = False
    is_terminated: bool = False
    sequel: "Episode | None" = None


def achieved(number):
    """What a step reaches, so that a goal says which step it is from."""
    return number + 0.5


def new_reward(reached, desired, rows):
    assert reached.shape == desired.shape == rows["action"].shape == rows.ids.shape
    assert_array_equal(rows["action"], rows.ids)
    assert_array_equal(rows[DESIRED], rows[f"next_{DESIRED}"])
    return desired - reached + rows["reward"]


class Model:
    """Writes steps on three streams, and numbers them. A step's action is its number."""

    def __init__(self, table, gives_next):
        self.table, self.gives_next = table, gives_next
        self.random, self.open, self.places = np.random.default_rng(0), [None] * 3, []
        self.left, self.numbers = [0] * 3, {}

    def write(self, count):
        for stream in self.random.integers(0, 3, count).tolist():
            episode, number = self.open[stream], len(self.places)
            if episode is None or episode.is_over:
                self.open[stream] = Episode(self.gives_next)
                if episode:
                    episode.sequel = self.open[stream]
                episode, self.left[stream] = self.open[stream], self.random.choice([1, 2, 4, 9, 60])
            self.places.append((episode, len(episode.steps)))
            episode.steps.append(number)
            self.left[stream] -= 1
            episode.is_over = self.left[stream] == 0
            episode.is_terminated = episode.is_over and self.random.random() < 0.5
            names = [ACHIEVED, DESIRED, "action", "reward", "terminated", "truncated"]
            names += [f"next_{ACHIEVED}", f"next_{DESIRED}"] * self.gives_next
            step = {name: self.stored(name, episode, len(episode.steps) - 1) for name in names}
            self.numbers[self.table.add(step, stream=stream, priority=self.random.random())] = (
                number
            )
        self.live = set(self.numbers_of(self.table.ids()))

    def numbers_of(self, ids):
        return [self.numbers[step_id] for step_id in ids.tolist()]

    def stored(self, name, episode, t):
        is_end = episode.is_over and t == len(episode.steps) - 1
        if name == f"next_{ACHIEVED}" and (episode.has_next or t + 1 < len(episode.steps)):
            return np.float64(achieved(episode.steps[t]))
        return {
            ACHIEVED: np.float64(achieved(episode.steps[t - 1]) if t else -1 - episode.steps[0]),
            DESIRED: np.float64(-7),
            "action": np.int64(episode.steps[t]),
            "reward": np.float32(episode.steps[t] % 5 + 1),
            "terminated": np.bool(is_end and episode.is_terminated),
            "truncated": np.bool(is_end and not episode.is_terminated),
            "is_first": np.bool(t == 0),
        }[name.removeprefix("next_")]

    def is_live(self, episode, t):
        return 0 <= t < len(episode.steps) and episode.steps[t] in self.live

    def is_transition(self, episode, t):
        has_next = episode.has_next or episode.is_terminated or t + 1 < len(episode.steps)
        return self.is_live(episode, t) and has_next

    def run(self, episode, t, most):
        """The transitions of an n-step return."""
        steps = []
        while len(steps) < most and self.is_transition(episode, t + len(steps)):
            steps.append(t + len(steps))
        return steps


class Expected:
    """What a sampler with these options must give, from the definitions."""

    def __init__(self, model, options):
        self.model, self.options = model, SAME | options
        self.length, self.n = self.options["slice_length"], self.options["n_step"]
        is_plain = not (self.length or self.options["windows"])
        is_in_slices = self.length and model.gives_next and not self.options["windows"]
        self.needs_next = bool(self.n or "hindsight" in options or is_plain or is_in_slices)

    def window(self, name):
        windows = self.options["windows"]
        return next((w for w in windows if name == w or name.startswith(w + "/")), None)

    def is_of_transitions(self, name):
        has_new_rewards = bool(self.n or "hindsight" in self.options)
        return name.startswith("next_") or (has_new_rewards and name.split("_")[0] == "reward")

    def is_at_horizon(self, name):
        return bool(self.n) and name.startswith(("next_", "terminated", "truncated"))

    def slice(self, number):
        """Its steps, with `None` for padding; or `None` if there is no such slice."""
        (episode, t), steps, model = self.model.places[number], [], self.model
        is_usable = model.is_transition if self.needs_next else model.is_live
        while len(steps) < (self.length or 1):
            if is_usable(episode, t):
                steps.append((episode, t))
                t += 1
            elif self.options.get("across_episodes") and t == len(episode.steps) and episode.sequel:
                episode, t = episode.sequel, 0
            else:
                break
        missing = (self.length or 1) - len(steps)
        # What is left of the episode is at most a last step that is no transition.
        is_at_end = episode.is_over and all(
            model.is_live(episode, later) for later in range(t, len(episode.steps))
        )
        if missing and not (steps and self.options.get("pad") and is_at_end):
            return None
        return steps + [None] * missing

    def knows(self, episode, t):
        """Whether no padding around a step would stand for one that is gone or still to come."""
        depth = self.options["frame_stack"] or 1
        behind, ahead = depth - 1, 0
        for name, offsets in self.options["windows"].items():
            behind = max(behind, (depth - 1) * ("observation" in name) - min(offsets))
            lead = self.n - 1 if self.is_at_horizon(name) and max(offsets) > 0 else 0
            ahead = max(ahead, max(offsets) + lead)
            last = t + max(offsets) + lead
            if self.is_of_transitions(name) and last >= t and not episode.is_over:
                if not self.model.is_transition(episode, last):
                    return False
        stop = min(t + ahead + 1, len(episode.steps)) if episode.is_over else t + ahead + 1
        return all(self.model.is_live(episode, u) for u in range(max(t - behind, 0), stop))

    def can_draw(self, number):
        steps, stride = self.slice(number), self.options.get("stride", 1)
        episode, t = self.model.places[number]
        if steps is None or t % stride or not all(self.knows(*s) for s in steps if s):
            return False
        if steps[-1] is not None or t < stride:
            return True
        # A padded slice is only for an end that the one before it does not reach.
        before = episode.steps[t - stride]
        is_joined = all(self.model.is_live(episode, u) for u in range(t - stride, t))
        real = sum(step is not None for step in steps)
        has_before = is_joined and self.knows(*self.model.places[before])
        return not (has_before and real + stride <= self.length)

    def value(self, name, episode, t, goal):
        if goal is not None and name.endswith(DESIRED):
            return np.float64(goal)
        stored = self.model.stored(name, episode, t)
        if goal is not None and name == "reward":
            return stored + np.float32(goal - self.model.stored(f"next_{ACHIEVED}", episode, t))
        return stored

    def cell(self, name, episode, t, goal):
        depth = self.options["frame_stack"]
        if self.n and name in ("reward", "discount", "reward_mask"):
            run = self.model.run(episode, t, self.n)
            rewards = np.float32([self.value("reward", episode, u, goal) for u in run])
            if name == "discount":
                is_terminal = self.model.stored("terminated", episode, run[-1])
                return np.float32(0 if is_terminal else GAMMA ** len(run))
            if self.options.get("sum_rewards", True):
                return np.float32(rewards @ GAMMA ** np.arange(len(run)))
            padded = np.pad(rewards, (0, self.n - len(run)))
            return padded if name == "reward" else np.arange(self.n) < len(run)
        if not (depth and "observation" in name):
            return self.value(name, episode, t, goal)
        own = name.removeprefix("next_")
        times = np.arange(t - depth + 1, t + 1)
        frames = np.array([self.value(own, episode, max(u, 0), goal) for u in times])
        frames[(times < 0) & (self.options.get("frame_pad") == "zero")] = 0
        return frames if own == name else np.append(frames[1:], self.value(name, episode, t, goal))

    def array(self, name, episode, t, goal):
        """For one step of a sample, with its window's mask."""
        if self.is_at_horizon(name):
            t = self.model.run(episode, t, self.n)[-1]
        if self.window(name) is None:
            return self.cell(name, episode, t, goal), None
        is_real = self.model.is_transition if self.is_of_transitions(name) else self.model.is_live
        real = [u for u in range(len(episode.steps)) if is_real(episode, u)] or [t]
        times = t + np.array(self.options["windows"][self.window(name)])
        mask = np.array([is_real(episode, u) for u in times])
        cells = [self.cell(name, episode, u, goal) for u in times.clip(0, real[-1])]
        cells = np.array(cells)
        cells[~mask & (self.options.get("window_pad") == "zero")] = 0
        return cells, mask

    def goal(self, batch, row, place, episode, first):
        """Reads a relabelled step's goal from the batch, and checks that it may have that."""
        cells = (batch[DESIRED][row, place] if self.length else batch[DESIRED][row]).ravel()
        goal, model = cells[-1], self.model
        times = [u for u in range(len(episode.steps)) if model.is_transition(episode, u)]
        times = times[-1:] if self.options["hindsight"] == "final" else times[times.index(first) :]
        assert goal in [model.stored(f"next_{ACHIEVED}", episode, u) for u in times]
        return goal

    def check(self, sampler):
        drawable = [number for number in sorted(self.model.live) if self.can_draw(number)]
        assert sampler.num_eligible == len(drawable)
        if not drawable:
            return 0
        batch = sampler.sample(min(len(drawable), 60))
        assert set(self.model.numbers_of(batch.ids)) <= set(drawable)
        for row, number in enumerate(self.model.numbers_of(batch.ids)):
            goals = {}
            for place, step in enumerate(self.slice(number)):
                at = (row, place) if self.length else row
                if step is None:
                    assert not batch.mask[at] and not any(a[at].any() for a in batch.values())
                    continue
                if batch.relabelled is not None and batch.relabelled[row]:
                    goals[step[0]] = goals.get(step[0]) or self.goal(batch, row, place, *step)
                for name, array in batch.items():
                    values, mask = self.array(name, *step, goals.get(step[0]))
                    assert (array[at].shape, array.dtype) == (values.shape, values.dtype), name
                    assert_allclose(array[at], values, 1e-6, err_msg=name)
                    if mask is not None:
                        assert_array_equal(batch.masks[self.window(name)][at], mask, strict=True)
        return len(drawable)


HINDSIGHT = {"hindsight": "future", "compute_reward": new_reward}
RETURNS = {"n_step": 3, "gamma": GAMMA}
CHUNKS = {"windows": {"action": range(3)}}
HISTORY = {"windows": {"observation": [-2, 0], "next_observation": [-2, 0], "action": range(4)}}
COMBINATIONS = {
    "action chunks": CHUNKS | RETURNS,
    "chunks with their rewards": CHUNKS | RETURNS | {"sum_rewards": False, "window_pad": "zero"},
    "histories at the horizon": HISTORY | RETURNS,
    "windows of returns": {"windows": {"reward": [-1, 1], "next_observation": [2]}} | RETURNS,
    "windows of stacks": HISTORY | {"frame_stack": 3, "frame_pad": "zero"},
    "slices of returns": {"slice_length": 5, "pad": True, "frame_stack": 2} | RETURNS,
    "slices of windows": {"slice_length": 3} | HISTORY,
    "long slices of windows": {"slice_length": 7, "across_episodes": True} | CHUNKS | RETURNS,
    "windows of beginnings": {"slice_length": 6, "across_episodes": True, "window_pad": "zero"}
    | {"windows": {"is_first": [-1, 0, 1]}},
    "stride": {"slice_length": 4, "stride": 3},
    "stride past the slice": {"slice_length": 2, "stride": 5, "pad": True, "frame_stack": 2},
    "padded stride": {"slice_length": 6, "stride": 4, "pad": True},
    "stride across episodes": {"slice_length": 6, "stride": 2, "across_episodes": True},
    "hindsight returns": HINDSIGHT | RETURNS,
    "hindsight rewards": HINDSIGHT | RETURNS | {"sum_rewards": False, "hindsight": "final"},
    "hindsight stacks": HINDSIGHT | {"frame_stack": 3, "frame_pad": "zero"},
    "hindsight slices": HINDSIGHT | {"slice_length": 4, "pad": True},
    "hindsight across episodes": HINDSIGHT | {"slice_length": 6, "across_episodes": True},
    "hindsight windows": HINDSIGHT | {"windows": {"observation": [-1, 0], "reward": [0, 1]}},
    "everything": HINDSIGHT | RETURNS | CHUNKS | {"slice_length": 3, "stride": 2, "frame_stack": 2},
}
SERVED = ["hindsight rewards", "hindsight windows", "everything"]
CASES = [
    pytest.param(options, id=name, marks=[pytest.mark.embedded_only] * (name not in SERVED))
    for name, options in COMBINATIONS.items()
]


@pytest.mark.also_served
@pytest.mark.parametrize("gives_next", [True, False])
@pytest.mark.parametrize("options", CASES)
def test_while_the_ring_turns_and_after_a_restore(db, options, gives_next):
    model = Model(db.table(capacity=120), gives_next)
    expected, early = Expected(model, options), model.table.sampler(seed=0, **options)
    drawable = 0
    for count in [5, 60, 1, 1, 200, 1, 2]:
        model.write(count)
        drawable += expected.check(early)
    db.checkpoint("here")
    model.table.clear()
    db.restore(keep_open=True)
    assert drawable > 40 and expected.check(model.table.sampler(seed=1, **options))


@pytest.mark.parametrize("name", ["stride", "padded stride", "stride across episodes"])
def test_strides_stay_in_step_when_steps_go_from_the_middle(db, name):
    options = COMBINATIONS[name] | {"slice_length": 2}
    model = Model(db.table(capacity=100, remover="min_heap"), gives_next=True)
    early = model.table.sampler(seed=0, **options)
    # So many steps make the table repack itself, which leaves the removed ones behind.
    for _ in range(12):
        model.write(150)
        Expected(model, options).check(early)
    db.checkpoint("here")
    model.table.clear()
    db.restore(keep_open=True)
    assert Expected(model, options).check(model.table.sampler(seed=0, **options))


def test_a_stride_counts_from_a_beginning_that_the_log_has_forgotten(db):
    table = db.table(capacity=20)
    for t in range(3000):
        table.add_vector({"t": [t, t]}, autoreset="disabled")
    db.checkpoint("here")
    table.clear()
    db.restore(keep_open=True)
    batch = table.sampler(slice_length=2, stride=7).sample(50)
    assert set(batch["t"][:, 0]) == {2996}


def test_a_restore_does_not_shift_the_strides_in_a_file_of_format_1(tmp_path):
    packed = (ROOT / "tests/fixtures/format-1-runs/ring.zst").read_bytes()
    (tmp_path / "ring").write_bytes(Zstd().decode(packed))
    with replaydb.open(tmp_path / "ring", keep_open=True) as db:
        table, options = db.table(), {"slice_length": 2, "stride": 7, "seed": 0}
        for t in range(2500, 3300):
            table.add_vector({"t": [t, t]}, autoreset="disabled")
        db.checkpoint("here")
        before = table.sampler(**options).sample(50)["t"]
        table.clear()
        db.restore(keep_open=True)
        assert_array_equal(table.sampler(**options).sample(50)["t"], before)


def test_a_queue_takes_only_slices_of_returns_that_empty_it(db):
    table = db.table(rate_limiter=replaydb.Queue(12), max_times_sampled=1)
    options = {"strategy": "fifo", "slice_length": 3} | RETURNS
    with pytest.raises(replaydb.InvalidInputError, match="pad the slices"):
        table.sampler(across_episodes=True, **options)
    sampler = table.sampler(pad=True, **options)
    for t in range(60):
        table.add({"observation": t, "reward": 1, "truncated": t % 6 == 5}, timeout=0)
        while sampler.num_eligible:
            sampler.sample(1)
    assert len(table) == 0


def test_slicing_by_episode_is_uniform_over_the_strides_of_each(table):
    table.extend({"t": [*range(10), *range(3)], "terminated": [0] * 9 + [1, 0, 0, 1]})
    batch = table.sampler(slice_length=2, stride=4, slice_by="episode", seed=0).sample(300)
    chances = dict(zip(batch.ids.tolist(), batch.probabilities, strict=True))
    assert chances == pytest.approx({0: 1 / 6, 4: 1 / 6, 8: 1 / 6, 10: 1 / 2})


@pytest.mark.also_served
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_mix_rewards_each_sampler_by_its_own_returns(db, prefetch):
    table = db.table()
    model = Model(table, gives_next=True)
    model.write(200)
    options = [RETURNS, HINDSIGHT | RETURNS | {"n_step": 2}, HINDSIGHT | RETURNS]
    mix = replaydb.mix({table.sampler(seed=seed, **o): 1 for seed, o in enumerate(options)})
    batches = mix.batches(30, prefetch=prefetch)
    for batch in [next(batches) for _ in range(3)]:
        assert batch.relabelled[batch.source > 0].any()
        for row, source in enumerate(batch.source):
            goal = batch[DESIRED][row] if batch.relabelled[row] else None
            step = model.places[batch.ids[row]]
            reward, _ = Expected(model, options[source]).array("reward", *step, goal)
            assert_allclose(batch["reward"][row], reward, 1e-6)
