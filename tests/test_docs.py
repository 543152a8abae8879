"""Runs the examples in the README and the docs."""

import collections
import csv
import json
import re
import shlex

import jax
import numpy as np
import pytest
from command_runner import call_successfully, get_command_error
from helpers import ROOT

import nextitem_jax as nx

pytestmark = pytest.mark.usefixtures("in_tmp_path")

# Users' nightly jobs still run these commands, which the guide of the first release shows.
FIRST_RELEASE_GUIDE_COMMANDS = """\
nextitem describe --data=log.csv
nextitem train --data=log.csv --model=atm --epochs=10 --workdir=runs/monday
nextitem recommend --workdir=runs/monday --history=101,007,250 --k=5 --titles=items.csv
nextitem recommend --workdir=runs/monday --all_users --deny=007,042 --output=lists.csv
nextitem explain --workdir=runs/monday --history=101,007,250 --titles=items.csv --plot=why.png
nextitem train --data=newer.csv --init_from=runs/monday --max_minutes=30 --workdir=runs/tuesday
nextitem train --refit=runs/tuesday --init_from=runs/monday --workdir=runs/tuesday-all
"""


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_python(*sources):
    """Executes `sources` as one program, and returns its global variables."""
    namespace = {"__name__": "__main__"}
    exec("\n".join(sources), namespace)
    return namespace


def run_shell_commands(script):
    """Calls each command of `script`, and returns the standard outputs by command name."""
    outputs = collections.defaultdict(list)
    for line in script.replace("\\\n", "").splitlines():
        _, name, *arguments = shlex.split(line)
        outputs[name].append(call_successfully(name, *arguments).stdout)
    return outputs


def test_readme_example_computes_gradients():
    (example,) = read_code_blocks("README.md", "python")
    namespace = run_python(example)
    assert namespace["loss"] == pytest.approx(np.log(2), abs=0.02)  # BPR, before any training
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(namespace["gradients"]))


def test_own_model_example_trains_and_evaluates(tmp_path):
    module, usage = read_code_blocks("docs/own-model.md", "python")
    assert module.count("\n") + usage.count("\n") < 40
    (tmp_path / "decay.py").write_text(module)
    namespace = run_python(module, usage.replace("from decay import Decay", ""))
    assert namespace["run"].metrics["test"]["hr@10"] > 0.2

    arguments = ["--model=decay.py:Decay", "--workdir=run"]
    call_successfully("train", *arguments, "--gin_bindings=Decay.width=8", "--epochs=1")
    stored = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert json.loads(call_successfully("evaluate", *arguments, "--json").stdout)["test"] == stored["test"]
    for name in ("evaluate", "train"):
        assert "--model=FILE.py:Decay" in get_command_error(name, "--workdir=run")


def test_settings_example_applies_settings():
    assert run_python(*read_code_blocks("docs/settings.md", "python"))["run"].config.model.order == 3


@pytest.mark.xdist_group("guide")
def test_guide_runs_from_start_to_end(tmp_path):
    setup_example, service_example = read_code_blocks("docs/guide.md", "python")
    run_python(setup_example)
    outputs = run_shell_commands("".join(read_code_blocks("docs/guide.md", "sh")))

    (description,) = outputs["describe"]
    assert "1,000" in description

    for output in outputs["train"]:
        assert "NDCG@10" in output
        assert "recommendations now use the refit" in output
    (evaluation,) = outputs["evaluate"]
    assert "for 1,000 users, on newer events" in evaluation

    history_output, _ = outputs["recommend"]
    rows = list(csv.DictReader(history_output.splitlines()))
    assert [row["item"] for row in rows] == run_python(service_example)["result"].items
    assert all(row["title"] == f"Product {row['item']}" for row in rows)
    all_user_rows = list(csv.DictReader((tmp_path / "recommendations.csv").read_text().splitlines()))
    assert len(all_user_rows) == 1000 * 10
    assert {"007", "042"}.isdisjoint(row["item"] for row in all_user_rows)

    (explanation,) = outputs["explain"]
    assert explanation.startswith("steps_back,item,title,weight\n")
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.xdist_group("guide")  # both tests compile the same programs
def test_guide_of_first_release_still_runs(tmp_path):
    setup_example, _ = read_code_blocks("docs/guide.md", "python")
    run_python(setup_example)
    (tmp_path / "events.csv").rename("log.csv")
    first_output, warm_start_output, refit_output = run_shell_commands(FIRST_RELEASE_GUIDE_COMMANDS)["train"]
    assert "NDCG@10" in first_output
    assert "NDCG@10" in warm_start_output
    assert "no held-out metric" in refit_output


def test_models_page_lists_every_model():
    page = (ROOT / "docs" / "models.md").read_text()
    assert [name for name in nx.MODELS if f"| `{name}` |" not in page] == []
