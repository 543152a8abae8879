"""The code common to all commands: flag parsing, JAX setup, model and run loading, and error reporting."""

import importlib.util
import os
import pathlib
import signal
import sys
import types
from collections.abc import Callable

import jax
import platformdirs
from absl import app, flags, logging

import nextitem_jax as nx
from nextitem_jax.filesystem import SIGNAL_EXIT_STATUS_BASE
from nextitem_jax.models.registry import find_model, get_model_label

from . import parameters

DEFAULT_MODEL = "auto"
_MAX_COMPILATION_CACHE_BYTES = 2**30

COMPILATION_CACHE = flags.DEFINE_bool(
    "compilation_cache", True, "Keeps compiled programs in your cache directory, up to 1 GiB."
)


def run_command(main: Callable[[], None], summary: str | None, positional: flags.FlagHolder | None = None) -> None:
    """Parses the flags, calls `main` and exits. A `UserError` or `OSError` prints one line and no traceback.

    Args:
        main: the body of the command.
        summary: the first line of `--help`.
        positional: a flag whose value may also be given as the first positional argument.
    """

    def parse_flags(argv: list[str]) -> list[str]:
        _parse_flags(argv, summary, positional)
        return argv[:1]

    app.run(lambda _: _call_with_error_handling(main), flags_parser=parse_flags)


def print_status(text: str) -> None:
    """Prints a line that is not a result, on stderr."""
    print(text, file=sys.stderr, flush=True)


def load_model_class(name: str) -> type[nx.Model]:
    """Returns the class of a registered model, or the class that `FILE.py:CLASS` names."""
    path, _, class_name = name.rpartition(":")
    if not path and not name.endswith(".py"):
        return find_model(name)
    module = _import_file(pathlib.Path(path))
    if module is None:
        raise nx.UserError(f"--model={name} names no class in a Python file: write it as in --model=mine.py:Mine.")
    model_class = getattr(module, class_name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, nx.Model)):
        raise nx.UserError(f"{path} has no subclass of nextitem_jax.Model called {class_name!r}: check its name.")
    return model_class


def load_finished_run(workdir: str, *model_names: str) -> nx.Run:
    """Opens the run in `workdir`, which must have finished. `model_names` are as in `load_model_class`."""
    run = nx.Run.load(workdir, *map(load_model_class, model_names))
    if not run.metrics:
        raise nx.UserError(f"Training in {workdir} has not finished: repeat its train command.")
    return run


def check_run_uses_models(run: nx.Run, *model_names: str) -> None:
    """Raises for a model that `run` does not use, which the user would otherwise take for the one that was scored."""
    used_classes = _list_model_classes(run.config.model)
    for name in model_names:
        if load_model_class(name) not in used_classes:
            raise nx.UserError(f"This run's model is {get_model_label(run.config.model)}: remove --model={name}.")


def _list_model_classes(model: nx.Model) -> set[type[nx.Model]]:
    return {type(model)}.union(*map(_list_model_classes, model.member_models))


def _import_file(path: pathlib.Path) -> types.ModuleType | None:
    """Imports a Python file once. Returns None if `path` is not one."""
    spec = importlib.util.spec_from_file_location(f"nextitem_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        return None
    imported_path = getattr(sys.modules.get(spec.name), "__file__", None)
    if imported_path != spec.origin:  # a file in another directory may have the same name
        sys.path.append(str(path.resolve().parent))  # for the file's own imports
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def _parse_flags(argv: list[str], summary: str | None, positional: flags.FlagHolder | None) -> None:
    if "--help" in argv or "-h" in argv:
        print(summary, *map(flags.FLAGS.module_help, reversed(parameters.list_flag_modules())), sep="\n")
        sys.exit()
    try:
        _, *arguments = flags.FLAGS(argv)
    except flags.Error as error:
        sys.exit(f"error: {error} (see --help)")
    if arguments and positional is not None:
        flags.FLAGS[positional.name].parse(arguments.pop(0))
    if arguments:
        argument = arguments[0]
        sys.exit(f"error: {argument!r} is not a flag: write it as in --data={argument}, and quote any pattern.")


def _call_with_error_handling(main: Callable[[], None]) -> None:
    logging.set_verbosity(logging.FATAL)  # Orbax logs every save
    try:
        _configure_compilation_cache()
        main()
    except nx.UserError as error:
        message = " ".join(str(error).split())
        sys.exit(f"error: {parameters.replace_parameter_names(message)}")
    except BrokenPipeError:
        # As after `| head`. A normal exit would flush stdout, and fail again.
        os._exit(SIGNAL_EXIT_STATUS_BASE + signal.SIGPIPE)
    except OSError as error:
        sys.exit(f"error: {error}: check the path, its permissions and the free space.")
    except KeyboardInterrupt:
        print_status("Interrupted.")
        sys.exit(SIGNAL_EXIT_STATUS_BASE + signal.SIGINT)


def _configure_compilation_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", COMPILATION_CACHE.value)
    if not COMPILATION_CACHE.value or jax.config.values["jax_compilation_cache_dir"]:
        return
    directory = platformdirs.user_cache_path("nextitem-jax") / "compiled"
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)  # whoever can write here can run code in this process
    except OSError:
        return  # without a cache, the command is only slower
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_compilation_cache_max_size", _MAX_COMPILATION_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
