"""What a release has written opens in every later one. Never regenerate a fixture: add one for each format."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
from helpers import ROOT

from visdial_repro.contract.recipe import Recipe
from visdial_repro.data.folder import DataFolder
from visdial_repro.engine.evaluation import evaluate
from visdial_repro.engine.jobs import prepare
from visdial_repro.engine.runs import RunStore
from visdial_repro.mvan.config import MvanConfig
from visdial_repro.mvan.model import Mvan
from visdial_repro.reporting.report import write_report
from visdial_repro.utc.config import TINY
from visdial_repro.utc.model import Utc


def test_a_format_1_run_is_found_and_scores_as_it_did(tmp_path):
    stored = shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "stored")
    config = MvanConfig(embedding=4, hidden=6, min_count=1, decoder="both")
    job = prepare(Recipe(Mvan, config, max_steps=60, learning_rate=0.02), DataFolder(stored / "data"))
    assert RunStore(stored / "runs").is_done(job)

    (run,), (scores,) = stored.glob("runs/mvan-*"), stored.glob("runs/*/scores/*.npy")
    result = evaluate(run, stored / "data", tmp_path / "result", head="joint")
    np.testing.assert_allclose(result.scores, np.load(scores), atol=1e-5)


def test_a_format_1_utc_run_and_its_extracted_features(tmp_path):
    stored = shutil.copytree(ROOT / "tests/fixtures/format1-utc", tmp_path / "stored")
    job = prepare(
        Recipe(Utc, replace(TINY, positions=24, max_tokens=24), max_steps=40, learning_rate=0.01),
        DataFolder(stored / "data"),
    )
    assert job.split.features.extraction.grid == 2 and RunStore(stored / "runs").is_done(job)

    (run,) = stored.glob("runs/utc-*")
    for head in ("disc", "gen"):
        (scores,) = run.glob(f"scores/val-{head}-*.npy")
        np.testing.assert_allclose(
            evaluate(run, stored / "data", tmp_path, head=head).scores, np.load(scores), atol=1e-4
        )


def test_format_1_results_give_the_table_that_they_gave(tmp_path):
    stored = ROOT / "tests/fixtures/results1"
    shutil.copytree(stored, tmp_path / "results")
    write_report(tmp_path)
    then, now = pd.read_csv(stored / "mvan-table2.csv"), pd.read_csv(tmp_path / "mvan-table2.csv")
    pd.testing.assert_frame_equal(now[then.columns], then)
