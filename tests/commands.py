"""The tests run the package's commands in their own process, or in a new one.

`run_command` is quick, since it imports nothing again and reuses compiled steps. `start` and
`finish` are for what needs a process of its own: signals, several devices or hosts, a clean
environment, or code that must not be imported yet.
"""

import io
import logging
import os
import runpy
import signal
import subprocess
import sys
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import jax
import pytest
from absl import flags
from absl.testing import flagsaver

import bst_jax.cli  # noqa: F401  Its flags are defined once, and must outlive each command's.
from tests.helpers import ROOT


def run_command(module, *arguments, cwd=ROOT, status=0):
    """Runs `python -m module` in this process, checks its exit status, and returns its output."""
    output = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, _restoring_the_process(patch):
        patch.chdir(cwd)
        patch.syspath_prepend(cwd)
        patch.setattr(sys, "argv", [module, *map(str, arguments)])
        patch.setattr(warnings, "showwarning", _print_warning)
        with redirect_stdout(output), redirect_stderr(output), pytest.raises(SystemExit) as ended:
            runpy.run_module(module, run_name="__main__")

    code = ended.value.code or 0
    if isinstance(code, str):  # Python prints such a code, and exits with 1.
        print(code, file=output)
        code = 1
    assert code == status, output.getvalue()
    return output.getvalue()


def _print_warning(message, category, filename, lineno, file=None, line=None):
    sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))


@contextmanager
def _restoring_the_process(patch):
    """Undoes what a command sets up for its process: flags, logging and the signal handler."""
    loggers = [logging.getLogger(name) for name in (None, "absl", "bst_jax")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        patch.setattr(logger, "handlers", list(logger.handlers))
        patch.setattr(logger, "propagate", logger.propagate)
    patch.setattr(warnings, "formatwarning", warnings.formatwarning)
    patch.setattr("gc.freeze", lambda: None)  # It would keep every earlier test's garbage.
    patch.setattr("atexit.register", lambda function, *args, **options: function)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with flagsaver.flagsaver(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # as Python does outside pytest
            yield
    finally:
        flags.FLAGS.unparse_flags()
        signal.signal(signal.SIGTERM, handler)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def start(module, *arguments, cwd=ROOT, **environment):
    """Starts `python -m module` as a new process, with these further environment variables."""
    if jax.default_backend() != "cpu":
        pytest.skip("Commands, and several devices and hosts, are tested on CPUs.")
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    """Waits for a process, checks its exit status, and returns its output."""
    output, _ = process.communicate(timeout=600)
    assert process.returncode == status, output
    return output
