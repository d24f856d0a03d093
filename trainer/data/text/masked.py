"""Masked sentence pairs, from tokens that are kept on disk and read sample by sample.

meta.json       format_version, vocabulary_size, special token ids, train_tokens
tokenizer.json  the tokenizer that was used
tokens.bin      int32: the training text, then the evaluation text
paragraphs.bin  int64: where each paragraph starts, and the end
documents.bin   int64: the same for documents
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardwright.conf.data_schema import TextData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.files import Reuse, find_files, reuse_request
from shardwright.trainer.data.prepare.array_file import ArrayFile
from shardwright.trainer.data.prepare.cache import prepared
from shardwright.trainer.randomness import Integers, uniform

FORMAT_VERSION = 1

_TRIES_FOR_ANOTHER_DOCUMENT = 4
SPECIALS_PER_SAMPLE = 3  # [CLS] and two [SEP]

# Keys that make the random draws of a sample independent of each other.
_DRAW_CUT = 0
_DRAW_UNRELATED = 1
_DRAW_MASK_ORDER = 2
_DRAW_RANDOM_TOKEN = 3
_DRAW_REPLACEMENT = 4
_DRAW_OTHER_DOCUMENT = 10  # plus the number of the attempt


class TextRows(NamedTuple):
    """`[CLS] first [SEP] second [SEP]`, padded to the longest."""

    tokens: Integers  # [rows, length]
    segments: Integers  # [rows, length], 1 in the second segment
    lengths: Integers  # [rows]
    masked: Integers  # [masked], positions in the flattened tokens
    targets: Integers  # [masked], the original tokens at those positions
    unrelated: Integers  # [rows], 1 where the second segment does not follow the first


def open_text(
    config: TextData, tokenizer: str | None, seed: int, reuse: Reuse | None
) -> "MaskedText":
    train_files = find_files(config.path, "data.path")
    eval_files = find_files(config.eval_path, "data.eval_path") if config.eval_path else []
    tokenizer_files = []  # part of the cache key, so that a changed tokenizer is noticed
    if tokenizer:
        tokenizer_folder = Path(tokenizer).expanduser()
        if tokenizer_folder.is_dir():
            tokenizer = str(tokenizer_folder.resolve())
            tokenizer_files = sorted(filter(Path.is_file, tokenizer_folder.iterdir()))
    request = {
        "version": FORMAT_VERSION,
        "train_files": len(train_files),
        "eval_files": len(eval_files),
        "eval_fraction": config.eval_fraction,
        "tokenizer": tokenizer,
        "vocabulary_size": config.vocabulary_size,
    }
    module = "shardwright.trainer.data.text.tokenizing"
    request |= reuse_request(reuse)
    files = train_files + eval_files + tokenizer_files
    folder = prepared(config.cache_dir, files, module, request, shared=False)
    return MaskedText(folder, config, seed)


class MaskedText:
    """Each document is cut into samples. All that is random depends on seed, epoch and sample."""

    def __init__(self, folder: Path, config: TextData, seed: int) -> None:
        meta = json.loads((folder / "meta.json").read_text())
        self.folder = folder
        self.vocabulary_size: int = meta["vocabulary_size"]
        self.special: dict[str, int] = meta["special"]
        self._config = config
        self._seed = seed
        self._text_length = config.sequence_length - SPECIALS_PER_SAMPLE
        self._paragraphs = np.asarray(np.memmap(folder / "paragraphs.bin", "<i8", "r"))
        self._documents = np.asarray(np.memmap(folder / "documents.bin", "<i8", "r"))
        # A sample needs two tokens, so one that is left over is dropped.
        sample_counts = (np.diff(self._documents) + self._text_length - 2) // self._text_length
        self._first_sample = np.concatenate([[0], np.cumsum(sample_counts)])  # by document
        first_eval_document = self._documents.searchsorted(meta["train_tokens"])
        self.train_rows = int(self._first_sample[first_eval_document])
        self.eval_rows = int(self._first_sample[-1]) - self.train_rows
        needed_rows = self.train_rows if meta["train_tokens"] else self.eval_rows
        if not needed_rows:
            raise ShardwrightError("data.path: the corpus is empty: no document has two tokens")
        self._tokens = ArrayFile(folder / "tokens.bin", "<i4")
        self._train_tokens: int = meta["train_tokens"]
        indexes = self._paragraphs, self._documents, self._first_sample
        self.resident_bytes = sum(index.nbytes for index in indexes)

    def take(self, rows: Integers, epoch: int) -> TextRows:
        """The samples numbered `rows` [rows], paired and masked for this epoch."""

        def draw(purpose: int, positions: Integers = rows) -> np.ndarray:
            return uniform(positions, self._seed, epoch, purpose)

        # Choose two spans of the corpus: [start, cut) and [second_start, second_stop).
        document = self._first_sample.searchsorted(rows, "right") - 1
        sample_in_document = rows - self._first_sample[document]
        start = self._documents[document] + sample_in_document * self._text_length
        stop = np.minimum(start + self._text_length, self._documents[document + 1])
        cut = self._cut(start, stop, draw(_DRAW_CUT))
        unrelated = draw(_DRAW_UNRELATED) < 0.5
        draws = [
            draw(_DRAW_OTHER_DOCUMENT + attempt) for attempt in range(_TRIES_FOR_ANOTHER_DOCUMENT)
        ]
        other_start, other_stop = self._unrelated_span(rows, document, stop - cut, draws)
        second_start = np.where(unrelated, other_start, cut)
        second_stop = np.where(unrelated, other_stop, stop)

        # Lay them out as [rows, length], with the special tokens.
        lengths = cut - start + second_stop - second_start + SPECIALS_PER_SAMPLE
        first_sep = (cut - start + 1)[:, None]
        last_sep = lengths[:, None] - 1
        column = np.arange(lengths.max(initial=SPECIALS_PER_SAMPLE))
        is_text = (column > 0) & (column != first_sep) & (column < last_sep)
        tokens = np.full(is_text.shape, self.special["pad"], np.int64)
        tokens[is_text] = self._read_pairs(start, cut, second_start, second_stop)
        tokens[(column == first_sep) | (column == last_sep)] = self.special["sep"]
        tokens[:, 0] = self.special["cls"]
        segments = ((column > first_sep) & (column <= last_sep)).astype(np.int64)

        # In each row, mask the text tokens with the lowest draws.
        cells = rows[:, None] * self._config.sequence_length + column
        mask_order = np.where(is_text, draw(_DRAW_MASK_ORDER, cells), np.inf)
        text_lengths = lengths - SPECIALS_PER_SAMPLE
        mask_counts = np.maximum(1, np.rint(text_lengths * self._config.mask_fraction))
        highest_masked = np.sort(mask_order)[np.arange(len(rows)), mask_counts.astype(np.int64) - 1]
        masked = np.flatnonzero(mask_order <= highest_masked[:, None])
        targets = tokens.ravel()[masked]
        masked_cells = cells.ravel()[masked]
        token_draws = draw(_DRAW_RANDOM_TOKEN, masked_cells)
        random_tokens = (token_draws * self.vocabulary_size).astype(np.int64)
        # 80% become [MASK], 10% a random token, and 10% stay.
        replacement = draw(_DRAW_REPLACEMENT, masked_cells)
        tokens.ravel()[masked] = np.select(
            [replacement < 0.8, replacement < 0.9], [self.special["mask"], random_tokens], targets
        )
        return TextRows(
            tokens=tokens,
            segments=segments,
            lengths=lengths,
            masked=masked,
            targets=targets,
            unrelated=unrelated.astype(np.int64),
        )

    def _read_pairs(
        self, start: Integers, stop: Integers, second_start: Integers, second_stop: Integers
    ) -> np.ndarray:
        """The tokens of each row's two spans, end to end. All arguments are [rows]."""
        adjacent = second_start == stop  # then one read gives both
        stop = np.where(adjacent, second_stop, stop)
        second_start = np.where(adjacent, second_stop, second_start)
        starts = np.array([start, second_start]).T  # [rows, 2]
        counts = np.array([stop, second_stop]).T - starts
        return self._tokens.read(starts[counts > 0], counts[counts > 0])

    def _cut(self, start: Integers, stop: Integers, draw: np.ndarray) -> Integers:
        """Where the first segment ends. All arrays are [rows].

        That is anywhere inside the span, moved on to the next paragraph's start if it has one.
        """
        anywhere = start + 1 + (draw * (stop - start - 1)).astype(np.int64)
        paragraph = self._paragraphs[self._paragraphs.searchsorted(anywhere)]
        cut: Integers = np.where(paragraph < stop, paragraph, anywhere)
        return cut

    def _unrelated_span(
        self, rows: Integers, document: Integers, length: Integers, draws: list[np.ndarray]
    ) -> tuple[Integers, Integers]:
        """Start and stop of a span for each row. All arrays are [rows].

        The span is on the row's side of the evaluation split, and in another document if possible.
        """
        is_eval = rows >= self.train_rows
        low = np.where(is_eval, self._train_tokens, 0)
        high = np.where(is_eval, self._documents[-1], self._train_tokens)
        start = low
        other_document = document
        for draw in draws:
            candidate = low + (draw * (high - low)).astype(np.int64)
            start = np.where(other_document == document, candidate, start)
            other_document = self._documents.searchsorted(start, "right") - 1
        return start, np.minimum(start + length, self._documents[other_document + 1])
