"""Small data folders to alter, and the command line as a user runs it."""

import base64
import json
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest

from visdial_repro.base.errors import InputError
from visdial_repro.utc.starting_weights import bert_file

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
PROGRAM = Path(sys.executable).parent / "visdial-repro"
VAL, DENSE = "visdial_1.0_val.json", "visdial_1.0_val_dense_annotations.json"
needs_shared = pytest.mark.skipif(not (SHARED / "reference").is_dir(), reason="needs the reference material")


def run(*arguments, cwd=None):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)


def edit_json(path, change):
    content = json.loads(path.read_text("utf-8"))
    change(content)
    path.write_text(json.dumps(content), "utf-8")


def edit_dialogs(path, change):
    edit_json(path, lambda content: change(content["data"]["dialogs"]))


def write_adaptive(folder, split, blocks):
    """Write {image id: (regions, channels)} in the adaptive layout."""
    ends = np.cumsum([len(block) for block in blocks.values()])
    with h5py.File(folder / f"{split}_btmup_f.hdf5", "w") as file:
        file["image_features"] = np.concatenate(list(blocks.values()))
        file["pos_boxes"] = np.stack([np.append(0, ends[:-1]), ends], axis=1)
    (folder / f"{split}_imgid2idx.pkl").write_bytes(pickle.dumps({image: row for row, image in enumerate(blocks)}))


def blocks_of(split):
    return {image: split.features[image].features for image in split.dialogs.image_ids.tolist()}


def write_lmdb(path, regions, **extra):
    """Write {image id: Regions} as visdial-bert does."""
    with lmdb.open(str(path), map_size=2**28) as database, database.begin(write=True) as writing:
        writing.put(b"keys", pickle.dumps([str(image).encode() for image in regions], protocol=2))
        for image, each in regions.items():
            arrays = {"features": each.features, "boxes": each.boxes, "cls_prob": each.classes}
            record = {name: base64.b64encode(np.float32(array).tobytes()).decode() for name, array in arrays.items()}
            record |= {
                "image_w": str(int(each.size[0])),
                "image_h": str(int(each.size[1])),
                "num_boxes": str(len(each.boxes)),
            }
            writing.put(str(image).encode(), pickle.dumps(record | extra))


def need_bert(name):
    """Skip a test if the model hub cannot be reached."""
    try:
        bert_file(name, "vocab.txt")
    except InputError as error:
        pytest.skip(str(error))
