import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import xaccel
import xaccel_tf

v1 = tf.compat.v1
OPTIMIZERS = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
    "adam": lambda: v1.train.AdamOptimizer(0.1),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
}


@pytest.fixture
def session(backend):
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def train(session, optimizer):
    table = tf.Variable(np.arange(12, dtype=np.float32).reshape(6, 2) / 10)
    weight = tf.Variable([[0.5], [-1.0]])
    loss = tf.reduce_mean((tf.nn.embedding_lookup(table, [0, 3, 3]) @ weight - 1) ** 2)
    step = optimizer.minimize(loss, var_list=[table, weight])
    session.run(v1.global_variables_initializer())
    for _ in range(10):
        session.run(step)
    return session.run([table, weight])


@pytest.mark.parametrize("scale", [1024, "dynamic"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scaled_optimizer_reaches_the_unscaled_weights(session, name, scale):
    expected = train(session, OPTIMIZERS[name]())
    found = train(session, xaccel_tf.LossScaleOptimizer(OPTIMIZERS[name](), scale))
    assert expected[1][0] != 0.5
    for mine, theirs in zip(found, expected):
        np.testing.assert_array_equal(mine, theirs)


def test_gradients_of_tensors_and_lookups_are_unscaled_and_stay_sparse(session):
    table, unused = tf.Variable(tf.ones([5, 2])), tf.Variable(1.0)
    rows = tf.nn.embedding_lookup(table, [1, 4])
    optimizer = xaccel_tf.LossScaleOptimizer(OPTIMIZERS["sgd"](), 1024)
    pairs = optimizer.compute_gradients(3 * tf.reduce_sum(rows), [rows, table, unused])
    session.run(v1.global_variables_initializer())
    assert isinstance(pairs[1][0], tf.IndexedSlices)
    assert pairs[2][0] is None
    assert session.run(pairs[0][0]).tolist() == session.run(pairs[1][0].values).tolist()
    assert session.run(pairs[0][0]).tolist() == [[3, 3], [3, 3]]


def test_the_scale_keeps_a_small_float16_gradient_from_vanishing(session):
    weight = tf.Variable(1.0)
    loss = tf.cast(tf.cast(weight, tf.float16), tf.float32) * 2.0**-30
    optimizer = xaccel_tf.LossScaleOptimizer(OPTIMIZERS["sgd"](), "dynamic")
    ((gradient, _),) = optimizer.compute_gradients(loss)
    session.run(v1.global_variables_initializer())
    assert session.run([tf.gradients(loss, weight)[0], gradient]) == [0, 2.0**-30]


@pytest.mark.parametrize(("scale", "after"), [(8, 8), ("dynamic", 32768)])
def test_an_overflow_skips_the_step(session, scale, after):
    weight, x, count = tf.Variable(0.0), v1.placeholder(tf.float32, []), tf.Variable(0, False)
    optimizer = xaccel_tf.LossScaleOptimizer(v1.train.GradientDescentOptimizer(1.0), scale)
    step = optimizer.minimize(weight * x, global_step=count)
    session.run(v1.global_variables_initializer())
    session.run(step, {x: np.inf})
    assert session.run([weight, count, optimizer.loss_scale]) == [0, 0, after]
    session.run(step, {x: 2})
    assert session.run([weight, count, optimizer.loss_scale]) == [-2, 1, after]


def test_the_variables_of_tensorflow_1_are_updated_and_skipped_too(session):
    factor = v1.placeholder(tf.float32, [])
    weights, count = (v1.Variable(start, use_resource=False) for start in ([1.0, 1.0], 0))
    optimizer = xaccel_tf.LossScaleOptimizer(v1.train.MomentumOptimizer(1.0, 0.5), "dynamic")
    step = optimizer.minimize(tf.gather(weights, 0) * factor, count, [weights])
    session.run(v1.global_variables_initializer())
    for value in (2.0, np.inf, 2.0):
        session.run(step, {factor: value})
    assert (session.run(weights).tolist(), session.run(count)) == ([-4, 1], 2)
    assert v1.control_flow_v2_enabled()


def test_a_dynamic_scale_doubles_after_2000_good_steps(session):
    optimizer = xaccel_tf.LossScaleOptimizer(OPTIMIZERS["sgd"](), "dynamic")
    step = session.make_callable(optimizer.minimize(tf.Variable(0.0) * 1.0))
    session.run(v1.global_variables_initializer())
    for _ in range(1999):
        step()
    assert session.run(optimizer.loss_scale) == 65536
    step()
    assert session.run(optimizer.loss_scale) == 131072


def test_the_wrapped_optimizer_is_left_as_it_was(session):
    inner, weight = v1.train.GradientDescentOptimizer(0.5), tf.Variable(0.0)
    xaccel_tf.LossScaleOptimizer(inner, 1024).minimize(weight * 1.0)
    session.run(v1.global_variables_initializer())
    session.run(inner.minimize(weight * 1.0))
    assert session.run(weight) == -0.5


@pytest.mark.parametrize("scale", [0, -1, float("nan"), float("inf"), "auto", None, True])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(xaccel.ConfigError, match="loss_scale"):
        xaccel_tf.LossScaleOptimizer(OPTIMIZERS["sgd"](), scale)


def test_another_kind_of_optimizer_is_refused(backend):
    with pytest.raises(xaccel.ConfigError, match="not SGD"):
        xaccel_tf.LossScaleOptimizer(tf.keras.optimizers.SGD(), 8)


def test_the_package_and_its_specs_import_no_framework():
    code = "import sys, xaccel_tf.specs; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0
