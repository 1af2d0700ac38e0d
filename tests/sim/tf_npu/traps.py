"""Walks into each of the adapter's traps as one of two ranks, and prints what happened as JSON."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

import xaccel_sim

xaccel_sim.install("tf-npu:saturating")

import npu_device as npu  # noqa: E402

seen, device = {}, int(sys.argv[1])


def attempt(name, function, *args):
    try:
        seen[name] = np.asarray(function(*args)).tolist()
    except Exception as error:
        seen[name] = f"{type(error).__name__}: {error}"


def open_with(name, **variables):
    os.environ.update(variables)
    attempt(name, npu.open, device)
    for variable in variables:
        del os.environ[variable]


def product(x):
    return tf.matmul([[x]], tf.ones([1, 1]))[0, 0]


def status(x, *, ordered=True):
    result = product(x)
    with tf.control_dependencies([result] if ordered else []):
        flags = npu.gen_npu_ops.npu_get_float_status_v2()
    return result, flags[0]


early, compiled = tf.Variable(1.0), tf.function(lambda: tf.constant(1), jit_compile=True)
attempt("unknown option", setattr, npu.global_options(), "precision", "fp16")
attempt("wrong value", setattr, npu.global_options(), "precision_mode_v2", "fp32")
open_with("both sizes", RANK_SIZE="2", CM_WORKER_SIZE="2")
open_with("no rendezvous", RANK_SIZE="2", MASTER_ADDR="127.0.0.1")
open_with("both rendezvous", RANK_SIZE="2", RANK_TABLE_FILE="table", CM_CHIEF_IP="127.0.0.1")
os.environ.update(CM_WORKER_SIZE="2", CM_CHIEF_PORT=sys.argv[2], CM_CHIEF_DEVICE="0")
os.environ.update(CM_CHIEF_IP="127.0.0.1", CM_WORKER_IP="127.0.0.1")
handle = npu.open(device)
seen["worker"] = handle.worker_id
attempt("same device", lambda: npu.open(device) is handle)
attempt("other device", npu.open, 5)
attempt("early variable", early.numpy)
attempt("before as_default", npu.distribute.all_reduce, tf.constant(1.0), "sum")
npu.global_options().precision_mode_v2 = "origin"
handle.as_default()

fine, large = tf.constant(1 + 2.0**-12), tf.constant(1e6)
attempt("in a graph", tf.function(product), fine)
attempt("eagerly", product, fine)
attempt("early XLA", compiled)
attempt("late XLA", tf.function(lambda: tf.strings.length("abc"), jit_compile=True))
attempt("float64", tf.function(lambda x: tf.cast(x, tf.float64)), fine)
attempt("overflow", tf.function(status), large)
attempt("still flagged", tf.function(status), fine)
npu.gen_npu_ops.npu_clear_float_status_v2()
attempt("cleared", tf.function(status), fine)
attempt("unordered status", tf.function(lambda x: status(x, ordered=False)), fine)


@tf.function
def through_a_loop(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = x
        for _ in tf.range(2):
            y = product(y) * 2
    return tape.gradient(y, x)


attempt("gradient of a loop", through_a_loop, fine)
attempt("several outputs", tf.function(lambda: isinstance(tf.split([1, 2], 2), list)))

reduce, mine = npu.distribute.all_reduce, tf.Variable(device + 1.0)
attempt("sum", reduce, [mine, None], "sum")
attempt("mean of int32", lambda: reduce(tf.constant(device)).dtype.name)
attempt("int64", reduce, tf.constant(1, tf.int64), "sum")
attempt("broadcast", lambda: npu.distribute.broadcast([mine], root_rank=0) or mine.numpy())
attempt("shapes differ", reduce, tf.ones(device + 1), "sum")
step = tf.function(lambda x: reduce(tf.reduce_sum(x), "sum"))
attempt("compiled together", step, tf.ones(2))
attempt("one recompiles", step, tf.ones(2 + device))
shard = npu.distribute.shard_and_rebatch_dataset
attempt("shard", lambda: list(shard(tf.data.Dataset.range(5), 4)[0].as_numpy_iterator()))
attempt("indivisible", shard, tf.data.Dataset.range(5), 3)
print(json.dumps(seen, default=float))
