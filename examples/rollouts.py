"""Keeps groups of language-model rollouts as episodes, and trains on each group once.

python examples/rollouts.py rollouts.replay

A step is one completion, and an episode has all the completions of one prompt. The "model" only
has a chance for each token, and learns to say token 1. Kill it at any point and run it again: it
ends with the same weights, since a checkpoint holds the weights and the queue from one moment.
"""

import argparse
import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import replaydb

VOCABULARY, END, WANTED = 8, 0, 1
LONGEST = 32
GROUP_SIZE = 6
# More groups are made than trained on, as when generation runs ahead, so some grow old.
MADE_PER_UPDATE, TRAINED_PER_UPDATE = 3, 2
OLDEST_LAG = 2

SCHEMA = {
    "prompt": ("int64", ()),
    "tokens": ("int32", (None,)),
    "log_probabilities": ("float32", (None,)),
    "reward": ("float32", ()),
}


@dataclass
class Progress:
    logits: list[float] = field(default_factory=lambda: [0.0] * VOCABULARY)
    version: int = 0
    prompts: int = 0
    trained: list[int] = field(default_factory=list)
    expired: int = 0

    def chances(self) -> NDArray[np.float64]:
        weights = np.exp(self.logits)
        return np.asarray(weights / weights.sum())


def add_group(table: replaydb.Table, progress: Progress) -> None:
    random, chances = np.random.default_rng(progress.prompts), progress.chances()
    completions = []
    for tokens in random.choice(VOCABULARY, (GROUP_SIZE, LONGEST), p=chances):
        ends = np.flatnonzero(tokens == END)
        completions.append(tokens[: ends[0] + 1] if len(ends) else tokens)
    group = {
        "prompt": np.full(GROUP_SIZE, progress.prompts),
        "tokens": completions,
        "log_probabilities": [np.log(chances[tokens]) for tokens in completions],
        "reward": [np.mean(tokens == WANTED) for tokens in completions],
    }
    table.extend(group)
    table.end_episode(attributes={"policy_version": progress.version})
    progress.prompts += 1


def learn(batch: replaydb.Batch[Any], progress: Progress) -> None:
    """Each completion is measured against the others of its group."""
    rewards, _ = batch["reward"].padded()
    tokens, mask = batch["tokens"].padded()
    old, _ = batch["log_probabilities"].padded()
    chances = progress.chances()
    advantages = rewards - rewards.mean(axis=1, keepdims=True)
    ratios = np.minimum(chances[tokens] / np.exp(old), 1.2)
    pulls = np.bincount(tokens[mask], (advantages[..., None] * ratios)[mask], VOCABULARY)
    progress.logits = (progress.logits + 0.01 * (pulls - pulls.sum() * chances)).tolist()
    progress.trained += [int(prompts[0]) for prompts in batch["prompt"]]
    progress.version += 1


def train(db: replaydb.Database, updates: int) -> Progress:
    table = db.table("groups", schema=SCHEMA, max_times_sampled=1)
    sampler = table.sampler("trainer", whole_episodes=True, strategy="fifo")
    progress = Progress(**json.loads(db.resume() or "{}"))

    def save() -> None:
        name = f"prompt-{progress.prompts}-version-{progress.version}"
        db.checkpoint(name, json.dumps(asdict(progress)).encode(), keep_last=2)

    while progress.version < updates:
        while progress.prompts < MADE_PER_UPDATE * (progress.version + 1):
            add_group(table, progress)
            save()
        oldest = progress.version - OLDEST_LAG
        stale = [one for one in table.episodes() if int(one.attributes["policy_version"]) < oldest]
        progress.expired += table.remove_episodes(stale)
        learn(sampler.sample(TRAINED_PER_UPDATE), progress)
        save()
        if progress.version % 10 == 0:
            print(f"version {progress.version}: {progress.chances()[WANTED]:.2f}", flush=True)
    return progress


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db")
    parser.add_argument("--updates", type=int, default=200)
    arguments = parser.parse_args()
    with replaydb.open(arguments.db) as db:
        done = train(db, arguments.updates)
        waiting = db.table("groups").num_episodes
    print(f"{done.prompts} groups: {len(done.trained)} trained on, ", end="")
    print(f"{done.expired} too old, {waiting} waiting")
    print(f"chance of the wanted token {done.chances()[WANTED]:.2f}")
    print("weights", hashlib.sha256(np.array(done.logits).tobytes()).hexdigest()[:16])
