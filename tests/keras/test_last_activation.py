import numpy as np
import pytest

from xaccel.keras.conventions import find_probabilities

ENDINGS = {
    "softmax": (lambda keras: [keras.layers.Dense(2, activation="softmax")], True),
    "sigmoid": (lambda keras: [keras.layers.Activation("sigmoid")], True),
    "layer": (lambda keras: [keras.layers.Softmax()], True),
    "nested": (lambda keras: [keras.Sequential([keras.Input((2,)), keras.layers.Softmax()])], True),
    "logits": (lambda keras: [keras.layers.Softmax(), keras.layers.Dense(2)], False),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_probabilities_are_found_in_a_tensor_that_keras_could_not_mark(keras, ending):
    layers, expected = ENDINGS[ending]
    model = keras.Sequential([keras.Input((2,)), *layers(keras)])
    (found,) = find_probabilities(model, np.ones((1, 2)))
    assert (found is not None) == expected
