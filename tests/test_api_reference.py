"""Tests docs/api.md and its generator."""

import re
import runpy
import textwrap

import pytest
from helpers import ROOT

import nextitem_jax as nx

EXAMPLE_PACKAGE = '''
    """A package."""

    import dataclasses

    __all__ = ["Child", "compute_scores"]


    class Parent:
        width: int = 64
        options: dict = dataclasses.field(default_factory=dict)


    class Child(Parent):
        """A subclass."""

        width: int = 32


    def compute_scores(queries, /, *items, scale: float = 1.0) -> float:
        """Returns a * b * c for |q|_2 < 1, with `queries * 2` and sum_i.

        The scores are:

            s_j = q * e_j
                  + b_j

        Args:
            queries: `[..., width]`, on
                two lines.

        Returns:
            Scores `[..., k]`: higher is better.

        Examples:
            >>> compute_scores(1)
            2
        """
'''


@pytest.fixture(scope="module")
def render_reference():
    return runpy.run_path(str(ROOT / "docs" / "generate_api.py"))["render_reference"]


@pytest.fixture(scope="module")
def committed_reference():
    return (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def test_api_reference_is_up_to_date(render_reference, committed_reference):
    is_up_to_date = committed_reference == render_reference()  # pytest's diff of two long texts is slow
    assert is_up_to_date, "docs/api.md is stale: run `python docs/generate_api.py`."


def test_api_reference_has_heading_for_every_exported_name(committed_reference):
    headings = re.findall(r"^###? `(?:nextitem_jax\.)?(\w+)`$", committed_reference, re.MULTILINE)
    assert set(nx.__all__) - set(headings) == set()


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param("Child(width: int = 32, options: dict = dict())\n", id="inherited fields"),
        pytest.param("compute_scores(queries, /, *items, scale: float = 1.0) -> float\n", id="signature"),
        pytest.param(r"Returns a \* b \* c for |q|\_2 \< 1, with `queries * 2` and sum_i.", id="escaped markup"),
        pytest.param("The scores are:\n\n```text\ns_j = q * e_j\n      + b_j\n```", id="equation"),
        pytest.param("- `queries`: `[..., width]`, on two lines.\n", id="parameter"),
        pytest.param("- Scores `[..., k]`: higher is better.\n", id="return value with a colon"),
        pytest.param("```pycon\n>>> compute_scores(1)\n2\n```", id="doctest"),
    ],
)
def test_render_reference_formats_docstring_as_markdown(render_reference, tmp_path, expected):
    (tmp_path / "example_package.py").write_text(textwrap.dedent(EXAMPLE_PACKAGE))
    assert expected in render_reference(tmp_path, ("example_package",))


def test_render_reference_ignores_package_in_working_directory(render_reference, in_tmp_path):
    (in_tmp_path / "nextitem_jax").mkdir()
    (in_tmp_path / "nextitem_jax" / "__init__.py").write_text('"""Another checkout."""')
    assert "Another checkout" not in render_reference()
