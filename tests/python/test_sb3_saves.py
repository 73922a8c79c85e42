"""One run's saves and steps are safe from every other run, and take no more room than they need."""

import gc
import os
import shutil

import numpy as np
import pytest
import torch
from reference import make, write_hdf5
from stable_baselines3 import DQN

import replaydb
from replaydb.sb3 import ReplayBuffer

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_at(path, seed=0, buffer_size=1000, **options):
    return DQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"path": path, **options},
        buffer_size=buffer_size,
        learning_starts=10**6,
        policy_kwargs={"net_arch": [4]},
        seed=seed,
    )


def observations(table):
    return table.get(table.ids())["observation"].tolist()


def contents(path):
    with replaydb.open(path, readonly=True) as db:
        return observations(db.table()), [checkpoint.name for checkpoint in db.checkpoints()]


def run_a(path="a/run.replay"):
    """Saves at 20 and at 40 steps."""
    model = model_at(path, keep_last=2)
    for steps in (20, 40):
        model.learn(20, reset_num_timesteps=False).save_replay_buffer(f"a/buffer-{steps}")
    model.save("a/model")
    model.replay_buffer.table.database.close()
    return contents(path)


def test_a_save_loaded_at_another_path_starts_a_copy_and_leaves_the_original():
    a = run_a()
    for _ in range(2):
        model = model_at("b/run.replay", seed=1)
        assert model.replay_buffer.size() in (0, 32)
        model.load_replay_buffer("a/buffer-20")
        model.learn(12).save_replay_buffer("b/buffer")
        b, _ = contents("b/run.replay")
        assert (len(b), b[:20]) == (32, a[0][:20])
        assert contents("a/run.replay") == a


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("move", [shutil.copytree, os.rename])
def test_a_folder_that_was_copied_or_renamed_goes_on_in_its_own_file(tmp_path, move, is_absolute):
    a = run_a(tmp_path / "a/run.replay" if is_absolute else "a/run.replay")
    move("a", "b")
    for name, steps in [("buffer-20", 32), ("later", 44), ("later", 56)]:
        model = DQN.load("b/model", model_at("unused").env)
        model.load_replay_buffer(f"b/{name}")
        model.learn(12).save_replay_buffer("b/later")
        if steps == 44:
            model.save("b/model")
        assert len(contents("b/run.replay")[0]) == steps
    assert contents("a/run.replay") == a if move is shutil.copytree else not os.path.exists("a")


def test_a_load_does_not_replace_a_file_that_has_steps_of_its_own():
    run_a()
    model = model_at("b.replay").learn(8)
    with pytest.raises(replaydb.InvalidInputError, match="b.replay has steps.*new path"):
        model.load_replay_buffer("a/buffer-20")
    assert model.learn(4).replay_buffer.size() == 12


def test_a_model_with_no_path_does_not_train_in_the_saves_file():
    a = run_a()
    with pytest.raises(replaydb.InvalidInputError, match="a path of its own"):
        DQN("MlpPolicy", "CartPole-v1", buffer_size=10).load_replay_buffer("a/buffer-20")
    assert contents("a/run.replay") == a


def test_two_models_load_one_save_only_with_two_paths():
    run_a()
    first, second = model_at("a/run.replay"), model_at("b.replay")
    for model, steps in [(first, 4), (second, 8)]:
        model.load_replay_buffer("a/buffer-40")
        model.learn(steps)
    with pytest.raises(replaydb.InvalidInputError, match="in use by another buffer"):
        model_at("a/run.replay").load_replay_buffer("a/buffer-40")
    assert (first.replay_buffer.size(), second.replay_buffer.size()) == (44, 48)
    first.load_replay_buffer("a/buffer-20")
    assert (first.learn(4).replay_buffer.size(), second.replay_buffer.size()) == (24, 48)


def test_the_model_that_saved_gives_way_to_the_one_that_loads():
    saver, loader = model_at("run.replay").learn(20), model_at("run.replay")
    saver.save_replay_buffer("buffer")
    loader.load_replay_buffer("buffer")
    for use in [lambda: saver.learn(4), saver.replay_buffer.reset]:
        with pytest.raises(replaydb.InvalidInputError, match="loaded or cleared by another"):
            use()
    assert loader.learn(4).replay_buffer.size() == 24


def test_a_save_is_loaded_into_a_buffer_of_the_models_size():
    model = model_at("run.replay", buffer_size=12)
    model.learn(20).save_replay_buffer("buffer")
    saved = observations(model.replay_buffer.table)
    smaller = model_at("run.replay", buffer_size=4)
    with pytest.warns(UserWarning, match="evicted 8 steps"):
        smaller.load_replay_buffer("buffer")
    assert observations(smaller.replay_buffer.table) == saved[-4:]
    del smaller
    larger = model_at("run.replay", buffer_size=24)
    larger.load_replay_buffer("buffer")
    buffer = larger.learn(8).replay_buffer
    assert observations(buffer.table)[:12] == saved
    assert (buffer.size(), buffer.pos, buffer.full, buffer.buffer_size) == (20, 20, False, 24)
    assert larger.learn(8).replay_buffer.size() == 24


def test_a_save_is_freed_once_it_is_overwritten_but_not_when_it_is_renamed():
    model = model_at("run.replay", buffer_size=8)
    for turn in range(6):
        model.learn(8).save_replay_buffer("latest")
        if turn == 1:
            os.rename("latest.pkl", "renamed.pkl")
            renamed = observations(model.replay_buffer.table)
        if turn == 3:
            shutil.copy("latest.pkl", "copied.pkl")
    latest, saves = contents("run.replay")
    assert len(saves) == 2
    for name, expected in [("renamed", renamed), ("latest", latest)]:
        model.load_replay_buffer(name)
        assert observations(model.replay_buffer.table) == expected
    with pytest.raises(replaydb.NotFoundError, match="saved over"):
        model.load_replay_buffer("copied")


def test_saves_that_are_moved_off_through_one_name_all_stay():
    model = model_at("run.replay")
    for turn in range(1, 4):
        model.learn(100).save_replay_buffer("draft")
        shutil.copy("draft.pkl", f"{turn}.pkl")
        os.remove("draft.pkl")
    for turn in range(1, 4):
        model.load_replay_buffer(str(turn))
        assert model.replay_buffer.size() == 100 * turn


def test_a_loaded_model_does_not_clear_its_own_steps():
    model = model_at("run.replay", existing="clear").learn(8)
    model.save("model")
    model.replay_buffer.table.database.close()
    assert DQN.load("model").replay_buffer.size() == 8
    asked = {"path": "run.replay", "existing": "clear"}
    assert DQN.load("model", replay_buffer_kwargs=asked).replay_buffer.size() == 0


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_loaded_buffer_has_the_models_n_steps():
    model_at("a.replay", n_steps=3).learn(8).save_replay_buffer("buffer")
    model = model_at("b.replay")
    model.load_replay_buffer("buffer")
    assert model.replay_buffer.sample(4).discounts is None


def test_a_load_keeps_what_the_command_has_imported_since(cli, tmp_path):
    model = model_at(cli.db).learn(20)
    model.save_replay_buffer("buffer")
    model.replay_buffer.table.database.close()
    arrays = make(rows=30, shape=(4,), dtype=np.float32) | {"actions": np.zeros(30, np.int64)}
    cli.run("import", write_hdf5(tmp_path / "data", arrays))
    model = model_at(cli.db)
    with pytest.warns(replaydb.ResumeWarning, match="imported into"):
        model.load_replay_buffer("buffer")
    assert model.learn(4).replay_buffer.size() == 54


def test_keep_last_deletes_no_save_of_another_run():
    _, saves = run_a()
    model = model_at("a/run.replay", existing="clear", keep_last=1)
    for name in "xyz":
        model.learn(4).save_replay_buffer(name)
    steps, now = contents("a/run.replay")
    assert (len(steps), now[:-1]) == (12, saves)


def test_a_second_seed_does_not_train_on_the_firsts_steps_unasked():
    first = model_at("run.replay").learn(20)
    for is_first_alive in (True, False):
        with pytest.raises(replaydb.InvalidInputError, match="load a save.*existing='keep'"):
            model_at("run.replay", seed=1).learn(4)
        if is_first_alive:
            del first
            gc.collect()
    assert model_at("run.replay", existing="keep").learn(4).replay_buffer.size() == 24
    assert model_at("run.replay", existing="clear").learn(4).replay_buffer.size() == 4


@pytest.mark.filterwarnings("ignore:.*keeps its capacity")
def test_clearing_another_runs_steps_takes_no_imported_ones(cli, tmp_path):
    arrays = make(rows=30, shape=(4,), dtype=np.float32) | {"actions": np.zeros(30, np.int64)}
    cli.run("import", write_hdf5(tmp_path / "data", arrays))
    assert model_at(cli.db, existing="clear").learn(4).replay_buffer.size() == 34
    with pytest.raises(replaydb.InvalidInputError, match="imported steps"):
        model_at(cli.db, existing="clear").learn(4)
    assert len(contents(cli.db)[0]) >= 30


def test_saves_are_no_checkpoints_for_a_trainer_to_resume_from():
    model = model_at("run.replay").learn(8)
    model.save_replay_buffer("buffer")
    assert model.replay_buffer.table.database.resume() is None
