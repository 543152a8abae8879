"""Runs commands inside the test process, which saves the seconds that a new process spends on imports."""

import contextlib
import importlib
import io
import signal
import sys
from typing import NamedTuple
from unittest import mock

from absl import flags

# Gin rejects a second registration of a class name, so this module must be imported only once.
_PERSISTENT_MODULE = "experiments.gin_files"


class CommandResult(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def call_command(name, *arguments):
    """Runs a command with newly defined flags, in the working directory, and returns its status and output."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    stderr = io.StringIO()
    returncode = 0
    with (
        _isolate_command_modules(),
        _restore_signal_handlers(),
        mock.patch.object(sys, "argv", ["nextitem", name, *map(str, arguments)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            importlib.import_module("experiments.__main__").main()
        except SystemExit as request:
            returncode = request.code or 0
    if isinstance(returncode, str):  # the interpreter would print it, and exit with status 1
        print(returncode, file=stderr)
        returncode = 1
    return CommandResult(returncode, stdout.buffer.getvalue().decode(), stderr.getvalue())


def call_successfully(name, *arguments):
    """Calls a command that must succeed, and returns its result."""
    result = call_command(name, *arguments)
    assert result.returncode == 0, result.stderr
    return result


def get_command_error(name, *arguments):
    """Calls a command that must fail with one line and no other output, and returns that line."""
    result = call_command(name, *arguments)
    assert result.returncode != 0
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


@contextlib.contextmanager
def _isolate_command_modules():
    """Hides the command modules and flags that are already loaded, because commands define flags of the same names."""
    saved_modules = _pop_command_modules()
    saved_flags = _pop_command_flags()
    try:
        yield
    finally:
        _pop_command_modules()
        _pop_command_flags()
        sys.modules.update(saved_modules)
        for module_name, flag in saved_flags:
            flags.DEFINE_flag(flag, module_name=module_name)


def _pop_command_flags():
    flags_by_module = flags.FLAGS.flags_by_module_dict()
    removed_flags = [
        (name, flag) for name in filter(_is_command_module, flags_by_module) for flag in flags_by_module[name]
    ]
    for _, flag in removed_flags:
        delattr(flags.FLAGS, flag.name)
    return removed_flags


def _pop_command_modules():
    return {name: sys.modules.pop(name) for name in filter(_is_command_module, list(sys.modules))}


def _is_command_module(name):
    return name.partition(".")[0] == "experiments" and name != _PERSISTENT_MODULE


@contextlib.contextmanager
def _restore_signal_handlers():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
