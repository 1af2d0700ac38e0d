"""The micro-batch is the unit of work, and the ranks only share micro-batches out."""

import ast
import copy
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import xaccel
from xaccel.loading.rank_split import RankSplit
from xaccel_torch.parallel.weighted_mean import MeanOverRanks, Share

SCRIPT = Path(__file__).parent / "scripts" / "micro_batches.py"
ASSIGNED = {
    node.targets[0].id: node.value
    for node in ast.parse(SCRIPT.read_text()).body
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
}
LACKING = [] if torch.__version__ >= "2.9" else ["sharded", "a_sum_and_a_penalty"]
ALIKE = [each.id for each in ASSIGNED["ALIKE"].elts if each.id not in LACKING]
RESUMED = [each.value for each in ASSIGNED["RESUMED"].keys if each.value not in LACKING]


def launch(folder, *options):
    """Each rank's results, by the rank count."""
    pytest.importorskip("transformers")
    results = {}
    for count in (3, 2, 1):
        command = [
            sys.executable,
            "-m",
            "xaccel",
            "run",
            *options,
            "-n",
            str(count),
            SCRIPT,
            folder,
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        files = [folder / str(count) / f"{rank}.pt" for rank in range(count)]
        results[count] = [torch.load(file, weights_only=False) for file in files]
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("micro-batches"), "--backend", "torch-cpu")


def assert_same(found, expected, tolerance=1e-6):
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("name", ALIKE)
def test_every_rank_of_two_or_three_ends_as_one_process_does(results, name):
    for rank in [*results[2], *results[3]]:
        assert_same(rank[name], results[1][0][name])


@pytest.mark.skipif(bool(LACKING), reason="Sharding needs torch 2.9.")
def test_sharding_and_recomputing_change_nothing(results):
    assert_same(results[3][0]["sharded"], results[1][0]["replicated"])


def test_no_two_micro_batches_of_a_prediction_draw_alike(results):
    found = results[2][1]["sampling"]
    assert (len(set(found["draws"].ravel())), found["distinct"]) == (16, 8)


def test_a_prediction_from_a_batch_sampler_is_in_dataset_order(results):
    expected = torch.linspace(-1, 2, 29 * 4).reshape(29, 4).sin()
    assert np.array_equal(results[3][2]["sampling"]["rows"], expected)


@pytest.mark.parametrize("name", RESUMED)
@pytest.mark.parametrize("count", [3, 2, 1])
def test_a_run_of_three_ranks_is_finished_as_if_unbroken(results, name, count):
    found = results[count][0]["resumed"][name]
    unbroken = results[3][0]["resumed"][name]["unbroken"]
    assert_same(found["resumed"], unbroken, 1e-6 if count < 3 else 1e-12)
    assert [text for text in found["notices"] if "read again" not in text] == []


def test_a_rate_that_follows_the_rank_count_is_refused_where_the_update_is_kept(results):
    assert results[3][0]["scaled rate"] is None
    assert "global_batch_size=6" in results[2][1]["scaled rate"]


@pytest.mark.parametrize("count", [3, 2, 1])
def test_a_step_that_gathers_is_refused_more_micro_batches_than_ranks(results, count):
    assert "Leave out micro_batch_size" in results[count][-1]["gather refused"]


def test_a_run_that_unfreezes_a_layer_resumes_bit_for_bit(results):
    unbroken, *resumed = results[3][0]["unfreezing"]
    for each in resumed:
        assert_same({**each, "losses": 0}, {**unbroken, "losses": 0}, 0)


@pytest.mark.parametrize("count", [3, 2])
def test_your_own_loop_has_the_gradient_of_one_process(results, count):
    for name, expected in results[1][0]["own loop"].items():
        error = np.linalg.norm(results[count][-1]["own loop"][name] - expected)
        assert error < 1e-5 * np.linalg.norm(expected), name


@pytest.mark.parametrize("seed", range(3))
def test_the_ranks_micro_batches_are_consecutive_and_cover_the_batch(seed):
    draw = random.Random(seed)
    for _ in range(200):
        rows, ranks, size = draw.randint(1, 30), draw.randint(1, 6), draw.randint(1, 9)
        how = draw.choice([{"micro_batch_size": size}, {"micro_batches": size}])
        found = []
        for rank in range(ranks):
            split = RankSplit(30, rank, ranks, **how)
            mine = np.arange(rows)[split.share(rows)]
            found += [(part.number, list(mine[span])) for span, part in split.cut(rows)]
        cuts = range(size, rows, size) if "micro_batch_size" in how else size
        expected = [list(each) for each in np.array_split(np.arange(rows), cuts) if len(each)]
        assert [each for each in found if each[1]] == list(enumerate(expected))


def mean_output(model, batch):
    return model(batch).mean()


def make(backend, model, step=mean_output, **options):
    return backend.runner(model, backend.optimizers.create("sgd", model, lr=0.1), step, **options)


def test_running_statistics_are_those_of_a_plain_loop_over_the_micro_batches(backend):
    norm, x = nn.BatchNorm1d(1, momentum=None), torch.arange(12.0)[:, None]
    plain = copy.deepcopy(norm)
    for rows in x.split(2):
        plain(rows)
    make(backend, norm).train_epoch(backend.loader(x, global_batch_size=4, micro_batch_size=2))
    assert norm.running_mean.item() == plain.running_mean.item() == 5.5
    assert norm.running_var.item() == plain.running_var.item()


@pytest.mark.parametrize("micro_batch_size", [2, 4])
def test_a_step_that_raised_is_repeated_with_the_same_numbers(backend, micro_batch_size):
    def run(failing_call):
        backend.seed(0)
        model, calls = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout()), [0]

        def step(model, batch):
            loss = model(batch * random.random() + np.random.normal()).square().mean()
            calls[0] += 1
            if calls[0] == failing_call:
                raise OSError
            return loss

        runner = make(backend, model, step)
        data = backend.loader(torch.randn(16, 2), batch_size=4, micro_batch_size=micro_batch_size)
        if failing_call:
            with pytest.raises(OSError, match=r"^$"):
                runner.train_epoch(data)
        runner.train_epoch(data)
        return model.state_dict()

    torch.testing.assert_close(run(4), run(None), rtol=0, atol=0)


def test_without_backend_seed_the_draws_follow_torchs_seed(monkeypatch, backend):
    monkeypatch.setattr(backend, "_has_seed", False)

    def draws(seed):
        torch.manual_seed(seed)
        found = []

        def step(model, batch):
            found.append(torch.rand(()).item())
            return model(batch).mean()

        make(backend, nn.Linear(1, 1), step, accumulate=2).train_epoch([torch.ones(1, 1)] * 4)
        return found

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 8


def test_a_script_that_changes_its_sizes_gets_them(backend, tmp_path):
    def rows_of_an_epoch(epochs, accumulate=1, **sizes):
        seen = []

        def step(model, batch):
            seen.append(len(batch))
            return model(batch).mean()

        runner = make(backend, nn.Linear(1, 1), step, accumulate=accumulate)
        data = backend.loader(torch.ones(8, 1), **sizes)
        runner.fit(data, epochs=epochs, checkpoints=xaccel.Checkpoints(tmp_path))
        return seen

    assert rows_of_an_epoch(1, batch_size=4) == [4, 4]
    assert rows_of_an_epoch(2, batch_size=2, accumulate=2) == [2] * 4
    assert rows_of_an_epoch(3, batch_size=4, micro_batch_size=3) == [3, 1, 3, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batch_size": 2}, "Give global_batch_size too"),
        ({"micro_batch_size": 0, "batch_size": 2}, "micro_batch_size must be"),
        ({"batch_sampler": [[0]], "shuffle": True}, "Leave out the batch sizes"),
        ({"batch_sampler": iter([[0]])}, "afresh in each epoch"),
        ({"batch_sampler": [[0, 4]]}, "from 0 to 3"),
        ({"batch_sampler": [0, 1]}, "list of whole numbers"),
        ({"batch_sampler": []}, "no list of indices"),
        ({"batch_size": 2, "micro_batch_size": 1}, "In your own loop, leave it out"),
    ],
)
def test_bad_sizes_and_samplers_are_refused(backend, options, message):
    with pytest.raises(xaccel.XaccelError, match=message):
        list(backend.loader(torch.ones(4), **options))


def test_an_endless_batch_sampler_is_refused(backend):
    class Endless:
        def __iter__(self):
            while True:
                yield [0]

    with pytest.raises(xaccel.DataError, match="endless"):
        list(backend.loader(torch.ones(4), batch_sampler=Endless()))


def test_a_batch_sampler_whose_lists_changed_cannot_resume_mid_epoch(backend):
    loader = backend.loader(torch.arange(4), batch_sampler=[[3], [0, 1], [2]])
    assert next(iter(loader)).tolist() == [3]
    same = backend.loader(torch.arange(4), batch_sampler=[[3], [0, 1], [2]])
    same.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in same] == [[0, 1], [2]]
    other = backend.loader(torch.arange(4), batch_sampler=[[3], [0], [1, 2]])
    with pytest.raises(xaccel.CheckpointError, match="order has changed"):
        other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("ranks", [48, 512])
def test_bfloat16_gradients_are_not_divided_by_a_rounded_count(ranks):
    class OneRankHasTheGradient:
        """Adds as a ring does, in the tensor's own dtype. Only a count would be in every rank's."""

        def allreduce(self, tensors):
            others = torch.cat([tensors[0][:1] * 0, tensors[0][1:]])
            for _ in range(ranks - 1):
                tensors[0] += others
            return self

        def wait(self):
            pass

    gradient, mean = torch.tensor([ranks]).bfloat16(), MeanOverRanks(OneRankHasTheGradient())
    mean.send(gradient, Share.equal(ranks), last=True)
    mean.finish()
    assert gradient.item() == 1


def test_a_backward_pass_that_changes_its_first_gradient_spoils_no_later_one(backend):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return value.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient.data.neg_()

    def step(model, x):
        return xaccel.Mean(Reversed.apply(model(x).sum()), 1)

    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    runner = backend.runner(model, torch.optim.SGD(model.parameters(), 1), step, accumulate=4)
    runner.train_epoch([torch.ones(1, 1)] * 8)
    assert model.weight.item() == 2


def test_a_parameter_that_keeps_the_first_gradient_as_its_own_spoils_no_other(backend):
    def step(model, x):
        return model["layer"](x).mean() + model["offset"].bias.squeeze()

    model = nn.ModuleDict({"layer": nn.Linear(1, 1), "offset": nn.Linear(1, 1)})
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    runner = backend.runner(model, torch.optim.SGD(model.parameters(), 1), step, accumulate=4)
    runner.train_epoch([torch.ones(1, 1)] * 12)
    assert (model["layer"].weight.item(), model["offset"].bias.item()) == (-3, -3)
