import json
from pathlib import Path

import pytest
import tensorflow as tf

SCRIPT = Path(__file__).parent / "scripts" / "on_ranks.py"
needs_2_6 = pytest.mark.skipif(
    not tf.__version__.startswith("2.6."), reason="Ascend's adapter needs TensorFlow 2.6"
)


@pytest.fixture(
    scope="module",
    params=["cpu", *(pytest.param(name, marks=needs_2_6) for name in ("npu", "npu by rank table"))],
)
def ranks(request, observe, tmp_path_factory):
    env = {}
    if "table" in request.param:
        devices = [{"device_id": str(n), "rank_id": str(n)} for n in range(2)]
        servers = [{"server_id": "127.0.0.1", "device": devices}]
        table = tmp_path_factory.mktemp("table") / "ranks.json"
        table.write_text(json.dumps({"status": "completed", "server_list": servers}))
        env = {"RANK_TABLE_FILE": str(table)}
    flags = ["--backend", "tf-cpu"] if request.param == "cpu" else ["--simulate", "tf-npu"]
    found = observe(SCRIPT, "-n", "2", *flags, env=env)
    assert len(found) == 2
    return found


def test_collectives_are_in_one_apply_graph_and_in_none_that_sees_a_batch(ranks):
    assert [rank["forward"] for rank in ranks] == [[False, False], [False]]
    assert [set(rank["apply"]) for rank in ranks] == [{True}, {True}]


def test_lazy_and_dense_rows_are_summed_over_the_ranks_from_rank_0s_weights(ranks):
    for rank in ranks:
        assert rank["lazy"] == [0.75, 0.5, 0.75, 0, 1, 1]
        assert rank["dense"] == [0.625, 0.25, 0.625, 0, 1, 1]  # Momentum carries the first three.


def test_a_variable_of_a_dtype_that_collectives_lack_is_shared_too(ranks):
    assert [rank["count"] for rank in ranks] == [7, 7]


def test_a_rank_that_fails_ends_the_job_while_the_others_wait(launch, tmp_path):
    script = tmp_path / "fails.py"
    script.write_text(
        "import xaccel\n"
        "backend = xaccel.get_backend()\n"
        "if backend.rank == 1:\n"
        "    raise ValueError('rank one broke')\n"
        "backend.all_reduce(1)\n"
    )
    done = launch("-n", "2", "--backend", "tf-cpu", script)
    assert done.returncode != 0
    assert "rank one broke" in "\n".join(done.stderr.splitlines()[-5:])


def test_the_example_learns_on_two_ranks(launch):
    example = Path(__file__).parents[2] / "examples" / "one_script.py"
    done = launch("-n", "2", "--backend", "tf-cpu", example, "--model", "embedding")
    assert done.returncode == 0, done.stderr
    *updates, accuracy = (float(line.split()[-1]) for line in done.stdout.splitlines())
    assert len(updates) == 20
    assert accuracy > 0.7
