import tracemalloc

import numpy as np
import pytest

from xaccel.data import FeatureSpec, SplitBinaryDataset, write_synthetic


def generate(spec, mapping, rows, **options):
    write_synthetic(spec, mapping, rows, overwrite=True, **options)
    return SplitBinaryDataset(spec, mapping).read_batch(slice(None))


@pytest.mark.parametrize("dtype", ["float16", "uint8", "bool"])
def test_values_fit_whatever_the_spec_declares(tmp_path, dtype):
    counts = [1, 2, 127, 2**40, 2**63 - 1]
    spec = FeatureSpec.create(
        tmp_path / "spec.yaml", numerical=2, categorical=counts, numerical_dtype=dtype
    )
    numerical, categorical, label = generate(spec, "train", 2000)
    assert (numerical.shape, numerical.dtype) == ((2000, 2), dtype)
    assert ((categorical >= 0) & (categorical < counts)).all()
    assert set(categorical[:, 1]) == set(label) == {0, 1}


def test_a_spec_needs_no_label(spec_file):
    _, categorical, label = generate(spec_file(("[clicked]\n", "[]\n")), "train", 5)
    assert (categorical.shape, label) == ((5, 2), None)


def test_rows_depend_on_the_seed_and_the_mapping_alone(tmp_path):
    spec = FeatureSpec.create(tmp_path / "spec.yaml", numerical=1)
    first = generate(spec, "train", 50)[0]
    assert np.array_equal(generate(spec, "train", 50)[0], first)
    assert not np.isin(generate(spec, "train", 50, seed=1)[0], first).any()
    assert not np.isin(generate(spec, "test", 50)[0], first).any()


@pytest.mark.parametrize("features", [{"numerical": 4}, {"categorical": [20, 30]}], ids=str)
def test_a_model_fitted_on_train_predicts_test(tmp_path, features):
    spec = FeatureSpec.create(tmp_path / "spec.yaml", **features)

    def problem(mapping):
        numerical, categorical, label = generate(spec, mapping, 4000)
        if numerical is None:
            numerical = np.eye(30)[categorical].reshape(4000, -1)
        return numerical, 2 * label - 1

    weights = np.linalg.lstsq(*problem("train"), rcond=None)[0]
    x, y = problem("test")
    always_the_commoner_label = (1 + abs(y.mean())) / 2
    assert (np.sign(x @ weights) == y).mean() > always_the_commoner_label + 0.1


def test_memory_does_not_grow_with_the_row_count(tmp_path):
    spec = FeatureSpec.create(tmp_path / "spec.yaml", numerical=9, numerical_dtype="int8")

    def peak(mapping, rows):
        tracemalloc.start()
        try:
            write_synthetic(spec, mapping, rows)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak("train", 1_500_000) < 1.2 * peak("test", 500_000)
    assert len(SplitBinaryDataset(spec, "train")) == 1_500_000
