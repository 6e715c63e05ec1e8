"""The ledger's statistics, the further analysis, and the report."""

import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, VAL, edit_dialogs, needs_shared
from hypothesis import given
from hypothesis import strategies as st

from visdial_repro.base.errors import InputError
from visdial_repro.data.folder import DataFolder
from visdial_repro.engine.evaluation import score_split
from visdial_repro.engine.model_folder import load_model
from visdial_repro.metrics.differences import Difference, difference, verdict
from visdial_repro.metrics.retrieval import METRICS, RoundMetrics
from visdial_repro.replication.analysis import by_question
from visdial_repro.replication.claims import ledger
from visdial_repro.replication.figures import dialog_figure, save_figure
from visdial_repro.replication.formats import markdown_table, save_table
from visdial_repro.replication.replicate import replicate
from visdial_repro.replication.report import Block, to_html, write_report
from visdial_repro.replication.study import Study
from visdial_repro.replication.tables import make_table
from visdial_repro.replication.targets import TARGETS, Row

HOSTILE = r"<script>x</script> ![a](http://b) \input{secret} | 100% $5 &amp; 猫 «é» {body}"


def experiments(count, *, effect, seeds, seed_luck):
    """Made-up results: 60 dialogs of 5 rounds, hard for both models alike, each model with its own luck."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        luck = rng.normal(0, seed_luck, (2, seeds, 1, 1)) + rng.normal(0, 3, (2, 1, 60, 1))
        values = rng.normal(50, 30, (60, 1)) + luck + rng.normal(0, 5, (2, seeds, 60, 5))
        values[0] += effect
        models = [
            [RoundMetrics(np.arange(60).repeat(5), np.tile(each.reshape(-1, 1), len(METRICS))) for each in model]
            for model in values
        ]
        yield difference(list(zip((1, -1), models, strict=True)), "mrr")


@pytest.mark.parametrize(("seeds", "seed_luck"), [(1, 0), (2, 2), (5, 2)])
def test_no_effect_is_seldom_found(seeds, seed_luck):
    verdicts = [verdict(each, 1) for each in experiments(200, effect=0, seeds=seeds, seed_luck=seed_luck)]
    assert 0.9 <= verdicts.count("inconclusive") / 200 < 1


@pytest.mark.parametrize("seeds", [1, 4])
def test_a_known_effect_is_found_and_covered(seeds):
    found = list(experiments(100, effect=4, seeds=seeds, seed_luck=0.3 * (seeds > 1)))
    assert {verdict(each, 1) for each in found} == {"supported"} and {verdict(each, -1) for each in found} == {
        "contradicted"
    }
    assert sum(each.low < 4 < each.high for each in found) >= 88


@given(st.lists(st.floats(-9, 9), min_size=3, max_size=3).map(sorted))
def test_the_opposite_claim_gets_the_opposite_verdict(values):
    pair = {verdict(Difference(values[1], values[0], values[2]), direction) for direction in (1, -1)}
    assert pair == ({"inconclusive"} if values[0] <= 0 <= values[2] else {"supported", "contradicted"})


@pytest.fixture
def study(data, tmp_path):
    return lambda **options: Study(**{"profile": "smoke", "data": data, "out": tmp_path, "runs": tmp_path} | options)


def test_the_ledger_is_the_difference_of_the_tables_rows(study, data):
    (data / "visdial_1.0_val_dense_annotations.json").unlink()
    twice = study(seeds=2)
    rows, lines = (
        make_table(twice, "mvan-table3").ours.set_index("method"),
        ledger(twice, ["mvan-table3"]).set_index(["claim", "metric"]),
    )
    assert lines.loc[("Context Matching helps", "MRR"), "ours"] == pytest.approx(
        rows["mrr"]["MVAN"] - rows["mrr"]["w/o Context Matching"]
    )
    assert lines.loc[("History lowers NDCG", "NDCG"), "verdict"] == "not computed: no labels"

    save_table(make_table(twice, "mvan-table3"), twice.out)
    assert "cover both dialogs and seeds" in write_report(twice).read_text("utf-8")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


@given(st.text(st.sampled_from("<>&\"'`*_[]()!|\\#~$ {}:/.-=;amp1\n"), max_size=20))
def test_any_text_stays_text_in_html(text):
    page = Page(to_html([Block("", markdown_table(pd.DataFrame({"a": [f"x{text}x"]})))], None, ""))
    assert " ".join(f"x{text}x".split()) in page.text
    assert {tag for tag, _ in page.tags} <= {
        "html",
        "head",
        "meta",
        "title",
        "style",
        "body",
        "div",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }


@pytest.fixture
def hostile(study, data):
    (data / "ABOUT.txt").write_text(HOSTILE, "utf-8")
    edit_dialogs(data / VAL, lambda dialogs: dialogs[0].update(caption=HOSTILE.replace("猫", "")))
    return study(data=data.rename(data.with_name("=a_<i>&[b]")))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_page_is_self_contained_and_shows_only_current_figures(hostile, study):
    save_table(make_table(hostile, "mvan-table2"), hostile.out)
    save_figure(dialog_figure(hostile.data, hostile.val(), 0), hostile, "mvan-figure1", [HOSTILE])
    page = Page(write_report(hostile).read_text("utf-8"))
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    ids = {f"#{attributes.get('id')}" for _, attributes in page.tags}
    assert HOSTILE in page.text and not {"script", "i"} & {tag for tag, _ in page.tags}
    assert [link[:14] for link in links if link not in ids] == ["data:image/png"]
    assert "about the data set =a_<i>&[b] only" in page.text and ",=a" not in (hostile.out / "ledger.csv").read_text()

    edit_dialogs(hostile.data.path / VAL, lambda dialogs: dialogs[0].update(caption="another"))
    later = write_report(study(data=hostile.data.path)).read_text("utf-8")
    assert "<img" not in later and 'class="ours"' not in later


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_every_latex_table_compiles(hostile):
    for name in (names := [name for name in TARGETS if "table" in name]):
        save_table(make_table(hostile, name), hostile.out)
    inputs = "".join(rf"\input{{{name}}}\clearpage" for name in names)
    (hostile.out / "all.tex").write_text(
        rf"\documentclass[twocolumn]{{article}}\begin{{document}}{inputs}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "all"], cwd=hostile.out, capture_output=True, errors="replace")
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout[-2000:]


def test_a_subset_is_measured_on_its_own_dialogs(study, data, tmp_path):
    (data / "crowdsourced_image_ids.txt").write_text("\ufeff2000003\r\n2000001\r\n77\r\n", "utf-8")
    table = make_table(study(), "analysis-table1", [row := Row("counting", "popularity")])
    by_dialog = study().result(row).metrics["mrr"].reshape(12, 10)
    assert table.ours.set_index("split")["mrr"].to_dict() == pytest.approx(
        {"val": by_dialog.mean(), "VisDialConv": by_dialog[[1, 3]].mean()}
    )
    assert "2 of the 3 dialogs" in table.notes[-1]

    for content, message in {"<html>": "line 1", "\n": "no image ids"}.items():
        (data / "crowdsourced_image_ids.txt").write_text(content)
        outcome = replicate("analysis-table1", profile="smoke", data=data, out=tmp_path, runs=tmp_path / "new")
        assert message in outcome.skipped["analysis-table1"] and not (tmp_path / "new").exists()


def test_the_blind_baseline_never_sees_a_picture(study):
    result = study().result(Row("blind", "mvan-no-picture"))
    result.split.features.rows = {}
    np.testing.assert_array_equal(score_split(load_model(result.runs[0]), result.split), result.repeats[0].scores)


def test_an_added_recipe_gets_rows_only_for_its_heads(study):
    added = study(add=["mvan-gen", "utc-disc"])
    assert [
        [row.label for row in added.rows(name)[len(TARGETS[name].rows) :]]
        for name in ("utc-table1", "utc-table2", "utc-table4")
    ] == [["utc-disc"], ["mvan-gen"], []]
    with pytest.raises(InputError, match="Did you mean 'utc-disc'"):
        study(add="utc-dics")


@needs_shared
def test_the_question_types_cover_most_real_questions():
    groups = by_question(DataFolder(SHARED / "data/official").dialogs("val"))
    assert (
        groups["yes/no"].mean() > 0.5 and groups["other"].mean() < 0.15 and all(each.any() for each in groups.values())
    )


@given(st.floats(0.01, 100))
def test_one_better_dialog_in_twelve_is_never_a_verdict(gain):
    """A third of the resamples miss that dialog, so the interval's end is exactly zero."""
    better = RoundMetrics(np.arange(12), np.eye(12, 1).repeat(len(METRICS), axis=1) * gain)
    assert verdict(difference([(1, [better])], "mrr"), 1) == "inconclusive"
