"""Masked sentence pairs, from tokens that are kept on disk and mapped.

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

from shardwright.conf.schema import TextData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.files import Reuse, find_files, reuse_request
from shardwright.trainer.data.prepare.cache import prepared
from shardwright.trainer.randomness import Integers, uniform

FORMAT_VERSION = 1

_TRIES_FOR_ANOTHER_DOCUMENT = 4


class TextRows(NamedTuple):
    """`[CLS] first [SEP] second [SEP]`, padded to the longest."""

    tokens: Integers  # [rows, length]
    segments: Integers  # 1 in the second part
    lengths: Integers
    masked: Integers  # positions in the flattened tokens
    targets: Integers  # what stood there
    unrelated: Integers  # 1 where the second part does not follow the first


def open_text(
    config: TextData, tokenizer: str | None, seed: int, reuse: Reuse | None
) -> "MaskedText":
    train = find_files(config.path, "data.path")
    held = find_files(config.eval_path, "data.eval_path") if config.eval_path else []
    watched = []
    if tokenizer and (home := Path(tokenizer).expanduser()).is_dir():
        tokenizer, watched = str(home.resolve()), sorted(filter(Path.is_file, home.iterdir()))
    request = {
        "version": FORMAT_VERSION,
        "train_files": len(train),
        "eval_files": len(held),
        "eval_fraction": config.eval_fraction,
        "tokenizer": tokenizer,
        "vocabulary_size": config.vocabulary_size,
    }
    module = "shardwright.trainer.data.text.tokenizing"
    request |= reuse_request(reuse)
    folder = prepared(config.cache_dir, train + held + watched, module, request, shared=False)
    return MaskedText(folder, config, seed)


class MaskedText:
    """Each document is cut into samples. All that is random depends on seed, epoch and sample."""

    def __init__(self, folder: Path, config: TextData, seed: int) -> None:
        meta = json.loads((folder / "meta.json").read_text())
        self.folder = folder
        self.vocabulary_size: int = meta["vocabulary_size"]
        self.special: dict[str, int] = meta["special"]
        self.resident_bytes = sum(file.stat().st_size for file in folder.glob("*.bin"))
        self._config, self._seed, self._room = config, seed, config.sequence_length - 3
        self._paragraphs = np.asarray(np.memmap(folder / "paragraphs.bin", "<i8", "r"))
        self._documents = np.asarray(np.memmap(folder / "documents.bin", "<i8", "r"))
        # A sample needs two tokens, so one that is left over is dropped.
        counts = (np.diff(self._documents) + self._room - 2) // self._room
        self._first_sample = np.concatenate([[0], np.cumsum(counts)])
        self.train_rows = int(
            self._first_sample[self._documents.searchsorted(meta["train_tokens"])]
        )
        self.eval_rows = int(self._first_sample[-1]) - self.train_rows
        if not (self.train_rows if meta["train_tokens"] else self.eval_rows):
            raise ShardwrightError("data.path: the corpus is empty: no document has two tokens")
        self._tokens = np.asarray(np.memmap(folder / "tokens.bin", "<i4", "r"))
        self._train_tokens: int = meta["train_tokens"]

    def take(self, rows: Integers, epoch: int) -> TextRows:
        def chance(purpose: int, positions: Integers = rows) -> np.ndarray:
            return uniform(positions, self._seed, epoch, purpose)

        document = self._first_sample.searchsorted(rows, "right") - 1
        start = self._documents[document] + (rows - self._first_sample[document]) * self._room
        stop = np.minimum(start + self._room, self._documents[document + 1])
        cut = self._cut(start, stop, chance(0))
        unrelated = chance(1) < 0.5
        draws = [chance(10 + attempt) for attempt in range(_TRIES_FOR_ANOTHER_DOCUMENT)]
        other, other_stop = self._elsewhere(rows, document, stop - cut, draws)
        second, stop = np.where(unrelated, other, cut), np.where(unrelated, other_stop, stop)

        middle = (cut - start + 1)[:, None]  # where the first [SEP] stands
        lengths = cut - start + stop - second + 3
        at = np.arange(lengths.max(initial=3))
        source = np.where(at < middle, start[:, None] + at - 1, second[:, None] + at - middle - 1)
        tokens = self._tokens[source.clip(0, len(self._tokens) - 1)].astype(np.int64)
        last = lengths[:, None] - 1
        tokens[(at == middle) | (at == last)] = self.special["sep"]
        tokens[:, 0], tokens[at > last] = self.special["cls"], self.special["pad"]

        cells = rows[:, None] * self._config.sequence_length + at
        keys = np.where((at > 0) & (at != middle) & (at < last), chance(2, cells), np.inf)
        wanted = np.maximum(1, np.rint((lengths - 3) * self._config.mask_fraction))
        masked = np.flatnonzero(keys.argsort(1).argsort(1) < wanted[:, None])
        targets, cells = tokens.ravel()[masked], cells.ravel()[masked]
        random = (chance(3, cells) * self.vocabulary_size).astype(np.int64)
        fate = chance(4, cells)  # 80% become [MASK], 10% a random token, and 10% stay
        tokens.ravel()[masked] = np.select(
            [fate < 0.8, fate < 0.9], [self.special["mask"], random], targets
        )
        segments = ((at > middle) & (at <= last)).astype(np.int64)
        return TextRows(tokens, segments, lengths, masked, targets, unrelated.astype(np.int64))

    def _cut(self, start: Integers, stop: Integers, draw: np.ndarray) -> Integers:
        """Where the first part ends: anywhere inside, moved on to a paragraph's start if one is."""
        anywhere = start + 1 + (draw * (stop - start - 1)).astype(np.int64)
        paragraph = self._paragraphs[self._paragraphs.searchsorted(anywhere)]
        cut: Integers = np.where(paragraph < stop, paragraph, anywhere)
        return cut

    def _elsewhere(
        self, rows: Integers, document: Integers, length: Integers, draws: list[np.ndarray]
    ) -> tuple[Integers, Integers]:
        """A span on the same side of the evaluation split, in another document if possible."""
        held = rows >= self.train_rows
        low = np.where(held, self._train_tokens, 0)
        high = np.where(held, len(self._tokens), self._train_tokens)
        start, home = low, document
        for draw in draws:
            start = np.where(home == document, low + (draw * (high - low)).astype(np.int64), start)
            home = self._documents.searchsorted(start, "right") - 1
        return start, np.minimum(start + length, self._documents[home + 1])
