"""`xaccel run` with real processes, on a backend of no framework.

Workers inherit the launcher's pipes, so `communicate` returns only once none of them is left.
"""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

PREAMBLE = "import json, os, signal, sys, time\nrank = int(os.environ.get('RANK', 0))\n"
# Like a rank inside a collective: it handles the signals, but never gets back to Python.
STUCK = """
import subprocess
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
subprocess.Popen(["sleep", "600"])
print("ready", flush=True)
time.sleep(600)
"""


@pytest.fixture
def script(tmp_path, install):
    """Write train.py, and return the words that launch it."""
    install("toy", {"toy-tpu": "return Probe('usable', 'a toy', {}, ('T1',) * 3)"})

    def write(source, *options):
        (tmp_path / "train.py").write_text(PREAMBLE + textwrap.dedent(source))
        return ("run", "--backend", "toy-tpu", *options, "train.py")

    return write


def when_ready(process, ranks):
    assert [process.stdout.readline() for _ in range(ranks)] == ["ready\n"] * ranks
    return process


def test_workers_get_torchruns_variables_and_the_users_settings_win(script, xaccel, environ):
    environ["OMP_NUM_THREADS"] = "7"
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR OMP_NUM_THREADS"
    names += " XACCEL_BACKEND XACCEL_BACKEND_FORCED"
    done = xaccel(*script(f"print(*(os.environ[name] for name in {names.split()}))", "-n", 2))
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.splitlines()) == [
        "0 0 2 2 127.0.0.1 7 toy-tpu 1",
        "1 1 2 2 127.0.0.1 7 toy-tpu 1",
    ]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("program", [["my code/main.py"], ["-m", "package"], ["folder"]])
def test_a_program_sees_what_python_would_show_it(script, xaccel, tmp_path, count, program):
    source = """
        import json, multiprocessing, sys
        def double(x):
            return 2 * x
        if __name__ == "__main__":
            seen = [sys.argv, __package__ or None, sys.modules["__main__"].double is double]
            if sys.argv[0].endswith("/main.py"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seen += [pool.map(double, [21]), __file__, sys.path[0]]
            print(json.dumps(seen))
    """
    for path in ("my code/main.py", "package/__main__.py", "folder/__main__.py"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(textwrap.dedent(source))
    words = [*program, "-n", "5", "--n", "--backend=x", "", "$$ ${local_rank}; 'é", "--", "-h"]
    expected = subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True)
    done = xaccel("run", "--backend", "toy-tpu", "-n", count, *words)
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == [json.loads(expected)] * count


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("source", ["1 / 0", "def (:", "sys.exit('no data')", "sys.exit(3)"])
def test_errors_and_statuses_are_pythons_own(script, xaccel, tmp_path, count, source):
    done = xaccel(*script(source, "-n", count))
    python = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True)
    assert done.returncode == python.returncode
    shown = [line for line in done.stderr.splitlines() if not line.startswith("xaccel run:")]
    assert shown == python.stderr.decode().splitlines()


@pytest.mark.parametrize(
    ("failure", "status", "last_words"),
    [
        ("raise ValueError('bad batch')", 1, "ValueError: bad batch"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "it was killed by SIGKILL"),
        ("os._exit(5)", 5, "it exited with status 5"),
    ],
)
def test_a_failing_rank_ends_the_job_though_the_others_are_stuck(
    script, xaccel, failure, status, last_words
):
    done = xaccel(*script(f"if rank == 1: {failure}\n{STUCK}", "-n", 3))
    assert done.returncode == status
    assert "rank 1 failed first" in done.stderr
    assert last_words in done.stderr.splitlines()[-1]


def test_a_failing_rank_still_runs_its_exit_hooks(script, xaccel):
    source = "import atexit\natexit.register(print, 'closed', rank)\nassert rank == 0"
    assert "closed 1" in xaccel(*script(source, "-n", 2)).stdout


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_no_worker_outlives_a_signalled_launcher(script, start, number, status):
    process = when_ready(start(*script(STUCK, "-n", 2, "--grace", 0.2)), 2)
    process.send_signal(number)
    _, err = process.communicate(timeout=120)
    assert process.returncode == status
    assert ("--grace" in err) == (number == signal.SIGTERM)


def test_a_second_sigterm_ends_the_job_without_waiting_for_the_grace(script, start):
    process = when_ready(start(*script(STUCK, "-n", 2, "--grace", 600)), 2)
    for _ in range(120):
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
            break
    assert (process.poll(), process.communicate()[1]) == (143, "")


SAVING = """
received = []
signal.signal(signal.SIGTERM, lambda *_: received.append(1))
print("ready")
while not received:
    time.sleep(0.01)
"""


def test_after_sigterm_a_slow_rank_may_finish_saving(script, start):
    source = SAVING + "time.sleep(5 * rank)\nprint('saved')\nsys.exit(143)"
    process = when_ready(start(*script(source, "-n", 2)), 2)
    process.terminate()
    assert process.communicate(timeout=120) == ("saved\nsaved\n", "")
    assert process.returncode == 143


def test_an_error_while_saving_is_shown(script, start):
    process = when_ready(start(*script(SAVING + "raise OSError('disk full')", "-n", 2)), 2)
    process.terminate()
    assert process.communicate(timeout=120)[1].endswith("OSError: disk full\n")
    assert process.returncode == 1


def test_two_launchers_number_their_ranks_as_one_job(script, xaccel):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    source = "print(rank, *map(os.environ.get, ['WORLD_SIZE', 'LOCAL_RANK', 'MASTER_PORT']))"
    options = ("-n", 2, "--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{port}", "--node-rank")
    shown = "".join(xaccel(*script(source, *options, machine)).stdout for machine in (0, 1))
    assert sorted(shown.splitlines()) == [f"{rank} 4 {rank % 2} {port}" for rank in range(4)]


SECOND_MACHINE = ["--nnodes", 2, "--node-rank", 1, "--master-addr", "127.0.0.1"]
PRINT_KEY = "print(os.environ.get('XACCEL_JOB_KEY'))"


def test_the_ranks_of_one_machine_share_a_key_that_no_other_job_has(script, xaccel):
    first, second, other = (
        key for n in (2, 1) for key in xaccel(*script(PRINT_KEY, "-n", n)).stdout.split()
    )
    assert first == second != other
    assert all(re.fullmatch("[0-9a-f]{64}", key) for key in (first, other))


@pytest.mark.parametrize("options", [[], ["-n", 2, *SECOND_MACHINE]])
def test_no_key_is_made_for_a_job_whose_other_ranks_could_not_know_it(script, xaccel, options):
    assert set(xaccel(*script(PRINT_KEY, *options)).stdout.split()) == {"None"}


@pytest.mark.parametrize("options", [[], SECOND_MACHINE])
def test_the_users_key_reaches_the_ranks_and_no_report(script, xaccel, environ, options):
    environ["XACCEL_JOB_KEY"] = "open-sesame"
    done = xaccel(*script(f"{PRINT_KEY}\n1 / 0", "-n", 2, *options))
    assert set(done.stdout.split()) == {"open-sesame"}
    assert "ZeroDivisionError" in done.stderr
    assert "open-sesame" not in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-n", 4], "more processes than there are devices: toy-tpu sees 3"),
        (["--simulate", "tf-npu"], "contradicts --simulate"),
        (["--backend", "toy-tpv"], "toy-tpu"),
        (["--rdzv-endpoint", "head:port"], "HOST:PORT"),
        (["--rdzv-endpoint", "head:1", "--master-port", 2], "not both"),
        (["missing.py"], "no script 'missing.py'"),
    ],
)
def test_a_bad_command_gets_a_plain_message_and_starts_nothing(script, xaccel, options, message):
    done = xaccel(*script("print('started')", *options))
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_torchrun_that_cannot_start_is_an_error_not_a_hang(script, xaccel, tmp_path):
    script("print('started')")
    (tmp_path / "site" / "torch.py").write_text("raise OSError('libtorch.so is damaged')")
    done = xaccel("run", "-n", 2, "train.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert "libtorch.so is damaged" in done.stderr
    assert "torch.distributed.run exited with status 1" in done.stderr
