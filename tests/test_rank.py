"""The one-pass `rank` head: what its scores may depend on, its sampled loss, and its way through the commands."""

import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from helpers import PROGRAM
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import call
from safetensors.torch import load_file

from visdial_repro.base.errors import InputError
from visdial_repro.contract.processes import leave
from visdial_repro.data.ragged import Ragged
from visdial_repro.data.toy_world import sample_data
from visdial_repro.engine.training import train
from visdial_repro.replication.benchmark import JOBS
from visdial_repro.replication.recipes import PROFILES, get_recipe
from visdial_repro.replication.recording import rows_to_compute
from visdial_repro.replication.targets import TARGETS
from visdial_repro.utc.config import TINY
from visdial_repro.utc.decoder import answer_tree
from visdial_repro.utc.rank_model import UtcRank
from visdial_repro.utc.sampled_options import chances_of
from visdial_repro.utc.shared_decoder import SharedDecoder

DEEP = {"text_layers": 3, "vision_layers": 2, "co_layers": 3, "joins": "0:0,2:1,2:2"}


@cache
def train_split():
    return sample_data().split("train")


def fresh(**changes):
    torch.manual_seed(0)
    return UtcRank.create(replace(TINY, **changes), train_split(), {}).eval()


shared_model = cache(fresh)


def with_dialogs(**changes):
    return replace(train_split(), dialogs=replace(train_split().dialogs, **changes))


def scores_of(model, rounds, options, head="rank"):
    """Score some rounds, each with its own list of options."""
    table = np.full((480, max(map(len, options))), -1)
    for round_, own in zip(rounds, options, strict=True):
        table[round_, : len(own)] = own
    return next(model.scores(with_dialogs(options=table), [np.array(rounds)], head))


@settings(max_examples=12)
@given(
    st.dictionaries(st.integers(0, 479), st.lists(st.integers(0, 99), min_size=1, max_size=5), min_size=1, max_size=3),
    st.sampled_from(["rank", "gen"]),
    st.sampled_from([{}, DEEP]),
)
@torch.no_grad()
def test_a_score_depends_on_no_other_option_nor_their_order_nor_the_batch(offered, head, shape):
    model = shared_model(**shape)
    together = scores_of(model, list(offered), list(offered.values()), head)
    for row, (round_, options) in zip(together, offered.items(), strict=True):
        alone = torch.cat([scores_of(model, [round_], [[option]], head)[0] for option in options])
        torch.testing.assert_close(row[: len(options)], alone, atol=1e-4, rtol=0)
        assert row[len(options) :].isneginf().all()


@torch.no_grad()
def test_a_score_reads_the_image_and_the_earlier_rounds_but_no_later_answer():
    model, split, third = shared_model(), train_split(), [np.array([2])]
    before = next(model.scores(split, third, "rank"))
    for round_, matters in ((0, True), (1, True), (2, False), (3, False)):
        altered = with_dialogs(answer=np.where(np.arange(480) == round_, 0, split.dialogs.answer))
        assert torch.equal(next(model.scores(altered, third, "rank")), before) != matters
    other_image = with_dialogs(image_ids=np.roll(split.dialogs.image_ids, 1))
    assert not torch.allclose(next(model.scores(other_image, third, "rank")), before)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=12), st.integers(1, 14))
def test_chances_are_proportional_to_the_weights_until_they_reach_one(lengths, count):
    weights = np.array([[1 / length if length else 0.0 for length in lengths]])
    chances = chances_of(weights, count)
    assert chances.sum() == pytest.approx(min(count, np.count_nonzero(weights)))
    assert chances.max() <= 1 and not chances[weights == 0].any()
    uncapped = (weights > 0) & (chances < 1)
    scales = chances[uncapped] / weights[uncapped]
    assert np.allclose(scales, scales[:1])


@torch.no_grad()
def test_the_sampled_loss_corrects_every_kept_option():
    model, split = fresh(wrong_options=6), train_split()
    (scores,) = next(model.scores(split, [np.array([4])], "rank"))
    batcher = model.batcher(split)
    batch = batcher(np.array([4]), np.random.default_rng(0))
    (chances,) = torch.from_numpy(batcher.chances(split.dialogs.options[[4]])).float()
    target = split.dialogs.target[4]
    assert chances[target] < 1
    odds = scores.exp() / chances * batch.kept.mask[0]
    torch.testing.assert_close(model.losses(batch)["rank"], -(odds[target] / odds.sum()).log())


@given(st.integers(0, 2**32 - 1))
@settings(max_examples=5)
def test_the_sampled_loss_is_least_where_the_scores_are_the_true_log_probabilities(seed):
    """Five options, each of them true in turn, with every fall of their five coins."""
    dialogs, rng = train_split().dialogs, np.random.default_rng(seed)
    options, target = dialogs.options.copy(), dialogs.target.copy()
    options[:5], target[:5] = -1, np.arange(5)
    options[:5, :5] = rng.choice(len(dialogs.answers), 5, replace=False)
    batcher = shared_model(wrong_options=1).batcher(with_dialogs(options=options, target=target))
    (chances,) = batcher.chances(options[:1, :5])
    scores = torch.tensor(rng.normal(0, 2, 5), dtype=torch.float32, requires_grad=True)
    truth = scores.detach().softmax(dim=0)
    for drawn in product([False, True], repeat=5):
        coins = np.ones_like(options[:5], dtype=float)
        coins[:, :5] = np.where(drawn, 0, 1)
        with patch("visdial_repro.utc.sampled_options.uniform", return_value=coins.ravel()):
            batch = batcher(np.arange(5), rng)
        corrected = (scores - batch.kept.pad(batch.log_chances)[:, :5]).where(batch.kept.mask[:, :5], -torch.inf)
        loss = -truth @ corrected.log_softmax(dim=1).diagonal()
        (np.where(drawn, chances, 1 - chances).prod() * loss).backward()
    torch.testing.assert_close(scores.grad, torch.zeros(5), atol=1e-6, rtol=0)


@torch.no_grad()
def test_the_dense_loss_and_the_likelihood_are_those_of_the_scores():
    model, split = fresh(dense=True, gen_weight=2), train_split()
    rounds = split.labels.graded[:3]
    rank, gen = (next(model.scores(split, [rounds], head)) for head in ("rank", "gen"))
    relevance = torch.tensor(split.labels.relevance[:3]).float()
    batcher = model.batcher(split)
    losses = model.losses(batcher(rounds, np.random.default_rng(0)))
    expected = torch.nn.functional.cross_entropy(rank, relevance / relevance.sum(dim=1, keepdim=True))
    torch.testing.assert_close(losses["rank"], expected)
    steps = (batcher.sequences.answers(split.dialogs.answer[rounds]).lengths + 1).sum()
    torch.testing.assert_close(losses["gen"], -2 * gen[range(3), split.dialogs.target[rounds]].sum() / steps)


def test_a_lone_option_and_a_repeated_true_answer_give_finite_gradients():
    model, dialogs = fresh(wrong_options=3).train(), train_split().dialogs
    options = dialogs.options.copy()
    options[:2] = -1
    options[0, 0] = options[1, :2] = 7
    batcher = model.batcher(with_dialogs(options=options, target=np.zeros_like(dialogs.target)))
    losses = model.losses(batcher(np.arange(2), np.random.default_rng(0)))
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


def test_checkpointing_changes_no_gradient():
    gradients = []
    for recompute in (False, True):
        model = fresh(gradient_checkpointing=recompute, wrong_options=4, **DEEP).train()
        sum(model.losses(model.batcher(train_split())(np.arange(4), np.random.default_rng(0))).values()).backward()
        gradients.append({name: each.grad for name, each in model.named_parameters() if each.grad is not None})
    torch.testing.assert_close(*gradients)


def test_bf16_gives_nearly_the_float32_losses():
    model = shared_model(wrong_options=30)
    batch = model.batcher(train_split())(np.arange(20), np.random.default_rng(0))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model.losses(batch)
    torch.testing.assert_close(rounded, model.losses(batch), atol=0.02, rtol=0)


def test_a_step_stays_on_its_device():
    model, split = fresh().train().to("meta"), train_split()
    batch = model.batcher(split)(np.arange(2), np.random.default_rng(0))
    with patch("torch.autocast", lambda *_, **__: nullcontext()):  # which the meta device lacks
        sum(model.losses(send_to_device(batch, "meta")).values()).backward()
        assert all(next(model.eval().scores(split, [np.arange(3)], head)).is_meta for head in model.heads)


@pytest.mark.parametrize("shape", [{}, DEEP])
@torch.no_grad()
def test_generation_is_greedy_under_the_tree_of_the_answer_so_far(shape):
    model, rounds = shared_model(**shape), np.array([0, 9, 13])
    batcher, pieces = model.batcher(train_split()), model.pieces
    never = [pieces.pad, pieces.unknown, pieces.cls, pieces.mask]
    answers = model.search(batcher.questions(rounds, batcher.load_images(rounds)), longest=4)
    for round_, answer in zip(rounds[:, None], answers, strict=True):
        decoder = SharedDecoder(model.network.encoder, *batcher.questions(round_, batcher.load_images(round_)))
        steps = model.network.next_words(decoder(answer_tree(Ragged.from_lists([answer]), np.array([0]), pieces)))
        steps[:, never] = steps[0, pieces.sep] = -torch.inf
        assert answer and steps.argmax(dim=1)[:-1].tolist() == answer


@torch.no_grad()
def test_an_answer_that_runs_past_the_last_position_is_scored():
    model = fresh(positions=12, max_tokens=12)
    endless = with_dialogs(answers=["red " * 50, *train_split().dialogs.answers[1:]], options=np.tile([0, 1], (480, 1)))
    assert next(model.scores(endless, [np.array([5])], "rank")).isfinite().all()


def test_the_tasks_decide_the_heads():
    assert fresh(tasks="disc").heads == ("rank",)
    with pytest.raises(InputError, match="always learns to rank"):
        fresh(tasks="gen")


@pytest.mark.parametrize("profile", PROFILES)
def test_the_recipes_start_where_utc_does(profile):
    rank, dense = (get_recipe(name, profile) for name in (JOBS["utc-rank"].recipe, "utc-rank-dense"))
    assert rank.model is dense.model is UtcRank and dense.start == rank
    assert rank.start == get_recipe("utc", profile).start and dense.config.max_tokens == rank.config.max_tokens


def test_an_added_utc_rank_is_labelled_and_joins_with_the_right_head(study):
    opened = study(add=["utc-rank"])
    expected = {"analysis-table1": ["rank"], "utc-table1": ["rank"], "utc-table2": ["gen"], "utc-table4": []}
    for name, heads in expected.items():
        rows = [row for row in rows_to_compute(opened, TARGETS[name]) if row.recipe == "utc-rank"]
        assert [row.head for row in rows] == heads and all("not in the papers" in row.label for row in rows)


def test_the_commands_work_on_a_trained_model(data, tmp_path):
    model = tmp_path / "model"
    trained = call("train", "utc-rank-dense", "--profile", "smoke", "--data", data, "--out", model, "--runs", tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert call("evaluate", model, "--head", "rank", "--data", data, "--out", tmp_path / "scored").returncode == 0
    assert np.isfinite(np.load(tmp_path / "scored/scores.npy")).all()
    assert "It has: rank, gen" in call("evaluate", model, "--head", "disc", "--data", data, "--out", tmp_path).stderr
    assert call("generate", model, "--data", data, "--first", 1, "--beams", 2, "--out", tmp_path / "said.json").stdout
    assert json.loads((tmp_path / "said.json").read_text())

    image = sample_data().picture(int(train_split().dialogs.image_ids[0]))
    options = ["--caption", "a star", "--data", data, "--answer", "yes", "--answer", "no"]
    asked = call("ask", model, image, "is it red", *options)
    assert asked.returncode == 0 and {"yes", "no"} & set(asked.stdout.split()), asked.stderr


def one_step(data, out):
    """One plain gradient step of size 1, so that the weights move by exactly the gradient."""
    recipe = get_recipe("utc-rank", "smoke", dropout=0, max_steps=1, warmup=0, learning_rate=1, batch_size=7)
    with patch("visdial_repro.engine.run_folder.adam", lambda model, _: torch.optim.SGD(model.parameters())):
        train(replace(recipe, start=None), data, out)


@pytest.mark.slow
def test_two_processes_give_the_gradient_of_one(data, tmp_path):
    one_step(data, tmp_path / "one")
    command = [PROGRAM.with_name("torchrun"), "--standalone", "--nproc-per-node", "2", __file__, data, tmp_path / "two"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "shared among 2 processes" in done.stdout, done.stderr
    one, two = (load_file(tmp_path / each / "model.safetensors") for each in ("one", "two"))
    torch.testing.assert_close(two, one, atol=2e-6, rtol=1e-4)


if __name__ == "__main__":
    one_step(*map(Path, sys.argv[1:]))
    leave()
