import numpy as np
import pytest

from robaudit.data.dataset import read_dataset
from robaudit.errors import InputError
from robaudit.spec.data import DataSpec

X, Y = np.linspace(0, 1, 20).reshape(10, 2), np.arange(10) % 2


@pytest.fixture
def read(tmp_path):
    def read(arrays, bounds=(0, 1), seed=0, **selection):
        if arrays:
            np.savez(tmp_path / "data.npz", **arrays)
        return read_dataset(DataSpec(path=tmp_path / "data.npz", **selection), bounds, seed)

    return read


def test_bytes_map_onto_the_declared_range(read):
    arrays = {"x": np.uint8([[0, 51, 255]]), "y": [0]}
    assert read(arrays, (-1, 1)).x.tolist() == [[-1, np.float32(-0.6), 1]]
    assert read(arrays, None).x.tolist() == read(arrays, (0, 255)).x.tolist() == [[0, 51, 255]]


def test_other_spellings_give_the_same_points(read):
    plain, other = read({"x": X, "y": Y}), read({"X": np.asfortranarray(X).astype(">f8"), "Y": Y[:, None] * 1.0})
    assert np.array_equal(plain.x, other.x) and np.array_equal(plain.y, other.y)


def test_limit_takes_the_first_and_sample_draws_by_the_seed(read):
    arrays = {"x": X, "y": Y, "site": np.arange(10) + 100}
    assert read(arrays, limit=3).index.tolist() == [0, 1, 2] and len(read(arrays, limit=99)) == 10
    first, again, other = (read(arrays, seed=seed, sample=4) for seed in (0, 0, 1))
    assert first.index.tolist() == again.index.tolist() != other.index.tolist() and len(set(first.index)) == 4
    assert np.allclose(first.x, X[first.index]) and (first.columns["site"] == first.index + 100).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X * 1.01, "y": Y}, "row 9 of x lies outside"),
        ({"x": np.where(X[4, 1] == X, np.nan, X), "y": Y}, "row 4 of x holds NaN"),
        ({"x": X[:0], "y": Y[:0]}, "no points"),
        ({"x": X, "y": Y[:5]}, "y has shape"),
        ({"x": X, "y": Y - 1}, "row 0 has the label -1"),
        ({"x": X, "y": Y / 2}, "row 1 has the label 0.5"),
        ({"images": X, "labels": Y}, "has 'images', 'labels'"),
        ({"x": X.astype(object), "y": Y}, "could run code"),
    ],
)
def test_bad_data_is_refused_with_its_place(read, arrays, message):
    with pytest.raises(InputError, match=message):
        read(arrays)


def test_a_missing_file_or_one_cut_anywhere_is_refused(read, tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read(None)
    read({"x": X, "y": Y})
    whole = (tmp_path / "data.npz").read_bytes()
    for length in range(0, len(whole), 37):
        (tmp_path / "data.npz").write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut short"):
            read(None)


@pytest.mark.parametrize("bounds", [(0, 1), (-1, 1), (0, 255), (-0.5, 0.5), (-0.4242, 2.8215), (0.1, 0.7)])
def test_every_grey_level_is_the_nearest_float32_in_any_range(tmp_path, bounds):
    np.savez(tmp_path / "levels.npz", x=np.arange(256, dtype=np.uint8).reshape(4, 64), y=np.zeros(4, int))
    low, high = bounds
    expected = np.array([low + (high - low) * level / 255 for level in range(256)], np.float32)
    assert read_dataset(DataSpec(path=tmp_path / "levels.npz"), bounds, 0).x.tobytes() == expected.tobytes()
