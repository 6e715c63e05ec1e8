"""UTC on BLIP: agreement with transformers, training, features, and asking about a photo."""

import hashlib
import json
import re
import shlex
import shutil
import sys
from dataclasses import replace

import numpy as np
import papermill
import pytest
import torch
import transformers
from helpers import ROOT, examples, needs_shared, table_of
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import call
from matplotlib.cbook import get_sample_data
from PIL import Image
from safetensors.torch import load_file, save_file

from visdial_repro import Conversation, DataFolder, InputError, evaluate, get_recipe, load_model, train
from visdial_repro.data.single_round import single_round
from visdial_repro.data.toy_world import sample_data
from visdial_repro.engine.jobs import prepare
from visdial_repro.engine.training import new_model
from visdial_repro.nn.blip_checkpoint import BLIP_VQA, blip_weights_file, save_tiny_blip
from visdial_repro.replication.costs.budget import budget
from visdial_repro.replication.importing import import_checkpoint
from visdial_repro.replication.needs import data_status
from visdial_repro.replication.options import recipe_options
from visdial_repro.replication.study import Study
from visdial_repro.replication.targets import Row, select_targets
from visdial_repro.reporting.collection import saved_results
from visdial_repro.sources.extraction import extract
from visdial_repro.sources.image_encoder import ImageEncoder
from visdial_repro.utc.blip_weights import from_blip
from visdial_repro.utc.wordpieces import build_wordpieces

PHOTO = get_sample_data("grace_hopper.jpg", asfileobj=False)
ANSWERS = ["yes", "no", "it is red", "it is large", "hat"]


def tiny_blip(folder, seed=0):
    torch.manual_seed(seed)
    save_tiny_blip(folder, [*build_wordpieces(sample_data().dialogs("train")), "?"])
    return str(folder)


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    return tiny_blip(tmp_path_factory.mktemp("blip"))


@pytest.fixture(scope="module")
def imported(blip, tmp_path_factory):
    return import_checkpoint(blip, tmp_path_factory.mktemp("imported"))


@pytest.fixture(scope="module")
def folder(blip, tmp_path_factory):
    """The sample world, with BLIP's features beside its own."""
    folder = shutil.copytree(sample_data().path, tmp_path_factory.mktemp("both") / "data")
    extract(folder, folder / "blip.h5", backbone=blip)
    return folder


def recipe_on(blip, name="utc", **changes):
    return get_recipe(name, "smoke", backbone="blip", blip=blip, **changes)


@torch.no_grad()
def largest_differences(name, model_folder, question):
    """Ours against transformers' model, both from the photo and the raw text: encoder states, and likelihoods."""
    theirs = transformers.BlipForQuestionAnswering.from_pretrained(name).eval()
    tokenizer = transformers.BertTokenizer.from_pretrained(name)
    talk = Conversation(model_folder, PHOTO)
    side = theirs.config.vision_config.image_size
    pixels = torch.tensor(np.array(Image.open(PHOTO).resize((side, side), Image.Resampling.BICUBIC))) / 255
    mean, std = transformers.image_utils.OPENAI_CLIP_MEAN, transformers.image_utils.OPENAI_CLIP_STD
    patches = theirs.vision_model(((pixels - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)[None])[0]
    states = theirs.text_encoder(tokenizer(question, return_tensors="pt").input_ids, encoder_hidden_states=patches)[0]
    likelihoods = []
    for answer in ANSWERS:
        tokens = tokenizer(answer, return_tensors="pt").input_ids
        tokens[0, 0] = theirs.config.text_config.bos_token_id
        log_p = theirs.text_decoder(tokens, encoder_hidden_states=states).logits[0].log_softmax(dim=1)
        likelihoods.append(log_p[:-1].gather(1, tokens[0, 1:, None]).sum())

    split = single_round(talk.features, "a caption", [("an earlier question", "no")], question, ANSWERS)
    batcher, rounds = talk.model.batcher(split), split.dialogs.ranked
    words, _ = talk.model.network.encoder.forward_packed(*batcher.questions(rounds, batcher.load_images(rounds)))
    (scores,) = talk.model.scores(split, [rounds], "gen")
    return (words.states - states[0]).abs().max(), (scores[0] - torch.stack(likelihoods)).abs().max()


def test_a_tiny_blip_agrees_with_transformers(blip, imported):
    assert max(largest_differences(blip, imported, "what color is the star?")) < 1e-4


@needs_shared
@pytest.mark.slow
def test_the_published_blip_agrees_with_transformers_and_sees(tmp_path):
    try:
        blip_weights_file(BLIP_VQA)
    except InputError as error:
        pytest.skip(str(error))
    import_checkpoint(BLIP_VQA, tmp_path)
    assert max(largest_differences(BLIP_VQA, tmp_path, "what is on her head?")) < 1e-4

    talk = Conversation(tmp_path, PHOTO)
    assert [talk.ask(each) for each in ("Is there a dog", "Is there a flag", "What is on her head")] == [
        "no",
        "yes",
        "hat",
    ]
    _, _, _, bottom = talk.features[0].boxes[np.argmax(talk.turns[-1].attention.regions)]
    assert bottom < 600 / 3


def test_import_and_ask(blip, tmp_path):
    done = call("import", blip, "--out", tmp_path / "model")
    assert done.returncode == 0 and "not been trained on dialogs" in done.stdout
    done = call("ask", tmp_path / "model", PHOTO, "is it $x^$ red", "--figure", tmp_path / "looked.png")
    assert done.returncode == 0 and "not been trained on dialogs" in done.stderr
    assert "looked most at" in done.stdout and "(0, 0) to (512, 600)" not in done.stdout
    assert Image.open(tmp_path / "looked.png").width > 200


@pytest.mark.slow
def test_the_manuals_commands(blip, tmp_path, monkeypatch):
    """On the tiny BLIP and the smoke profile. Of UTC's tables only the second is made."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(PHOTO, "photo.jpg")
    shutil.copytree(sample_data().path, "data", ignore=shutil.ignore_patterns("*.h5", "train", "val", "test"))
    shutil.copytree(sample_data().path, "data/images", ignore=shutil.ignore_patterns("*.h5", "*.json"))
    for line in "".join(examples("docs/blip.md")).splitlines():
        line = line.replace(BLIP_VQA, blip).replace("replicate utc", "replicate utc-table2")
        line = re.sub(r"--profile \w+", f"--profile smoke --data data --set blip={blip}", line)
        done = call(*shlex.split(line)[1:])
        assert done.returncode == 0, done.stderr
    assert "On BLIP, UTC starts from" in (tmp_path / "reports/smoke/utc-table2.md").read_text("utf-8")
    assert load_model("models/tuned").heads == ("rank", "gen")


def test_a_model_of_dialogs_needs_a_caption(model):
    with pytest.raises(InputError, match="--caption"):
        Conversation(model, PHOTO)


@pytest.mark.slow
def test_the_photo_notebook(blip, tmp_path):
    parameters = {"blip": blip, "model": str(tmp_path / "model"), "questions": ["is it red", "is it large"]}
    ran = papermill.execute_notebook(ROOT / "nbs/photo.ipynb", None, parameters, progress_bar=False)
    assert any("image/png" in output.get("data", {}) for cell in ran.cells for output in cell.get("outputs", []))


@pytest.fixture(scope="module")
def fresh(blip, folder):
    """Models with all three heads between them, and the split that they read."""
    models = {name: new_model(recipe_on(blip, name), folder).eval() for name in ("utc", "utc-rank-blip")}
    return models, DataFolder(folder).split("val", prefer="blip")


@pytest.mark.parametrize(("name", "head"), [("utc", "disc"), ("utc", "gen"), ("utc-rank-blip", "rank")])
@settings(max_examples=5)
@given(rounds=st.lists(st.integers(0, 39), min_size=2, max_size=4, unique=True))
@torch.no_grad()
def test_a_rounds_scores_do_not_depend_on_the_batch(fresh, name, head, rounds):
    models, val = fresh
    together, *alone = models[name].scores(val, [np.array(rounds), *np.array(rounds)[:, None]], head)
    assert together.std(dim=1).min() > 1e-3
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["utc", "utc-rank-blip"])
@torch.no_grad()
def test_an_images_keys_are_computed_once(fresh, name):
    models, val = fresh
    model, rows, rounds = models[name], [], np.arange(20)
    layer = model.network.encoder.text[0].attentions[1].key
    with layer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        model.losses(model.batcher(val)(rounds, np.random.default_rng(0)))
        assert sum(rows) == 2 * 17
        list(model.scores(val, [rounds], "gen"))
        assert sum(rows) == 4 * 17


def test_every_weight_learns_but_the_frozen_ones(blip, folder):
    model = new_model(recipe_on(blip, frozen_layers=1), folder).train()
    batch = model.batcher(DataFolder(folder).split("train", prefer="blip"))(np.arange(20), np.random.default_rng(0))
    losses = model(batch)
    assert list(losses) == ["words", "nsp", "gen", "answer_contrast", "context_contrast"]
    sum(losses.values()).backward()
    frozen = ("encoder.text_in", "encoder.text.0", "decoder.blocks.0", "decoder.words", "decoder.pos", "decoder.norm")
    for name, weight in model.network.named_parameters():
        assert (weight.grad is None) == name.startswith(frozen), name
    with pytest.raises(InputError, match="frozen_layers=3 is more than"):
        new_model(recipe_on(blip, frozen_layers=3), folder)


@torch.no_grad()
def test_a_smaller_vocabulary_keeps_each_pieces_weights(blip, folder, imported):
    small, whole = new_model(recipe_on(blip, vocab_size=20), folder), load_model(imported)
    ids = [whole.vocabulary.index(piece) for piece in small.vocabulary]
    assert len(ids) < len(whole.vocabulary)
    for name in ("encoder.text_in.words.weight", "decoder.words.weight", "decoder.output.1.weight"):
        assert torch.equal(small.network.get_parameter(name), whole.network.get_parameter(name)[ids])


def test_fine_tuning_an_imported_blip(blip, folder, imported, tmp_path):
    trained = train(recipe_on(blip, "utc-rank-blip", weights=str(imported)), folder, tmp_path / "model")
    assert evaluate(trained, folder, out=tmp_path / "tuned", head="rank").scores.shape == (120, 100)
    assert evaluate(imported, folder, out=tmp_path / "untrained", head="gen").scores.shape == (120, 100)

    talk = Conversation(trained, PHOTO, "a star")
    assert talk.ask("what color is it") and talk.ask("is it large")
    attention = talk.turns[1].attention
    assert [word for word, _ in attention.question] == ["is", "it", "large"] and len(attention.history) == 2
    with pytest.raises(InputError, match="--set backbone=blip"):
        train(get_recipe("utc", "smoke", weights=str(imported), features="blip.h5"), folder, tmp_path / "other")


def test_continuing_a_model_that_only_ranks_takes_blips_decoder(blip, folder, imported, tmp_path):
    model = new_model(recipe_on(blip, "utc-vqa-cc"), folder, runs=tmp_path)
    torch.testing.assert_close(
        model.network.decoder.blocks.state_dict(), load_model(imported).network.decoder.blocks.state_dict()
    )


def test_one_setting_runs_utcs_tables_as_a_departure(blip, folder, tmp_path):
    settings = ["backbone=blip", f"blip={blip}", "max_steps=1", "validation_rounds=0"]
    study = Study(profile="smoke", data=folder, out=tmp_path, runs=tmp_path, set=settings)
    rows = [row for target in select_targets(["utc"]) for row in target.rows]
    assert {job.recipe.config.backbone for row in rows for job in study.planner.plan(row).jobs} == {"blip"}
    table_of(study, "utc-table2")
    (result,) = saved_results(study.out / "results")
    assert "BLIP in place of ViLBERT" in result.record.origin.departures


def test_the_paper_profile_needs_no_checkpoint_on_blip(blip, folder):
    for name in ("utc", "utc-vqa-cc", "visdial-bert-cc", "utc-dense"):
        job = prepare(get_recipe(name, "paper", backbone="blip", blip=blip), DataFolder(folder))
        assert "BLIP" in (job.start or job).files
    plan = budget(recipe_options("paper", set=["backbone=blip"]), select_targets(["utc-table2"]))
    assert not plan.left_out and plan.table["steps"].tolist() == [205_460]


def test_both_backbones_share_a_folder_and_a_table(blip, folder, tmp_path):
    study = Study(profile="smoke", data=folder, out=tmp_path, runs=tmp_path, set=[f"blip={blip}", "max_steps=1"])
    rows = [Row("On ViLBERT", "utc-gen", head="gen"), Row("On BLIP", "utc-rank-blip", head="rank")]
    assert [study.planner.plan(row).split.features.for_blip for row in rows] == [False, True]
    table = table_of(study, "analysis-table1", rows)
    assert table.ours["method"].tolist() == ["On ViLBERT", "On BLIP"]
    assert any("trained on COCO's photos" in line for line in table.context)


def test_other_features_are_refused(blip, folder, imported, tmp_path):
    with pytest.raises(InputError, match=r"extract IMAGES .* --backbone"):
        prepare(recipe_on(blip), sample_data())
    other = tiny_blip(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="from that BLIP's image encoder"):
        new_model(recipe_on(other), folder)
    val = DataFolder(folder).split("val", prefer="blip")
    model = load_model(imported)
    with pytest.raises(InputError, match="from that BLIP's image encoder"):
        model.check(replace(model.config, image_encoder="another"), val)


def test_status_offers_blip(folder, tmp_path):
    assert f"--backbone {BLIP_VQA}" in data_status(tmp_path, profile="paper").report()
    report = data_status(folder, profile="paper").report()
    assert "--set backbone=blip" in report and f"--backbone {BLIP_VQA}" not in report
    assert "BLIP" not in data_status(sample_data().path, profile="smoke").report()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems swap instead")
def test_too_little_memory_gets_one_message(blip, imported, tmp_path, monkeypatch):
    monkeypatch.setattr("visdial_repro.nn.memory.free_memory", lambda device: 1000)
    for done in (call("import", blip, "--out", tmp_path), call("ask", imported, PHOTO, "is it red")):
        assert done.returncode == 1 and "Close other programs" in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("reader", ["safetensors.torch.load_file", "visdial_repro.nn.checkpoints.load_file"])
def test_a_refused_allocation_is_not_called_damage(reader, imported, monkeypatch):
    """The model folder and the image encoder, as they fail under `ulimit -v`."""

    def refuse(path):
        raise RuntimeError(f"unable to mmap 1194408728 bytes from file <{path}>: Cannot allocate memory (12)")

    monkeypatch.setattr(reader, refuse)
    done = call("ask", imported, PHOTO, "is it red")
    assert done.returncode == 1 and "ran out of memory" in done.stderr and "damaged" not in done.stderr


def test_recomputing_activations_gives_the_same_gradients(blip, folder):
    gradients = []
    for recompute in (False, True):
        model = new_model(recipe_on(blip, gradient_checkpointing=recompute), folder).train()
        batch = model.batcher(DataFolder(folder).split("train", prefer="blip"))(np.arange(20), np.random.default_rng(0))
        sum(model(batch).values()).backward()
        gradients.append({name: each.grad for name, each in model.named_parameters() if each.requires_grad})
    torch.testing.assert_close(*gradients)


def cut_off(weights):
    weights.write_bytes(weights.read_bytes()[:5000])


def flip_a_bit(weights):
    """As the hub's cache stores it: under its hash, behind a link."""
    content = bytearray(weights.read_bytes())
    blob = weights.rename(weights.with_name(hashlib.sha256(content).hexdigest()))
    weights.symlink_to(blob)
    content[-4] ^= 1
    blob.write_bytes(content)


def lose_a_tensor(weights):
    tensors = load_file(weights)
    del tensors["text_encoder.encoder.layer.1.output.dense.bias"]
    save_file({name: each.clone() for name, each in tensors.items()}, weights)


def make_a_captioner(weights):
    config = weights.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["BlipForConditionalGeneration"]}))


def edit(name, change):
    def damage(weights):
        path = weights.with_name(name)
        path.write_text(change(path.read_text()))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit("vocab.txt", lambda text: text[: len(text) // 2]), "word embeddings for"),
        (edit("vocab.txt", lambda text: text.replace("[SEP]", "[SEP]\n ")), "word embeddings for"),
        (edit("config.json", lambda text: text.replace('"hidden_size": 16', '"hidden_size": null')), "hidden_size"),
        (cut_off, "cut off"),
        (flip_a_bit, "is damaged. Delete"),
        (lose_a_tensor, "has no text_encoder.encoder.layer.1.output.dense.bias"),
        (make_a_captioner, "not a BLIP for question answering"),
        (lambda weights: weights.unlink(), "Check the name and the network"),
    ],
)
def test_a_damaged_blip_gets_one_message(damage, message, blip, tmp_path):
    damage(shutil.copytree(blip, tmp_path / "blip") / "model.safetensors")
    done = call("import", tmp_path / "blip", "--out", tmp_path / "model")
    assert done.returncode == 1 and message in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "model" / "config.json").exists()


def test_blank_lines_after_the_vocabulary_change_nothing(blip, tmp_path):
    edit("vocab.txt", lambda text: text + "\n\n\n\n")(shutil.copytree(blip, tmp_path / "blip") / "model.safetensors")
    assert from_blip(str(tmp_path / "blip")).vocabulary == from_blip(blip).vocabulary


def test_a_blip_without_preprocessing_settings_gets_those_of_transformers(blip, tmp_path):
    settings = shutil.copytree(blip, tmp_path / "blip") / "preprocessor_config.json"
    settings.unlink()
    bare, whole = ImageEncoder(str(settings.parent)), ImageEncoder(blip)
    torch.testing.assert_close((bare.mean, bare.std), (whole.mean, whole.std))
    settings.write_text('{"image_mean": ["n/a", 0.5, 0.5]}')
    with pytest.raises(InputError, match="image_mean"):
        ImageEncoder(str(settings.parent))
