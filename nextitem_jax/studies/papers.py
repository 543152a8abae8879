"""The table of papers whose experiments can be reproduced."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from nextitem_jax.reporting.tables import Table
from nextitem_jax.studies import atm_paper, hybrids_paper, published
from nextitem_jax.studies.reproduction import Reproduction

__all__ = ["PAPERS", "Paper", "Reproduction"]


@dataclasses.dataclass(frozen=True)
class Paper:
    """The experiments of one paper.

    Attributes:
        run_experiments: runs the named experiments for a `Reproduction`, and yields their tables.
        parts: the names of its experiments.
        methods: the models in its main table.
        datasets: the datasets for which it reports metrics.
    """

    run_experiments: Callable[[Reproduction, Sequence[str]], Iterator[Table]]
    parts: tuple[str, ...]
    methods: tuple[str, ...]
    datasets: tuple[str, ...]


PAPERS = {
    "atm": Paper(atm_paper.run_experiments, atm_paper.PARTS, published.ATM_METHODS, tuple(published.ATM_SIZES)),
    "hybrids": Paper(
        hybrids_paper.run_experiments, hybrids_paper.PARTS, hybrids_paper.METHODS, tuple(published.HYBRID_TABLES)
    ),
}
