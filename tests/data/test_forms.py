"""Folders, tables, .npy and IDX files, and the choice of rows and labels."""

import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from robaudit.data import arrays, dataset, images
from robaudit.data.dataset import open_dataset
from robaudit.data.rows import LazyRows
from robaudit.data.subset import select_rows
from robaudit.errors import InputError
from robaudit.pipeline.steps import prepare
from robaudit.spec.data import DataSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def read(path, bounds=(0, 255), classes=(), **keys):
    return open_dataset(DataSpec(path=path, **keys), bounds, 0, prepare, classes=classes)


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PIXELS)).save(path, **options)


def test_every_kind_of_image_gives_its_upright_rgb_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 32)
    plain, grey = Image.fromarray(PIXELS), PIXELS[..., :1].repeat(3, 2)
    palette, turned = plain.quantize(16), Image.Exif()
    turned[0x0112] = 6
    kinds = {
        "a.PNG": (plain.convert("RGBA"), PIXELS, {}),
        "b.png": (Image.fromarray(grey[..., 0]), grey, {}),
        "c.gif": (palette, np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)], {}),
        "d.tif": (plain.convert("CMYK"), PIXELS, {}),
        "e.png": (Image.fromarray(np.rot90(PIXELS)), PIXELS, {"exif": turned}),
        "f.png": (Image.fromarray(grey[..., 0].astype(np.uint16) * 257), grey, {}),
    }
    for name, (image, _, options) in kinds.items():
        save(tmp_path / "0" / name, image, **options)
    for stray in ("0/Thumbs.db", "0/._a.png", "README.txt", "__MACOSX/x.png", ".ipynb_checkpoints/x.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("stray")
    (tmp_path / "0" / "loop").symlink_to(tmp_path)
    assert np.array_equal(read(tmp_path).x.transpose(0, 2, 3, 1), [pixels for _, pixels, _ in kinds.values()])
    assert np.array_equal(read(tmp_path, color="bgr").x[0, 0], PIXELS[..., 2])


def test_mixed_sizes_are_resized_by_pillow_once_or_refused(tmp_path):
    large = Image.fromarray(PIXELS).resize((20, 10))
    save(tmp_path / "0/a.png"), save(tmp_path / "0/b.png", large)
    with pytest.raises(InputError, match=r"b\.png is 10 x 20.*resize"):
        read(tmp_path)
    x = read(tmp_path, prepare=[{"resize": 6}, {"center_crop": 4}, {"clamp": [0, 100]}]).x
    expected = np.asarray(large.resize((12, 6), Image.Resampling.BILINEAR))[1:5, 4:8].clip(0, 100)
    assert np.array_equal(x[1].transpose(1, 2, 0), expected)


def test_a_label_file_defines_the_points_and_a_lost_file_stays_one(tmp_path):
    for name in ("007.png", "sub/B.png", "cut.png", "unlisted.png"):
        save(tmp_path / name)
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:90])
    table = tmp_path / "labels.csv"
    table.write_text("File;Site;Label\ngone.png;x;cat\n007;y;Dog\nsub\\b.png;y;cat\ncut.png;x;dog\n")
    data = read(tmp_path, labels=table, classes=["dog", "cat"])
    assert data.y.tolist() == [1, 0, 1, 0] and dataset.unreadable(data.x).tolist() == [True, False, False, True]
    assert data.columns["site"].tolist() == list("xyyx") and len(data.probe(3)) == 2
    with pytest.raises(InputError, match=r"gone\.png is missing.*2 such"):
        data.loaded()
    for row, message in (("../x.png,0", "outside"), ("007.png,0\n007,1", "twice"), ("gone.png,0", "none of the 1")):
        table.write_text(f"file,label\n{row}\n")
        with pytest.raises(InputError, match=message):
            read(tmp_path, labels=table)


def test_a_point_s_size_is_limited_after_the_resize(tmp_path, monkeypatch):
    save(tmp_path / "0/a.png")
    monkeypatch.setattr(images, "MAX_POINT_PIXELS", 47)
    for steps in ([], [{"resize": [7, 7]}], [{"clamp": [0, 9]}, {"resize": 3}]):
        with pytest.raises(InputError, match=r"limit of 47 pixels; start data\.prepare"):
            read(tmp_path, prepare=steps)
    assert read(tmp_path, prepare=[{"resize": 12}, {"center_crop": 6}]).x.shape == (1, 3, 6, 6)


def test_the_limits_are_enforced_before_anything_is_unpacked(tmp_path, monkeypatch):
    save(tmp_path / "0/a.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 47)
    with pytest.raises(InputError, match="limit of 47 pixels"):
        read(tmp_path)
    (tmp_path / "x-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 10**6, 10**6, 10**6))
    with pytest.raises(InputError, match="limit of 16 GiB"):
        read(tmp_path / "x-idx3-ubyte")
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((100, 100)), y=np.zeros(100))
    monkeypatch.setattr(arrays, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(InputError, match="unpacks to more"):
        read(tmp_path / "d.npz")


def test_idx_finds_its_labels_and_npy_is_read_only_where_it_is_used(tmp_path, monkeypatch):
    x, y = np.arange(60, dtype=np.uint8).reshape(5, 3, 4), np.uint8([3, 1, 4, 1, 5])
    packed = tmp_path / "t10k-images-idx3-ubyte.gz"
    packed.write_bytes(gzip.compress(struct.pack(">HBB3I", 0, 8, 3, *x.shape) + x.tobytes()))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">HBBI", 0, 8, 1, 5) + y.tobytes()))
    assert np.array_equal(read(packed).x[:, 0], x) and np.array_equal(read(packed).y, y)
    packed.write_bytes(packed.read_bytes()[:-12])
    with pytest.raises(InputError, match="cut short"):
        read(packed)

    np.save(tmp_path / "x.npy", x[..., None]), np.save(tmp_path / "y.npy", y)
    monkeypatch.setattr(dataset, "HELD_VALUES", 10)
    data = read(tmp_path / "x.npy", labels=tmp_path / "y.npy", channels_last=True)[np.array([1, 3, 4])][1:]
    assert isinstance(data.x, LazyRows) and np.array_equal(data.loaded().x[:, 0], x[3:]) and data.y.tolist() == [1, 5]
    with pytest.raises(InputError, match="name their file"):
        read(tmp_path / "x.npy")


TABLE = "age,job,rich,score,y\n30,nurse,True,0.5,no\n41,cook,False,,yes\n52,,True,2.25,no\n"


@pytest.fixture
def table(tmp_path):
    def table(text=TABLE, **keys):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return read(tmp_path / "t.csv", None, ["no", "yes"], **keys)

    return table


def test_a_table_is_encoded_as_scikit_learn_does_and_can_be_read_back(table):
    data = table(fill={"score": 1})
    assert data.x.tolist() == [[30, 0, 1, 0, 1, 0.5], [41, 1, 0, 0, 0, 1], [52, 0, 0, 1, 1, 2.25]]
    assert data.y.tolist() == [0, 1, 0] and data.layout.find("JOB").values(data.x).tolist() == ["nurse", "cook", ""]
    assert dataset.unreadable(table().x).tolist() == [False, True, False]
    keys = {"features": ["job", "age"], "categories": {"job": ["vet", "Nurse", "cook"]}, "fill": {"job": "vet"}}
    assert table(encoding="ordinal", **keys).x.tolist() == [[1, 30], [2, 41], [0, 52]]


def test_a_spreadsheet_s_copy_and_a_parquet_file_give_the_same_points(table, tmp_path):
    import duckdb

    clean = table(fill={"score": 1})
    duckdb.sql(f"COPY (FROM '{tmp_path / 't.csv'}') TO '{tmp_path / 't.parquet'}'")
    assert np.array_equal(read(tmp_path / "t.parquet", None, ["false", "true"], fill={"score": 1}).x, clean.x)
    saved = "\ufeffExport of May\n\n" + TABLE.replace(",", ";").replace(".", ",").replace("age", "AGE") + "\n;;;;\n"
    assert np.array_equal(table(saved, fill={"Score": 1}).x, clean.x)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (TABLE.replace("41", "4l"), {}, "line 3.*'4l', which is not a number"),
        ('n,y\n"1,234",no\n"2,500",no\n', {}, "decimal mark or group"),
        ("n;y\n77.516;no\n120;no\n215.646;no\n", {}, "decimal mark or group"),
        (TABLE.replace("cook", "Nurse"), {}, "one category or two"),
        (TABLE, {"categories": {"job": ["cook", ""]}}, "line 2.*'nurse', which is not among"),
        (TABLE.replace("yes", "maybe"), {}, "'maybe', which matches none"),
        (TABLE.replace("yes", ""), {}, "row 1 has no label"),
        (TABLE.replace(",y\n", ",out\n"), {}, "label_column: out"),
        (TABLE, {"features": ["age", "y"]}, "none the labels"),
        (TABLE, {"color": "grey"}, "`color` does not apply"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(table, text, keys, message):
    with pytest.raises(InputError, match=message):
        table(text, **keys)


def test_labels_are_matched_by_name_and_never_by_a_guess(tmp_path):
    def classes_of(labels, classes=(), **keys):
        np.savez(tmp_path / "d.npz", x=np.zeros((len(labels), 1)), y=labels)
        return read(tmp_path / "d.npz", classes=classes, **keys).y.tolist()

    names = ["tench, Tinca tinca", "crane", "water ouzel, dipper", "crane"]
    assert classes_of(["Water_Ouzel", "tench", "3"], names) == [2, 0, 3]
    assert classes_of(["bird", "fish"], names, label_map={"bird": 1, "Fish": "tench"}) == [1, 0]
    assert classes_of([1, 2], ["1", "2", "3"]) == classes_of([-1, 1], label_map={"-1": 0, "1": 1}) == [0, 1]
    for labels, classes, keys, message in (
        (["crane"], names, {}, "class 1 or 3"),
        (["cat", "dog"], (), {}, "does not name its classes"),
        ([0], ["1", "2"], {}, "matches none"),
        ([1, 2], (), {"label_map": {"1": 0}}, "no class number"),
    ):
        with pytest.raises(InputError, match=message):
            classes_of(labels, classes, **keys)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=60), st.integers(1, 59), st.integers(0, 99))
def test_a_stratified_sample_gives_each_class_its_share(labels, size, seed):
    labels, size = np.array(labels), min(size, len(labels))
    rows = select_rows(DataSpec(path="x", sample=size, stratify=True), len(labels), seed, lambda: labels)
    assert len(set(rows)) == size
    assert (
        abs(np.bincount(labels[rows], minlength=5) - size * np.bincount(labels, minlength=5) / len(labels)) < 1
    ).all()


def test_a_stratified_sample_gives_each_point_the_same_chance():
    labels, spec = np.array([0] * 8 + [1, 2]), DataSpec(path="x", sample=3, stratify=True)
    drawn = np.concatenate([select_rows(spec, 10, seed, lambda: labels) for seed in range(1500)])
    assert np.allclose(np.bincount(drawn) / 1500, 0.3, atol=0.045)


def test_indices_are_read_from_any_plain_list(tmp_path):
    def rows(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return select_rows(DataSpec(path="x", indices=tmp_path / name), 10, 0, lambda: None).tolist()

    files = {"a.txt": "\ufeff7\r\n\r\n2\r\n", "b.json": "[2, 7]", "c.csv": "index,status\n2,broken\n7,broken\n"}
    assert all(rows(name, text) == [2, 7] for name, text in files.items())
    for text, message in (("10", "no row 10"), ("-1", "no row -1"), ("2\n2", "twice"), ("", "no list")):
        with pytest.raises(InputError, match=message):
            rows("a.txt", text)
