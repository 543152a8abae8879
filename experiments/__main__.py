"""The `nextitem` program."""

import importlib
import sys

import tabulate

COMMANDS = {
    "describe": "report how a dataset was read and what it holds",
    "train": "train a model, then test its best epoch",
    "evaluate": "score a saved run",
    "recommend": "write top-K recommendations for users or histories",
    "blend": "combine runs into an ensemble, weighted on validation",
    "explain": "show which recent items a model attended to",
    "export": "write embeddings for a vector index",
    "tune": "search a model's settings on validation",
    "compare": "compare models over seeds, with significance tests and plots",
    "reproduce": "run a paper's experiments",
}


def main() -> None:
    """Runs the command that the first argument names."""
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("--help", "-h", "help"):
        print("usage: nextitem COMMAND [--help]", tabulate.tabulate(COMMANDS.items(), tablefmt="plain"), sep="\n\n")
    elif name in COMMANDS:
        # Only the chosen command is imported, because commands define flags of the same names.
        importlib.import_module(f".{name}", __package__).run()
    else:
        sys.exit(f"error: There is no command {name!r}: choose from {', '.join(COMMANDS)}.")


if __name__ == "__main__":
    main()
