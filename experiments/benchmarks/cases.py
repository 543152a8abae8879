"""The comparisons with other libraries. Width, depth and loss are equal; each library keeps its default batch size."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .workers import LibraryConfig

_WIDTH = 64
_CORNAC_IN_BATCH_NEGATIVES = 512
_RECBOLE_BATCH_SIZES = (512, 2048, 8192)
_RECTOOLS_BATCH_SIZES = (32, 128, 512)


@dataclasses.dataclass(frozen=True)
class BenchmarkCase:
    """One task, timed in this package and in its peers. The fastest peer is reported."""

    task: str
    ours: LibraryConfig
    peers: tuple[LibraryConfig, ...]


def _make_recbole_config(model: str, **overrides: Any) -> LibraryConfig:
    if overrides.get("loss_type") == "CE":
        overrides["train_neg_sample_args"] = None
    return LibraryConfig("recbole", model, {"embedding_size": _WIDTH, "hidden_size": _WIDTH, **overrides})


def _make_rectools_config(**overrides: Any) -> LibraryConfig:
    architecture = {"n_factors": _WIDTH, "n_blocks": 2, "n_heads": 1, "dropout_rate": 0.5}
    return LibraryConfig("rectools", "SASRec", architecture | overrides)


def _make_cornac_gru_config(**overrides: Any) -> LibraryConfig:
    return LibraryConfig("cornac", "GRU4Rec", {"layers": [_WIDTH], **overrides})


def _make_epoch_case(name: str, *peers: LibraryConfig, **overrides: dict[str, Any]) -> BenchmarkCase:
    return BenchmarkCase("time_epoch", LibraryConfig("nextitem", name, overrides), peers)


def _make_sasrec_case(max_length: int) -> BenchmarkCase:
    peer = _make_rectools_config(loss="BCE", n_negatives=1, session_max_len=max_length)
    return _make_epoch_case("attention-cnn", peer, model={"max_length": max_length})


def _make_gru_case(peer_negative_count: int) -> BenchmarkCase:
    peer = _make_cornac_gru_config(n_sample=peer_negative_count - _CORNAC_IN_BATCH_NEGATIVES)
    return _make_epoch_case("gru4rec", peer)


def _make_ranking_case(model: str) -> BenchmarkCase:
    # Fossil is the fastest of RecBole's sequential models at ranking.
    return BenchmarkCase("time_ranking", LibraryConfig("nextitem", model, training_minutes=1), (_RECBOLE_FOSSIL,))


def _make_kernel_case(task: str, peers: Sequence[LibraryConfig], *, users: int, items: int) -> BenchmarkCase:
    """Returns a case on random query and key vectors."""
    size = {"users": users, "items": items}
    ours = LibraryConfig("nextitem", overrides=size)
    return BenchmarkCase(task, ours, tuple(peer.add_overrides(**size) for peer in peers))


def _vary_peer_batch_size(case: BenchmarkCase, setting: str, batch_sizes: Sequence[int]) -> BenchmarkCase:
    """Returns `case` with its first peer at each of `batch_sizes`, and without the others."""
    peers = tuple(case.peers[0].add_overrides(**{setting: batch_size}) for batch_size in batch_sizes)
    return dataclasses.replace(case, peers=peers)


_RECBOLE_FOSSIL = _make_recbole_config("FOSSIL", loss_type="BPR")
_RECBOLE_SASREC = _make_recbole_config("SASRec", loss_type="CE", inner_size=_WIDTH, n_heads=1)
_TOP_K_PEERS = (LibraryConfig("topk", "torch"), LibraryConfig("topk", "implicit"))

CASES = {
    "attention-cnn": _make_sasrec_case(50),
    "attention-cnn-200": _make_sasrec_case(200),
    "attention-cnn-softmax": _make_epoch_case("attention-cnn", _RECBOLE_SASREC, loss={"name": "softmax"}),
    "atm": _make_epoch_case("atm", _make_recbole_config("TransRec")),
    "transrec": _make_epoch_case("transrec", _make_recbole_config("TransRec")),
    "fpmc": _make_epoch_case(
        "fpmc", _make_recbole_config("FPMC"), LibraryConfig("cornac", "FPMC", {"embedding_dim": _WIDTH})
    ),
    "fossil": _make_epoch_case("fossil", _RECBOLE_FOSSIL),
    "caser": _make_epoch_case(
        "caser",
        _make_recbole_config("Caser", loss_type="BPR", MAX_ITEM_LIST_LENGTH=5, nh=16),
        loss={"name": "bpr", "negatives": 1},
    ),
    "narm": _make_epoch_case(
        "narm", _make_recbole_config("NARM", loss_type="CE"), model={"hidden": _WIDTH, "max_length": 50}
    ),
    "gru4rec-default-negatives": _make_gru_case(2560),
    "gru4rec-512-negatives": _make_gru_case(512),
    "gru4rec-softmax": _make_epoch_case(
        "gru4rec", _make_recbole_config("GRU4Rec", loss_type="CE"), loss={"name": "softmax"}
    ),
    "bprmf-sgd": _make_epoch_case(
        "bprmf", LibraryConfig("cornac", "BPR", {"k": _WIDTH}), optimizer={"name": "sgd", "learning_rate": 50.0}
    ),
    "rank-fossil": _make_ranking_case("fossil"),
    "rank-atm": _make_ranking_case("atm"),
    "rank-attention-cnn": _make_ranking_case("attention-cnn"),
    "ranks-against-product": _make_kernel_case(
        "time_target_ranks", [LibraryConfig("nextitem", "product")], users=22_500, items=12_000
    ),
    "top-50-of-12000": _make_kernel_case("time_top_k", _TOP_K_PEERS, users=22_500, items=12_000),
    "top-50-of-156000": _make_kernel_case("time_top_k", _TOP_K_PEERS, users=4096, items=156_000),
}
CASES |= {
    f"{name}-any-batch": _vary_peer_batch_size(CASES[name], "train_batch_size", _RECBOLE_BATCH_SIZES)
    for name in ("transrec", "fpmc", "fossil", "caser", "narm")
}
CASES["attention-cnn-any-batch"] = _vary_peer_batch_size(CASES["attention-cnn"], "batch_size", _RECTOOLS_BATCH_SIZES)

# Each library's most promising network, with a softmax loss. Short windows make padded epochs cheaper.
ACCURACY_BASELINES = {
    "rectools": _make_rectools_config(loss="softmax", session_max_len=20),
    "recbole": _RECBOLE_SASREC.add_overrides(MAX_ITEM_LIST_LENGTH=20),
    "cornac": _make_cornac_gru_config(logq=1.0, dropout_p_embed=0.5),
}

_RECBOLE_LEAVE_ONE_OUT = {"eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO", "group_by": "user"}}
# RecBole reads for a non-sequential model, because a sequential one would make it copy every prefix.
PEER_READERS = (LibraryConfig("rectools"), LibraryConfig("recbole", "BPR", _RECBOLE_LEAVE_ONE_OUT))
