"""Tokenizing a corpus, and masking its samples."""

import numpy as np
import pytest

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.data.text.tokenizing import tokenize
from tests.trainer.bert import settings


def test_masking_depends_on_seed_epoch_and_sample_only(corpus):
    data = load_task_spec(load_config(settings(corpus))).data
    rows = np.arange(data.train_rows)
    whole, width = data.take(rows, 3), 24
    for row in (0, 7, len(rows) - 1):
        alone = data.take(rows[row : row + 1], 3)
        assert alone.tokens[0].tolist() == whole.tokens[row, : whole.lengths[row]].tolist()
        assert alone.targets.tolist() == whole.targets[whole.masked // width == row].tolist()
    assert data.take(rows, 4).masked.tolist() != whole.masked.tolist()
    assert not set(whole.targets) & set(data.special.values())
    assert len(whole.masked) / (whole.lengths - 3).sum() == pytest.approx(0.15, abs=0.02)
    assert 0.65 < (whole.tokens.ravel()[whole.masked] == data.special["mask"]).mean() < 0.95
    assert 0.3 < whole.unrelated.mean() < 0.7


def prepare(folder, content):
    folder.mkdir()
    (folder / "text").write_bytes(content)
    request = {"train_files": 1, "eval_files": 0, "eval_fraction": 0.1}
    tokenize(request | {"tokenizer": None, "vocabulary_size": 75}, [folder / "text"], folder)
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "text"}


def test_ordinary_text_gives_the_same_tokens_every_time(corpus, tmp_path):
    clean = corpus.read_bytes()
    saved_on_windows = b"\xef\xbb\xbf" + clean.replace(b"\n\n", b"\n \t\n\n").replace(
        b"\n", b"\r\n"
    )
    assert prepare(tmp_path / "a", clean) == prepare(tmp_path / "b", saved_on_windows)
    assert len((tmp_path / "a/documents.bin").read_bytes()) // 8 in (31, 32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\n", "the corpus is empty"),
        (b"fine\nno\0text", "line 2: not text"),
    ],
)
def test_an_empty_or_binary_corpus_is_refused(content, message, tmp_path):
    with pytest.raises(sw.ShardwrightError, match=message):
        prepare(tmp_path / "a", content)
