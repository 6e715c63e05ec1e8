import shutil

import pytest

from visdial_repro.data.toy_world import sample_data
from visdial_repro.engine.training import train
from visdial_repro.replication.recipes import get_recipe
from visdial_repro.replication.study import Study


@pytest.fixture
def data(tmp_path):
    """A copy of the sample world that a test may alter."""
    return shutil.copytree(sample_data().path, tmp_path / "my données")


@pytest.fixture
def study(data, tmp_path):
    """Opens a study of that copy, with any options."""
    return lambda **options: Study(**{"profile": "smoke", "data": data, "out": tmp_path, "runs": tmp_path} | options)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A model folder with all three heads."""
    recipe = get_recipe("mvan-multitask", "smoke", max_steps=10, learning_rate=0.02)
    return train(recipe, sample_data().path, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def utc(tmp_path_factory):
    """A UTC model folder with both heads."""
    folder, recipe = tmp_path_factory.mktemp("utc"), get_recipe("utc", "smoke", max_steps=30, learning_rate=0.01)
    return train(recipe, sample_data().path, folder / "model", runs=folder / "runs")
