"""Runs the self-contained examples that the README and the docs fence as `py`."""

import re

import pytest
from helpers import ROOT

import nextitem_jax as nx


def run_example(page):
    (source,) = re.findall(r"```py\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


def test_readme_quick_start_recommends_next_episode():
    namespace = run_example("README.md")
    assert namespace["for_history"][0] == "episode-43"
    for_user = namespace["for_user"]
    assert list(for_user.columns) == ["user", "rank", "item", "score"]
    assert list(for_user["rank"]) == [1, 2, 3]
    assert for_user["item"][0] == "episode-15"  # user-7 has watched episodes 7 to 14


def test_event_features_example_recommends_only_with_features():
    namespace = run_example("docs/own-model.md")
    assert len(namespace["recommended"]) == 10
    with pytest.raises(nx.UserError, match=r"requires the event features \['rating'\]"):
        nx.Recommender(namespace["run"]).recommend(["7"])
