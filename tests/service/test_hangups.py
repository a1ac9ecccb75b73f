"""A server that was started from a terminal, which is then closed."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support import CORRAL, environment, wait_for
from tests.tiny_models import write_model

SHELL = """
import fcntl, os, signal, subprocess, sys, termios
terminal, manner, *command = sys.argv[1:]
os.setsid()
fcntl.ioctl(os.open(terminal, os.O_RDWR), termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, signal.SIG_IGN if manner == "nohup" else signal.SIG_DFL)
job = subprocess.Popen(command, process_group=0)
signal.signal(signal.SIGHUP, lambda *_: manner == "disown" or job.send_signal(signal.SIGHUP))
print(job.pid, flush=True)
sys.exit(job.wait())
"""
"""As a shell does, it passes a hang-up on to its job, unless that is disowned."""


@contextmanager
def in_terminal(folder, manner):
    """Gives the shell, the server, a reader of its log, and a function that closes the terminal."""
    source, log = write_model(folder, "llama"), folder / "log"
    (folder / "corral.toml").write_text(f'[models.m]\nsource = "{source}"\nload_on_startup = false')
    command = [CORRAL, "serve", "--port", "0", "--config", folder / "corral.toml"]
    ours, theirs = os.openpty()
    with (
        os.fdopen(ours, "rb") as window,
        os.fdopen(theirs, "rb"),
        log.open("w") as stderr,
        subprocess.Popen(
            [sys.executable, "-c", SHELL, os.ttyname(theirs), manner, *command],
            env=environment(CORRAL_HOME=str(folder / "home")),
            stdout=subprocess.PIPE,
            stderr=stderr,
        ) as shell,
    ):
        server = psutil.Process(int(shell.stdout.readline()))
        try:
            wait_for(lambda: "Ready at" in log.read_text(), 120)
            yield shell, server, log.read_text, window.close
        finally:
            with suppress(psutil.NoSuchProcess):
                server.terminate()


def test_sighup_reloads_until_the_terminal_closes_and_that_stops_the_server(tmp_path):
    with in_terminal(tmp_path, "plain") as (shell, server, log, close):
        server.send_signal(signal.SIGHUP)
        wait_for(lambda: "Reloaded" in log())
        close()
        assert shell.wait(30) == 0
    assert (log().count("Reloaded"), "Stopping, as the terminal" in log()) == (1, True)


@pytest.mark.parametrize("manner", ["nohup", "disown"])
def test_a_server_that_is_to_outlive_its_terminal_still_reloads(tmp_path, manner):
    with in_terminal(tmp_path, manner) as (shell, server, log, close):
        close()
        wait_for(lambda: "the server goes on" in log())
        assert "Reloaded" not in log()
        server.send_signal(signal.SIGHUP)
        wait_for(lambda: "Reloaded" in log())
        assert shell.poll() is None
