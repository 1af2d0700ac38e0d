"""Opens tf-npu:saturating in ways right and wrong, and writes what it saw to FOLDER/0.json."""

import json
import os
import sys
from pathlib import Path

import npu_device
import numpy as np
import tensorflow as tf

import xaccel


def refusal(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except xaccel.ConfigError as error:
        return str(error)
    return ""


def dense():
    return tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1, use_bias=False)])


early = dense()
seen = {
    "bf16": refusal(xaccel.get_backend, precision="bf16"),
    "unknown option": refusal(xaccel.get_backend, options={"determinstic": 1}),
    "wrong value": refusal(xaccel.get_backend, options={"jit_compile": "yes"}),
    "precision option": refusal(xaccel.get_backend, options={"precision_mode": "force_fp16"}),
}
options = {"deterministic": 1, "profiling_config.enable_profiling": False}
backend = xaccel.get_backend(precision="auto", options=options)
seen["precision"] = backend.precision
seen["options"] = npu_device.global_options().as_dict()
seen["reopening"] = refusal(xaccel.get_backend, precision="fp32", options=options)
seen["other autocast"] = refusal(backend.autocast("fp32").__enter__)
del os.environ["XACCEL_SIMULATE"]
os.environ.pop("XACCEL_BACKEND_FORCED", None)
seen["second device"] = refusal(xaccel.get_backend, "tf-cpu")
seen["early optimizer"] = refusal(backend.optimizers.create, "sgd", early, lr=1)
seen["early runner"] = refusal(backend.runner, early, loss="mse")

model, scaler = dense(), backend.loss_scaler(1024.0)
model.set_weights([np.zeros((1, 1))])
optimizer = backend.optimizers.create("sgd", model, lr=1)


@tf.function
def gradients(x):
    with tf.GradientTape() as tape:
        loss = scaler.scale(tf.reduce_sum(model(x)))
    return tape.gradient(loss, model.trainable_variables)


saturated = gradients(tf.constant([[100.0]]))
seen["own loop"] = [
    float(saturated[0]),
    scaler.step(optimizer, saturated),
    scaler.step(optimizer, gradients(tf.constant([[2.0]]))),
    model.get_weights()[0].item(),
]
Path(sys.argv[1], "0.json").write_text(json.dumps(seen))
