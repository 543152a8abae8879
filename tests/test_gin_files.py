"""Gin files and bindings."""

import dataclasses

import pytest
from helpers import ROOT

import nextitem_jax as nx
from experiments.gin_files import apply_gin, read_model_name

# The settings that each file states. Its model's defaults must equal them, except for the evaluation protocol.
SHIPPED_SETTINGS = {
    "atm": {
        "model": {"width": 64, "order": 4, "aggregation": "position-attention", "squared": False},
        "loss": {"name": "bpr"},
        "optimizer": {"name": "adam", "learning_rate": 0.005, "penalty": 0.005},
        "training": {"batch_size": 1000, "epochs": 200},
        "evaluation": {"cutoffs": (10, 50)},
        "splitting": {"ties": "file-order"},
    },
    "attention-cnn": {
        "model": {"width": 64, "max_length": 50, "blocks": 2, "heads": 1, "dropout": 0.5, "kernel_size": 1},
        "loss": {"name": "bce"},
        "optimizer": {"learning_rate": 0.001, "options": {"b2": 0.98}},
        "training": {"batch_size": 800, "epochs": 200},
        "evaluation": {"cutoffs": (10,), "negatives": 100},
        "splitting": {"ties": "file-order"},
    },
}


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        ("Atm.order = 'four'", r"Atm\.order.*'four'"),
        ("Atm.order = 0", r"Atm\.order.*\b0\b"),
        ("Atm.order = 2.5", r"Atm\.order.*2\.5"),
        ("Atm.ordr = 2", "did you mean 'order'"),
        ("Atm.num_items = 2", "no setting 'num_items'"),
        ("Atm.aggregation = 'avg'", "choose from max, average"),
        ("Atm.aggregation = max", "text in quotes"),
        ("Optimiser.name = 'sgd'", "did you mean 'Optimizer'"),
        ("Optimizer.name = 'adamm'", "must name an optimizer in optax.*'adamm'"),
        ("Optimizer.name = 'chain'", "Optimizer.name"),
        ("Optimizer.options = {'beta': 0.9}", "beta"),
        ("Optimizer.learning_rate = %RATE", "RATE"),
        ("AttentionCnn.heads = 2", "pass --model=attention-cnn"),
        ("train/Atm.order = 2", "scope 'train'"),
        ("Evaluation.cutoffs = []", "is empty"),
    ],
)
def test_apply_gin_names_invalid_setting(binding, expected):
    with pytest.raises(nx.UserError, match=expected):
        apply_gin(nx.Config.for_model("atm"), [], [binding])


def test_apply_gin_gives_later_binding_precedence_under_any_model_name():
    bindings = ["Hybrid.layers = ['lstm', 'attention', 'cnn']", "AttentionCnn.width = 32", "Model.width = 16"]
    model = apply_gin(nx.Config.for_model("sasrec"), [], bindings).model
    assert model.layers == ("lstm", "attention", "cnn")
    assert model.width == 16


@pytest.mark.parametrize(("model", "file_name"), [("atm", "atm.gin"), ("attention-cnn", "attention_cnn.gin")])
@pytest.mark.parametrize("is_path", [False, True])
def test_shipped_gin_file_states_model_defaults(model, file_name, is_path):
    file = str(ROOT / "experiments" / "configs" / file_name) if is_path else file_name
    defaults = nx.Config.for_model(model)

    config = apply_gin(defaults, [file], [])

    stated_settings = {}
    for section, setting in defaults.default_values:
        if config.is_explicit(section, setting):
            stated_settings.setdefault(section, {})[setting] = getattr(config.sections[section], setting)
    assert stated_settings == SHIPPED_SETTINGS[model]
    assert dataclasses.replace(config, evaluation=defaults.evaluation, splitting=defaults.splitting) == defaults


@pytest.mark.parametrize("file_name", sorted(path.name for path in (ROOT / "experiments" / "configs").iterdir()))
def test_shipped_gin_file_pins_file_order(file_name):
    config = apply_gin(nx.Config.for_model(read_model_name(file_name)), [file_name], [])
    assert config.splitting.ties == "file-order"
