"""`--max-restarts` and `--timeout` with real processes, on a backend of no framework."""

import importlib.util
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from xaccel.launch.layout import free_port

PREAMBLE = """\
import ctypes, os, signal, sys, time, xaccel
from xaccel.plugin import Cluster, host_ranks
ranks = host_ranks(Cluster.from_environment())
start = int(os.environ.get("XACCEL_RESTARTS", 0))
def hold_the_lock():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""
HOLDING = "train.py, line 8, in hold_the_lock"


@pytest.fixture
def script(tmp_path, install):
    """Write train.py, and return the words that launch it."""
    install("toy", {"toy-tpu": "return Probe('usable', 'a toy', {}, ('T1',) * 3)"})

    def write(source, *options):
        (tmp_path / "train.py").write_text(PREAMBLE + textwrap.dedent(source))
        return ("run", "--backend", "toy-tpu", *options, "train.py")

    return write


@pytest.fixture
def by_hand(tmp_path, environ):
    """Start train.py as a rank of another launcher's job."""
    started, port = [], free_port()

    def start(rank, size, **variables):
        job = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env = {**environ, **{name: str(value) for name, value in {**job, **variables}.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "train.py"]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_each_restart_prints_its_cause_until_none_is_left(script, xaccel):
    source = """
        from xaccel.distributed import restarts
        restarts.warn_if_starting_over(updates=0, local_rank=ranks.rank)
        ranks.any(True)
        if ranks.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL) if start == 0 else sys.exit(7)
        ranks.any(True)
    """
    done = xaccel(*script(source, "-n", 2, "--max-restarts", 1))
    assert done.returncode == 7
    assert [line.partition(",")[0] for line in done.stderr.splitlines()] == [
        "xaccel run: rank 1 failed first: it was killed by SIGKILL",
        "xaccel run: restart 1 of 1.",
        "The job was restarted",
        "xaccel run: no restart is left of the 1 allowed.",
        "xaccel run: rank 1 failed first: it exited with status 7.",
    ]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise xaccel.ConfigError('no')", 1),
        ("raise xaccel.DivergedError('no')", 1),
        ("raise KeyboardInterrupt", 130),
        ("sys.exit(143)", 143),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143),
    ],
)
def test_what_would_only_happen_again_or_was_asked_for_is_not_retried(
    script, xaccel, ending, status
):
    done = xaccel(*script(f"print('started')\n{ending}", "--max-restarts", 3))
    assert (done.returncode, done.stdout) == (status, "started\n")


def test_a_signalled_launcher_restarts_nothing_even_if_a_rank_then_fails(script, start):
    source = """
        received = []
        signal.signal(signal.SIGTERM, lambda *_: received.append(1))
        print("started")
        while not received:
            time.sleep(0.01)
        raise OSError("disk full")
    """
    process = start(*script(source, "--max-restarts", 3))
    assert process.stdout.readline() == "started\n"
    process.terminate()
    assert (process.communicate(timeout=240)[0], process.returncode) == ("", 1)


def test_long_work_on_the_host_is_no_hang(script, xaccel):
    source = """
        import time, xaccel.plugin
        with xaccel.plugin.long_host_work():
            time.sleep(7)
    """
    assert xaccel(*script(source, "--timeout", 3)).returncode == 0


def test_a_save_that_outlasts_the_timeout_is_no_hang_but_a_held_lock_is(script, xaccel):
    source = """
        import numpy as np
        from xaccel import storage
        from xaccel.storage import tensor_files
        ranks.any(True)
        if ranks.rank == 0:  # A slow disk.
            tensors = {str(n): storage.HostTensor("int64", np.arange(2)) for n in range(30)}
            for piece in tensor_files.serialize(tensors):
                time.sleep(0.2)
        ranks.any(True)
        print("saved")
        if ranks.rank == 1:
            hold_the_lock()
        ranks.any(True)
    """
    done = xaccel(*script(source, "-n", 3, "--timeout", 4))
    assert (done.returncode, done.stdout) == (124, "saved\n" * 3), done.stderr
    first, others, *_ = done.stderr.splitlines()
    assert re.fullmatch(
        f".* 4 seconds. Rank 1 is behind, with no update counted, at .*{HOLDING}.", first
    )
    assert re.match(r"  ranks? 0.*: with no update counted, at .*train.py, line 22", others)
    assert done.stderr.count("Its stack") == 1


def test_the_variable_ends_every_rank_under_another_launcher_and_names_a_missing_one(
    script, by_hand
):
    script("""
        from xaccel.distributed.hangs import watch
        watch.start(Cluster.from_environment())
        ranks.any(True)
    """)
    first, second = (by_hand(rank, 3, XACCEL_TIMEOUT=1) for rank in (0, 1))
    assert re.search("no answer from ranks? (1-)?2:", first.communicate(timeout=240)[1])
    assert first.returncode == -signal.SIGKILL
    assert second.wait(240) != 0


def test_without_a_timeout_a_stall_in_training_is_reported_once_and_the_job_goes_on(
    script, by_hand
):
    script("""
        from xaccel import heartbeat
        from xaccel.distributed.hangs import watch
        watch.REPORT_SECONDS = 0.3
        with watch.training(updates=5):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            while signal.sigwait([signal.SIGUSR1]) != signal.SIGUSR1:
                pass
            heartbeat.reach_update(6)
            time.sleep(1.5)
    """)
    process = by_hand(0, 1)
    assert re.search("Rank 0 is stuck after update 5, at .*line 15", process.stderr.readline())
    process.send_signal(signal.SIGUSR1)
    rest = process.stderr.read()
    assert ("The job goes on" in rest, "is stuck" in rest, process.wait()) == (True, False, 0)


def test_a_rank_that_cannot_act_on_sigterm_says_where_it_is_and_ends(script, by_hand):
    script("""
        from xaccel.training.signals import on_sigterm
        with on_sigterm(print, alone=True):
            ctypes.PyDLL(None).write(1, b"blocked\\n", 8), hold_the_lock()
    """)
    once, twice = by_hand(0, 1, XACCEL_GRACE=1), by_hand(0, 1, XACCEL_GRACE=600)
    for process in (once, twice):
        assert process.stdout.readline() == "blocked\n"
        process.terminate()
    for process in (once, twice):
        assert any("got SIGTERM" in line and HOLDING in line for line in process.stderr)
    twice.terminate()
    assert "after SIGTERM and 1 seconds" in once.stderr.read()
    assert "second SIGTERM" in twice.stderr.read()
    assert once.wait() == twice.wait() == -signal.SIGKILL


@pytest.mark.parametrize("options", [[], ["--max-restarts", 1]])
def test_exit_hooks_learn_that_the_script_failed(script, xaccel, options):
    source = "import atexit\natexit.register(lambda: print(repr(sys.last_value)))\n"
    done = xaccel(*script(source + "raise xaccel.ConfigError('no')", *options))
    assert done.stdout == "ConfigError('no')\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--nnodes", "3:2"], "MIN:MAX"),
        (["--timeout", 0], "--timeout must be"),
        (["--max-restarts", -1], "--max-restarts must be"),
        (["--nnodes", "1:2"], "--nnodes 1:2 needs --rdzv-endpoint"),
        pytest.param(
            ["--nnodes", "1:2", "--rdzv-endpoint", "127.0.0.1:29400", "--node-rank", 1],
            "torch is not installed",
            marks=pytest.mark.skipif(bool(importlib.util.find_spec("torch")), reason="It is."),
        ),
    ],
)
def test_bad_limits_are_refused_and_start_nothing(script, xaccel, options, message):
    done = xaccel(*script("print('started')", *options))
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
