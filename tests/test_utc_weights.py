"""Where a UTC starts: imported checkpoints, BERTs and earlier runs. And the features that it needs."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from helpers import SHARED, as_vilbert, need_bert, needs_shared, run, write_lmdb

from visdial_repro.base.errors import InputError
from visdial_repro.data.folder import DataFolder
from visdial_repro.engine.evaluation import evaluate
from visdial_repro.engine.jobs import prepare, run_name
from visdial_repro.engine.model_folder import load_model, read_card
from visdial_repro.engine.schedule import learning_rate
from visdial_repro.engine.training import train
from visdial_repro.replication.importing import import_checkpoint
from visdial_repro.replication.recipes import get_profile, get_recipe, table_recipe
from visdial_repro.replication.study import Study
from visdial_repro.replication.targets import Row
from visdial_repro.utc.config import BERT_BASE, Backbone, UtcConfig
from visdial_repro.utc.network import Network
from visdial_repro.utc.starting_weights import bert_vocabulary, from_bert, from_vilbert
from visdial_repro.utc.wordpieces import SPECIAL_TOKENS

VILBERT = SHARED / "reference/vilbert"
SMOKE = replace(get_recipe("utc", "smoke"), start=None)


@pytest.fixture
def saved(utc, data):
    """Save the test model's backbone into the data folder as a ViLBERT, after a change to its tensors."""
    (data / "bert").mkdir()
    state = as_vilbert(load_model(utc), data, data / "bert")

    def save(change=dict, name="vqa_weights"):
        torch.save(change(state), data / name)
        return data / name

    return save


def old_names(state):
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): state[name] for name in state
    }
    return {f"module.{name}": value for name, value in renamed.items()} | {"vil_logit.weight": torch.ones(1, 8)}


def wrapped(state):
    return {"model_state_dict": {f"bert_pretrained.{name}": value for name, value in state.items()}, "iter_id": 3}


@pytest.mark.parametrize("change", [dict, old_names, wrapped])
@pytest.mark.slow
def test_every_spelling_imports_to_the_same_scores(change, saved, utc, data, tmp_path):
    shutil.copy(data / "bert/vocab.txt", data)
    imported = import_checkpoint(saved(change), tmp_path / "model")
    np.testing.assert_array_equal(*(evaluate(each, data, tmp_path / "out").scores for each in (imported, utc)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: {name: state[name] for name in state if "key1.bias" not in name},
            "lacks the tensor .*key1.bias",
        ),
        (lambda state: state | {"bert.extra.weight": torch.ones(1)}, "no place for 1 .* bert.extra"),
        (lambda state: state | {"cls.bi_seq_relationship.bias": torch.ones(3)}, r"has shape \(3,\), not \(2,\)"),
        (lambda state: state | {"cls.bi_seq_relationship.bias": torch.ones(2) / 0}, "NaN or infinite"),
        (lambda state: {name: state[name] for name in state if "v_embeddings" not in name}, "lacks the tensor"),
    ],
)
def test_loading_is_strict(change, message, saved, data, tmp_path):
    with pytest.raises(InputError, match=message):
        import_checkpoint(saved(change), tmp_path / "model", bert=str(data / "bert"))
    assert not (tmp_path / "model").exists()


def test_a_checkpoint_in_the_data_folder_replaces_the_backbone(saved, utc, data, tmp_path, capsys):
    saved()
    recipe = get_recipe("utc", "smoke", checkpoint="vqa", bert="bert", text_width=64, learning_rate=1e-9)
    model = load_model(train(recipe, data, tmp_path / "model", runs=tmp_path / "runs"))
    torch.testing.assert_close(model.network.encoder.state_dict(), load_model(utc).network.encoder.state_dict())
    assert "(decoder, to_encoder)" in capsys.readouterr().out and not (tmp_path / "runs").exists()


def test_the_variants_share_a_backbone_for_each_seed_and_continue_their_own(data, tmp_path):
    study = Study(profile="smoke", data=data, runs=tmp_path, seeds=2)
    dense, plain, alone = (study.planner.plan(Row("", name))[0] for name in ("utc-dense", "utc", "utc-gen"))
    assert [run_name(job.start) for job in dense] == [run_name(job) for job in plain]
    backbones = [run_name(job.start) for job in plain]
    assert len(set(backbones)) == 2 and backbones == [run_name(job.start) for job in alone]
    assert get_recipe("utc-dense", "smoke", seed=1) == dense[1].recipe
    assert get_recipe("utc-dense", "smoke", max_steps=1).start == get_recipe("utc", "smoke")


def test_only_what_decides_the_weights_names_a_run(data):
    def names():
        recipes = (SMOKE, SMOKE.set(gradient_checkpointing=True), SMOKE.set(dense=True))
        return [run_name(prepare(recipe, DataFolder(data))) for recipe in recipes]

    before, labels = names(), data / "visdial_1.0_train_dense_annotations.json"
    labels.write_text(labels.read_text().replace("0.5", "0.4"))
    assert names()[:2] == [before[0]] * 2 and names()[2] != before[2]
    labels.unlink()
    with pytest.raises(InputError, match="needs dense labels"):
        names()


def test_features_without_boxes_are_refused(utc, data, tmp_path):
    for name in ("train", "val"):
        with h5py.File(data / f"features_{name}.h5", "a") as file:
            del file["boxes"]
    for attempt in (lambda: train(SMOKE, data, tmp_path / "model"), lambda: evaluate(utc, data, tmp_path / "model")):
        with pytest.raises(InputError, match=r"has no boxes.*LMDB"):
            attempt()
    assert not (tmp_path / "model").exists()


def test_without_class_probabilities_features_are_predicted(utc, data, tmp_path):
    with h5py.File(data / "features_train.h5", "a") as file:
        del file["cls_prob"]
    model = load_model(train(SMOKE.set(weights=str(utc)), data, tmp_path / "model"))
    assert model.network.region_head.output.out_features == model.channels


@pytest.mark.slow
def test_an_lmdb_serves_utc_and_leaves_mvan_its_features(data, tmp_path):
    splits = [DataFolder(data).split(name) for name in ("train", "val")]
    plain = train(SMOKE, data, tmp_path / "plain")
    write_lmdb(data / "feats.lmdb", {int(i): split.features[i] for split in splits for i in split.dialogs.image_ids})
    other = train(SMOKE, data, tmp_path / "other")
    assert read_card(other).provenance["feature_kind"] == "lmdb"
    np.testing.assert_array_equal(*(evaluate(each, data, tmp_path / "out").scores for each in (plain, other)))
    assert prepare(get_recipe("mvan", "smoke"), DataFolder(data)).split.features.kind == "starter"


def test_an_lmdb_runs_no_code(data):
    val = DataFolder(data).split("val")
    write_lmdb(data / "feats.lmdb", {int(i): val.features[i] for i in val.dialogs.image_ids}, surprise=print)
    with pytest.raises(InputError, match="asks to run"):
        DataFolder(data).split("val", features="feats.lmdb")


@pytest.mark.slow
def test_the_small_profiles_bert(data):
    recipe = get_recipe("utc", "small")
    need_bert(recipe.config.bert)
    model = prepare(recipe, DataFolder(data)).starting_model().eval()
    text = model.batcher(DataFolder(data).split("val")).sequences.build(np.array([1]), np.array([0]))
    rows = model.network.encoder.text_in(text)
    for block in model.network.encoder.text:
        rows = block(rows, rows)
    bert = pytest.importorskip("transformers").BertModel.from_pretrained(recipe.config.bert)
    ids = {piece: index for index, piece in enumerate(bert_vocabulary(recipe.config.bert)[0])}
    tokens = torch.tensor([ids[model.vocabulary[each]] for each in text.tokens])
    expected = bert(tokens[None], token_type_ids=text.segments[None]).last_hidden_state[0]
    torch.testing.assert_close(rows.states, expected, atol=1e-4, rtol=0)


@needs_shared
@pytest.mark.slow
def test_the_reference_scores(tmp_path):
    need_bert(BERT_BASE)
    done = run("import", shutil.copy(VILBERT / "basemodel", tmp_path), "--out", tmp_path / "model")
    assert done.returncode == 1 and "needs a JSON config" in done.stderr
    done = run("import", tmp_path / "basemodel", "--out", tmp_path / "model", "--config", VILBERT / "config.json")
    assert "left fresh: nothing" in done.stdout and "q_dense1" in done.stdout, done.stderr
    expected, scores = (
        np.load(VILBERT / "expected.npz"),
        evaluate(tmp_path / "model", VILBERT / "data", tmp_path).scores,
    )
    np.testing.assert_allclose(scores, expected["scores_disc"].reshape(30, 100), atol=5e-5, rtol=0)

    model, val, third = (
        load_model(tmp_path / "model").requires_grad_(False),
        DataFolder(VILBERT / "data").split("val"),
        np.array([2]),
    )
    batcher, network = model.batcher(val), model.network
    text, images = (
        batcher.sequences.build(third, val.dialogs.answer[third]),
        batcher.load_images(third).select(batcher.image_ids(third)),
    )
    words, regions = network.encoder.forward_packed(text, images)
    ours = {
        "input_ids": text.tokens,
        "segment_ids": text.segments,
        "region_locations": images.locations,
        "text_states": words.states,
        "region_states": regions.states,
        "word_logits_position_3": network.word_head(words.states[3], network.encoder.text_in.words),
        "region_logits_position_3": network.region_head(regions.states[3]),
    }
    for name, values in ours.items():
        np.testing.assert_allclose(values, expected[name], atol=5e-5, rtol=0, err_msg=name)


@needs_shared
def test_a_full_size_checkpoint_has_nothing_missing(tmp_path):
    need_bert(BERT_BASE)
    rows = [line.split("\t") for line in (VILBERT / "base_checkpoint_keys.tsv").read_text().splitlines()]
    with torch.device("meta"):
        state = {name: torch.empty(*map(int, shape.split("x"))) for name, shape in rows}
        start = from_vilbert(tmp_path / "basemodel", state, BERT_BASE)
        network = Network(UtcConfig(tasks="disc", **start.settings), 30522, 2048)
    assert start.tensors.keys() == network.state_dict().keys() and len(start.unused) == 3 + 6 * 4
    assert vars(Backbone()).items() <= (start.settings | {"backbone": "vilbert", "image_encoder": None}).items()


def test_utc_passes_over_features_without_boxes(data):
    with h5py.File(shutil.copy(data / "features_train.h5", data / "a_starter_file.h5"), "a") as file:
        del file["boxes"]
    assert prepare(SMOKE, DataFolder(data)).split.features.path.name == "features_train.h5"


@pytest.mark.slow
def test_the_mean_score_comes_from_the_same_run(data, tmp_path):
    studies = (Study(profile="smoke", data=data, runs=tmp_path, set=each) for each in ("gen_score=mean", ()))
    mean, total = (study.result(Row("", "utc", head="gen")) for study in studies)
    assert mean.runs == total.runs and (total.repeats[0].scores < 1.9 * mean.repeats[0].scores).all()
    np.testing.assert_array_equal(
        evaluate(mean.runs[0], data, tmp_path, head="gen", gen_score="sum").scores, total.repeats[0].scores
    )


def test_the_two_visdial_berts_of_the_paper():
    first, third, continued = (get_recipe(name, "paper") for name in ("visdial-bert", "visdial-bert-cc", "utc-vqa-cc"))
    assert (first.config.checkpoint, first.weight_decay) == ("vqa", 0.01)
    assert [learning_rate(first, step, 1000) for step in (0, 999)] == [1e-5, 1e-5]
    assert third.frozen and third.config.checkpoint == continued.config.checkpoint == "visdial"
    assert get_recipe("visdial-bert-cc", "small") == get_recipe("utc-disc", "small")


def test_a_frozen_recipe_keeps_its_weights_and_decay_spares_the_vectors(utc, data, tmp_path):
    recipe, before = get_recipe("utc", "smoke", weights=str(utc)), load_model(utc).state_dict()
    frozen = load_model(train(recipe.set(frozen=True), data, tmp_path / "frozen"))
    torch.testing.assert_close(frozen.state_dict(), before, rtol=0, atol=0)

    step = recipe.set(max_steps=1, warmup=0, learning_rate=0.1)
    plain, decayed = (load_model(train(step.set(weight_decay=each), data, tmp_path / str(each))) for each in (0, 0.5))
    for name, weight in plain.named_parameters():
        shrunk = 0.1 * 0.5 * before[name] if weight.ndim > 1 else 0
        torch.testing.assert_close(decayed.get_parameter(name), weight - shrunk)


def test_the_control_keeps_its_alpha_and_the_temperature_names_only_contrastive_runs():
    changes = {"gen_weight": "0.2", "temperature": "7"}
    control, elementary, whole = (
        table_recipe(name, get_profile("toy"), changes) for name in ("utc-alpha-1", "utc-elementary", "utc")
    )
    assert [each.config.gen_weight for each in (control, elementary, whole)] == [1, 0.2, 0.2]
    assert ["temperature" in each.chosen() for each in (elementary, whole.start, whole)] == [False, False, True]


def test_a_smaller_vocabulary_keeps_each_pieces_own_weights(saved, utc, data, tmp_path):
    saved()
    recipe = get_recipe("utc", "smoke", checkpoint="vqa", bert="bert", vocab_size=20, frozen=True)
    few, whole = load_model(train(recipe, data, tmp_path / "model", runs=tmp_path / "runs")), load_model(utc)
    kept = [whole.vocabulary.index(piece) for piece in few.vocabulary]
    assert 20 < len(kept) < len(whole.vocabulary)
    for name in ("network.encoder.text_in.words.weight", "network.word_head.bias"):
        torch.testing.assert_close(few.get_parameter(name), whole.get_parameter(name)[kept])
    assert few.pieces.unknown not in few.pieces.encode(DataFolder(data).dialogs("train").questions).values


def test_a_bert_whose_vocabulary_is_cut_off_is_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=40, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *"abcdefghij"]))
    with pytest.raises(InputError, match="40 word embeddings for 15 word pieces"):
        from_bert(tmp_path / "model.safetensors")
