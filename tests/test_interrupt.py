"""Ctrl-C while the program loads."""

import subprocess
import sys

import pytest

INTERRUPTED = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == {!r} and os.kill(os.getpid(), signal.SIGINT))
sys.argv = ["kvmath", "fit", "llama-3.1-8b", "h100"]
runpy.run_module("kvmath", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no signals")
@pytest.mark.parametrize("module", ["typer", "numpy", "pydantic", "typer.core"])
def test_ctrl_c_prints_no_traceback(module):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED.format(module)], capture_output=True, text=True)
    assert done.returncode in (130, -2)
    assert "Traceback" not in done.stderr
