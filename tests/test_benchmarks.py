"""The benchmark command, for this package only. The peers need environments of their own."""

import re

from helpers import get_command_output, make_random_sequences

import nextitem_jax as nx


def test_benchmarks_command_times_gradient_and_closed_form_models(tmp_path):
    nx.save_interactions(nx.Interactions.from_sequences(make_random_sequences()), tmp_path)
    output = get_command_output("benchmarks", f"--data={tmp_path}", "--only=fmc,popular", "--losses=bpr", "--rounds=1")
    assert output.startswith("Devices: 1 x cpu")
    assert re.findall(r"(?m)^\| (`.*?)(?: \| [\d,.]+){6} \|$", output) == ["`fmc`, bpr", "`popular`"]
