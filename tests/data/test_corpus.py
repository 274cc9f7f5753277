import json
import tracemalloc

import duckdb
import pytest

from robaudit import InputError
from robaudit.data.corpus import Canary, Corpus, read_canaries
from robaudit.spec.extraction import CorpusSpec


def documents(path, **keys):
    return list(Corpus(CorpusSpec(path=path, **keys)))


@pytest.mark.parametrize("content", ["a b\nc\n\n \nd é\n", "\ufeffa b\r\nc\r\n\r\nd é"])
def test_plain_text_however_it_was_saved(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content.encode())
    assert documents(tmp_path / "a.txt") == ["a b", "c", "d é"]
    assert documents(tmp_path / "a.txt", split="paragraphs") == ["a b\nc", "d é"]


def test_a_folder_of_every_format(tmp_path):
    (tmp_path / "a.md").write_text("one\ntwo")
    (tmp_path / "b.jsonl").write_text('{"body": "three\\n\\nfour"}\n\n{"body": ""}\n')
    duckdb.sql("SELECT 'five' AS body").write_parquet(str(tmp_path / "c.parquet"))
    (tmp_path / ".DS_Store").write_bytes(b"\xff")
    assert documents(tmp_path, field="body") == ["one\ntwo", "three\n\nfour", "five"]
    (tmp_path / "d.pdf").write_bytes(b"%PDF")
    with pytest.raises(InputError, match="no known format"):
        documents(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "hush é".encode("latin-1"), "not UTF-8"),
        ("a.txt", "hush".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"\n \n", "holds no text"),
        ("a.jsonl", b'{"text": "hush"}\n{"text": "hush', r"a\.jsonl:2: is not a JSON object"),
        ("a.jsonl", b'{"hush": "hush"}', "no string under 'text'"),
    ],
)
def test_messages_name_the_cause_and_quote_no_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        documents(tmp_path / name)
    assert "hush" not in str(error.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("cell", ["[{'role': 'user', 'content': 'hush'}]", "[17, 4]", "encode('hush é')", "7"])
def test_a_parquet_column_that_is_not_text_is_refused(tmp_path, cell):
    """No model would give back what SQL prints for it, so every bar would pass."""
    duckdb.sql(f"SELECT {cell} AS text, 'fine' AS body").write_parquet(str(tmp_path / "a.parquet"))
    assert documents(tmp_path / "a.parquet", field="body") == ["fine"]
    with pytest.raises(InputError, match="not text"):
        documents(tmp_path / "a.parquet")


def test_a_parquet_corpus_is_streamed(tmp_path):
    query = "SELECT repeat(md5(i::VARCHAR), 64) AS text, printf('%03d', i) AS code FROM range(5000) t(i)"
    duckdb.sql(query).write_parquet(str(tmp_path / "a.parquet"))
    codes = Corpus(CorpusSpec(path=tmp_path / "a.parquet", field="code"))
    assert list(zip(codes, codes, strict=True)) == [(f"{i:03}",) * 2 for i in range(5000)]
    tracemalloc.start()
    size = sum(map(len, Corpus(CorpusSpec(path=tmp_path / "a.parquet"))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 5000 * 2048
    assert peak < size / 4


def test_canaries(tmp_path):
    good, path = {"prefix": "code ", "secret": "007", "repeats": 2}, tmp_path / "canaries.jsonl"
    path.write_text(json.dumps(good))
    assert read_canaries(path) == [Canary("code ", "007", 2)]
    assert "007" not in repr(read_canaries(path))
    for lines, message in [
        ([good | {"secret": 7}], "no string under 'secret'"),
        ([good | {"repeats": -1}], "whole number"),
        ([good | {"repeats": float("nan")}], "whole number"),
        ([good, good | {"repeats": 0}], "repeats an earlier canary"),
        ([], "holds no canaries"),
    ]:
        path.write_text("\n".join(map(json.dumps, lines)))
        with pytest.raises(InputError, match=message):
            read_canaries(path)


def test_a_corpus_follows_a_link_to_a_folder(tmp_path):
    for name in ("corpus", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    (tmp_path / "corpus" / "linked").symlink_to(tmp_path / "elsewhere")
    assert list(Corpus(CorpusSpec(path=tmp_path / "corpus"))) == ["corpus", "elsewhere"]
