"""The manual's examples run as they are written."""

import re
import shlex
import shutil
import subprocess

from helpers import PROGRAM, ROOT

from visdial_repro.replication.recipes import VARIANTS, get_recipe


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def test_commands(tmp_path):
    shutil.copytree(ROOT / "nbs/reports", tmp_path / "nbs/reports")
    for command in examples("data.md", "sh") + examples("commands.md", "sh"):
        program, *arguments = shlex.split(command)
        done = subprocess.run([PROGRAM.with_name(program), *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert '"mrr"' in done.stdout


def test_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples("python.md", "python")), {})
    assert (tmp_path / "reports/smoke/mvan-table2.csv").exists()


def test_every_recipe_and_key_is_documented():
    page = (ROOT / "docs/recipes.md").read_text("utf-8")
    keys = get_recipe("mvan", "paper").settings() | get_recipe("utc", "paper").settings()
    assert not [name for name in [*VARIANTS, *keys] if f"`{name}`" not in page]
