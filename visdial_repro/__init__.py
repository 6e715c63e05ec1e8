"""A replication of MVAN and UTC on VisDial. Each public name is imported when it is first used."""

from importlib import import_module
from typing import Any

__version__ = "0.5.1"

_MODULES = {
    "base.errors": ["InputError"],
    "base.progress": ["set_quiet"],
    "contract.model": ["DialogModel"],
    "contract.processes": ["batch_mean"],
    "contract.recipe": ["Recipe"],
    "data.dataset": ["VisDialDataset"],
    "data.folder": ["DataFolder"],
    "data.toy_world": ["sample_data"],
    "engine.evaluation": ["evaluate"],
    "engine.generation": ["generate"],
    "engine.model_folder": ["load_model", "save_model"],
    "engine.scoring": ["evaluate_model"],
    "engine.training": ["new_model", "train"],
    "metrics.retrieval": ["ranking_metrics"],
    "metrics.submissions": ["score"],
    "mvan.config": ["MvanConfig"],
    "mvan.model": ["Mvan"],
    "replication.benchmark": ["benchmark"],
    "replication.experiments.comparing": ["compare"],
    "replication.conversation": ["Conversation", "ask"],
    "replication.importing": ["import_checkpoint"],
    "replication.needs": ["data_download", "data_status"],
    "replication.recipes": ["get_profile", "get_recipe"],
    "replication.replicate": ["replicate"],
    "replication.experiments.run_list": ["list_runs", "remove_runs", "show_run"],
    "replication.experiments.sweeping": ["sweep"],
    "reporting.report": ["report"],
    "sources.extraction": ["extract"],
    "utc.config": ["UtcConfig"],
    "utc.contrastive": ["contrastive_loss"],
    "utc.model": ["Utc"],
    "utc.vilbert": ["Vilbert"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
