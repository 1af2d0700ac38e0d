"""What every rank of a job checks of tensor parallelism. It is run as cases.py is."""

import functools
import os
import random
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from cases import backend, loader, main, once, runner_for, with_lora
from problems import (
    PLAN,
    TARGETS,
    TOKENS,
    Transformer,
    assert_same,
    batches,
    llama,
    plain,
    qwen,
    step,
    updates_of,
)
from safetensors.torch import load_file
from torch import nn

import xaccel
from xaccel.checkpoints import files
from xaccel.cli import main as command
from xaccel.storage import tensor_files
from xaccel.testing.expectations import notices

CASES = {}
DATA_RANKS = backend.world_size // 2


def case(function):
    @functools.wraps(function)
    def on_a_fresh_mesh(folder):
        backend.use_tensor_axis(1)
        function(folder)

    CASES[function.__name__] = on_a_fresh_mesh
    return function


def split(model, **options):
    plan = PLAN if isinstance(model, Transformer) else None
    return backend.shard(model, **{"tensor": 2, "plan": plan, **options})


def in_micro_batches(size):
    return backend.loader((TOKENS, TARGETS), global_batch_size=size, micro_batch_size=2)


@case
def split_weights_are_one_processs(folder):
    for make, clip, options in [
        (llama, 0.5, {}),
        (qwen, None, {"recompute": True}),
        (lambda: qwen("Qwen3"), 0.5, {"replicas": DATA_RANKS, "recompute": True}),
        (lambda: with_lora(qwen()), 0.1, {"recompute": True}),
        (Transformer, 0.3, {"recompute": True}),
    ]:
        early = in_micro_batches(6)  # It takes the mesh later. Its last batch has one row.
        with notices() as said:
            model = split(make(), **options)
            runner = runner_for(model, clip_norm=clip)
            runner.fit(early, epochs=1)
        expected = plain(make(), updates_of(6), clip=clip)
        assert_same(backend, model, expected)
        total, count = step(expected, batches(13)[0])
        result = runner.evaluate(loader(4))
        assert (result.samples, result.loss) == (13, pytest.approx((total / count).item()))
        assert said == []


@case
def a_rank_holds_its_slices_and_its_neighbour_reads_its_rows(folder):
    once(lambda: qwen().save_pretrained(folder))
    sampler = backend.sampler(8, batch_size=2)
    with backend.empty_weights():
        model = qwen()
    with mock.patch.object(tensor_files, "read_array", wraps=tensor_files.read_array) as reads:
        split(model, weights=folder)
    held = sum(backend.own_rows(each).numel() for each in model.parameters())
    assert sum(np.prod(call.args[2]) for call in reads.call_args_list) == held
    assert_same(backend, model, qwen(), 0)
    mlp, rows = model.model.layers[0].mlp, 1 / DATA_RANKS
    weights = [mlp.up_proj.weight, mlp.down_proj.weight, model.lm_head.weight]
    shapes = [backend.own_rows(each).shape for each in weights]
    assert shapes == [(12 * rows, 16), (16 * rows, 12), (20 * rows, 16)]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    first = 2 * (backend.rank // 2)
    assert next(iter(backend.loader(np.arange(8), batch_size=2))).tolist() == [first, first + 1]
    assert list(sampler)[:2] == [first, first + 1]
    assert backend.gather(np.array([first])).tolist() == [0, 2][:DATA_RANKS]
    assert backend.all_reduce(1) == backend.world_size


@case
def dropout_is_that_of_an_unsplit_run(folder):
    def make():
        model = Transformer(dropout=0.3)
        config = peft.LoraConfig(
            r=2, target_modules=["q", "down"], lora_dropout=0.3, init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    def trained(model):
        backend.seed(0)
        runner_for(model).fit(in_micro_batches(8), epochs=1)
        return model

    expected = trained(make())
    assert_same(backend, trained(split(make(), plan=PLAN, recompute=True)), expected)
    model = split(Transformer(dropout=0.5))
    torch.manual_seed(backend.rank)
    with torch.no_grad():
        total = model(backend.to_device(TOKENS)).sum().item()
    totals = backend.ranks.share(total)
    assert totals[::2] == totals[1::2]


@case
def dropout_among_split_heads_is_that_of_an_unsplit_run(folder):
    def trained(model):
        backend.seed(0)
        runner_for(model).fit(in_micro_batches(8), epochs=1)
        return model

    def widths(model):
        found = []
        hook = model.blocks[0].attention.q.register_forward_hook(
            lambda *call: found.append(call[2])
        )
        with torch.no_grad(), hook:
            model(backend.to_device(TOKENS))
        return found[-1].shape[-1]

    expected = trained(Transformer(kind="dropout"))
    model = trained(split(Transformer(kind="dropout"), recompute=True))
    assert_same(backend, model, expected)
    assert [widths(model.eval()), widths(model.train())] == [8, 16]
    for family in ("Qwen2", "Qwen3"):
        expected = trained(qwen(family, attention_dropout=0.3))
        assert_same(backend, trained(split(qwen(family, attention_dropout=0.3))), expected)


@case
def a_trial_uses_up_no_draw_and_misses_no_rare_dropout(folder):
    class Noisy(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.up, self.down, self.rate, self.calls = nn.Linear(4, 8), nn.Linear(8, 4), rate, 0

        def forward(self, x):
            self.calls += 1
            noise = random.random() + np.random.rand() + 1 / self.calls
            return self.down(nn.functional.dropout(self.up(x), self.rate)) * noise

    def outputs(place, rate):
        torch.manual_seed(0)
        model = place(nn.Sequential(Noisy(rate)))
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        with torch.no_grad():
            return [backend.to_numpy(model(torch.ones(1, 4).to(backend.device))) for _ in range(40)]

    plan = {"0.up": "colwise", "0.down": "rowwise"}
    for rate in (0.0, 0.01):
        expected = outputs(lambda model: model.to(backend.device), rate)
        found = outputs(functools.partial(split, plan=plan), rate)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


@case
def code_that_needs_all_the_features_gets_them(folder):
    for kind in ("fixed heads", "fused", "learned scale"):
        plan = {key: style for key, style in PLAN.items() if kind != "fused" or key[-1] not in "kv"}
        with notices() as said:
            model = split(Transformer(kind=kind), plan=plan)
            runner_for(model).fit(loader(8), epochs=1)
        assert_same(backend, model, plain(Transformer(kind=kind), updates_of(8)))
        assert len(said) == backend.is_main
        assert all("blocks.0.attention needs all the features" in each for each in said)


@case
def split_layers_train_in_half_precision(folder):
    expected = plain(qwen(), updates_of(8))
    for precision in sorted({"bf16", "fp16"} & set(backend.capabilities.precisions)):
        model = split(qwen())
        options = {"precision": precision, "scaler": backend.loss_scaler(64.0)}
        runner_for(model, **options).fit(loader(8), epochs=1)
        assert_same(backend, model, expected, 5e-3)
    huge = runner_for(model, precision="fp16", scaler=backend.loss_scaler(2.0**40))
    assert huge.train_epoch(loader(13)).skipped == 1


@case
def a_split_run_continues_on_any_layout_and_exports(folder):
    layouts = [split, backend.shard, split, lambda m: m, lambda m: split(m, replicas=DATA_RANKS)]
    for updates, layout in enumerate(layouts, 1):
        backend.use_tensor_axis(1)
        model, checkpoints = layout(qwen()), xaccel.Checkpoints(folder / "run")
        runner = runner_for(model, callbacks=[xaccel.callbacks.EMA(0.5)])
        runner.fit(in_micro_batches(4), updates=updates, checkpoints=checkpoints)
    expected = plain(qwen(), (updates_of(4) * 2)[:5])
    assert_same(backend, model, expected)
    once(lambda: command(["export", str(folder / "run"), str(folder / "out"), "--model", "model"]))
    exported = load_file(folder / "out" / "model.safetensors")
    assert len(exported) >= len(list(expected.parameters()))
    assert_same(backend, exported, {key: expected.state_dict()[key] for key in exported})


@case
def ranks_that_read_alike_get_back_the_same_state_of_their_own(folder):
    model, mine = split(Transformer()), nn.Module()
    mine.register_buffer("place", torch.tensor(backend.mesh.data.rank))
    backend.save(folder, {"model": model, "mine": mine})
    assert len(files.read(folder).state["ranks"]) == DATA_RANKS
    mine.place.fill_(9)
    backend.load(folder, {"model": model, "mine": mine})
    assert mine.place == backend.rank // 2


@case
def fused_adamw_trains_split_weights_in_ones_own_loop(folder):
    for replicas in sorted({1, DATA_RANKS}):
        model = backend.prepare(split(llama(), replicas=replicas))
        optimizer = backend.optimizers.create("adamw", model, lr=0.01, eps=1e-2)
        scaler = backend.loss_scaler()
        for batch in loader(6):
            if len(batch[0]) == 6 // DATA_RANKS:
                scaler.scale(step(model, batch)).backward()
                scaler.step(optimizer, clip_norm=0.5)
        expected = llama()
        theirs = torch.optim.AdamW(expected.parameters(), 0.01, eps=1e-2)
        assert_same(backend, model, plain(expected, updates_of(6)[:2], clip=0.5, optimizer=theirs))


@case
def muon_steps_split_matrices_as_it_does_whole_ones(folder):
    def matrices(model):
        return [each for each in model.model.layers.parameters() if each.ndim == 2]

    model, expected = split(qwen()), qwen()
    optimizer = backend.optimizers.create("muon", matrices(model), lr=0.02)
    backend.runner(model, optimizer, step).fit(loader(13), epochs=1)
    plain(expected, updates_of(13), optimizer=torch.optim.Muon(matrices(expected), 0.02))
    assert_same(backend, model, expected, 5e-4)  # It orthogonalises in bfloat16.


@case
def a_split_model_generates_is_gathered_and_teaches(folder):
    def generate(model, prompt):
        return model.generate(prompt, max_new_tokens=3, do_sample=False).tolist()

    model, prompt = split(qwen()), torch.tensor(TOKENS[:1, :3])
    expected = generate(qwen(), prompt)
    assert generate(model, backend.to_device(prompt)) == expected
    with backend.gathered(model), torch.no_grad():
        assert generate(model, backend.to_device(prompt)) == expected
        model.model.layers[0].mlp.down_proj.weight[3, -1] = 5
    teacher = qwen()
    teacher.model.layers[0].mlp.down_proj.weight.data[3, -1] = 5
    assert_same(backend, model, teacher, 0)

    def distil(teacher, student, batch):
        with torch.no_grad():
            wanted = teacher(batch[0]).logits
        return xaccel.Mean((student(batch[0]).logits - wanted).square().sum(), wanted.numel())

    expected = plain(qwen(seed=1), updates_of(6), functools.partial(distil, teacher))
    for student in (qwen(seed=1), backend.shard(qwen(seed=1))):
        runner_for(student, functools.partial(distil, model)).fit(loader(6), epochs=1)
        assert_same(backend, student, expected)


@case
def a_layout_that_cannot_be_is_refused_before_any_weight_is_read(folder):
    def refused(match, model, **options):
        with pytest.raises(xaccel.ConfigError, match=match):
            split(model, weights=folder / "absent", **options)

    early, model = runner_for(Transformer()), Transformer()
    refused("the 1 heads of model.layers.0.self_attn", qwen(num_key_value_heads=1))
    refused("the 3 heads of blocks.0.attention", Transformer(heads=3))
    refused("23 features", qwen(intermediate_size=23))
    refused("does not divide the . processes", model, tensor=3)
    refused("has no plan", model, plan=None)
    refused("matches no module", model, plan={"blocks.*.upp": "colwise"})
    refused("Did you mean 'colwise'", model, plan={"blocks.*.up": "columnwise"})
    refused("is a LayerNorm", model, plan={"blocks.*.norm": "colwise"})
    refused("share a weight", qwen(), plan={"lm_head": "colwise", "embed_tokens": "colwise"})
    assert backend.mesh.data.size == backend.world_size

    split(model)
    with pytest.raises(xaccel.ConfigError, match="runner was made before"):
        early.fit(loader(4), epochs=1)
    with pytest.raises(xaccel.ConfigError, match="different inputs"):
        runner_for(model).fit([batches(2)[backend.rank]], epochs=1)
    with pytest.raises(xaccel.ConfigError, match="different inputs"):
        model(backend.to_device(TOKENS[backend.rank][None]))
    reach = runner_for(model, lambda m, b: nn.functional.linear(m.embed(b[0]), m.head.weight).sum())
    with pytest.raises(xaccel.ConfigError, match="outside its layer"):
        reach.fit(loader(4), epochs=1)


@case
def a_split_runs_record_agrees_with_an_unsplit_ones(folder):
    def record(model, name):
        variables = {"XACCEL_RECORD": str(folder / name), "XACCEL_RECORD_UPDATES": "2"}
        with mock.patch.dict(os.environ, variables), pytest.raises(SystemExit):
            runner_for(model).fit(loader(4), epochs=1)

    record(qwen(), "whole")
    record(split(qwen()), "split")
    backend.barrier()
    assert not backend.is_main or command(["compare", *map(str, folder.iterdir())]) == 0


if __name__ == "__main__":
    main(CASES)
