"""The toy profile's MVAN uses the picture and the history."""

from dataclasses import replace

import numpy as np

from visdial_repro.data.toy_world import toy_world
from visdial_repro.engine.evaluation import combine, score_split
from visdial_repro.engine.model_folder import load_model
from visdial_repro.engine.training import train
from visdial_repro.replication.figures import has_pronoun
from visdial_repro.replication.recipes import get_profile, get_recipe


def test_it_uses_what_it_is_given(tmp_path):
    data = toy_world(tmp_path / "toy", get_profile("toy").world)
    model, val = train(get_recipe("mvan", "toy"), data.path, tmp_path / "model"), data.split("val")

    def mrr(split, **changes):
        return combine([score_split(load_model(model, **changes), split)], split).metrics["mrr"]

    shuffled = replace(val, dialogs=replace(val.dialogs, image_ids=np.roll(val.dialogs.image_ids, 1)))
    whole, pronoun = mrr(val), has_pronoun(val.dialogs)
    costs = {
        "pictures": (whole - mrr(shuffled)).mean(),
        "history": (whole - mrr(val, history=0))[pronoun].mean(),
    }
    print(f"MRR {whole.mean():.1f}; points lost without each: {costs}")
    assert min(costs.values()) >= 10
