"""Writes the prepared form of a corpus: see masked.py for its files."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue, serve
from shardwright.trainer.data.text.corpus import paragraphs
from shardwright.trainer.data.text.masked import FORMAT_VERSION

_SPECIAL = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_PARAGRAPHS_AT_ONCE = 1000


def tokenize(request: dict[str, Any], files: list[Path], folder: Path) -> None:
    """Tokenize `files` into `folder`. The training files come first, then the evaluation files."""
    train_count = request["train_files"]
    train_files = files[:train_count]
    eval_files = files[train_count : train_count + request["eval_files"]]
    lengths = np.fromiter((len(text) for _, text in paragraphs(train_files)), np.int64)
    if not len(lengths):
        raise ShardwrightError(f"data.path: the corpus is empty: {train_files[0]} holds no text")
    if request.get("scoring"):
        train_paragraphs = 0
    else:
        train_fraction = 1 if eval_files else 1 - request["eval_fraction"]
        train_characters = lengths.sum() * train_fraction
        train_paragraphs = min(
            len(lengths), int(np.searchsorted(lengths.cumsum(), train_characters)) + 1
        )

    def train_texts() -> Iterator[str]:
        return (text for _, text in islice(paragraphs(train_files), train_paragraphs))

    if "assets" in request:
        tokenizer = Tokenizer.from_file(str(Path(request["assets"], "tokenizer.json")))
        tokenizer.encode_special_tokens = True
        special = json.loads(Path(request["assets"], "meta.json").read_text())["special"]
    elif request["tokenizer"] is None:
        characters = Counter(chain.from_iterable(train_texts()))
        tokenizer = _train(characters, train_texts(), request["vocabulary_size"])
        special = {role: tokenizer.token_to_id(token) for role, token in _SPECIAL.items()}
    else:
        tokenizer, special = _load(request["tokenizer"])
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    train_tokens, total_tokens = _write(
        tokenizer, paragraphs(train_files + eval_files), train_paragraphs, folder
    )
    if eval_files and total_tokens == train_tokens:
        raise ShardwrightError(f"data.eval_path: {eval_files[0]} holds no text")
    meta = {
        "vocabulary_size": tokenizer.get_vocab_size(),
        "special": special,
        "format_version": FORMAT_VERSION,
        "train_tokens": train_tokens,
    }
    (folder / "meta.json").write_text(json.dumps(meta))


def _wordpiece(vocabulary: dict[str, int] | None) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=_SPECIAL["unk"]))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _train(characters: Counter[str], texts: Iterable[str], size: int) -> Tokenizer:
    """Learn a WordPiece vocabulary of `size` tokens.

    The trainer breaks ties by token id, and hands out the first ids in a random order. Naming
    the alphabet and its continuation forms beforehand makes the vocabulary repeatable.
    """
    learner = _wordpiece(None)
    counts = Counter[str]()
    for character, count in sorted(characters.items()):
        for normal in "".join(learner.normalizer.normalize_str(character).split()):
            counts[normal] += count
    alphabet = sorted(character for character, _ in counts.most_common(size // 4))
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=[*_SPECIAL.values(), *(f"##{character}" for character in alphabet)],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    return _wordpiece(learner.get_vocab(with_added_tokens=False))


def _load(name: str) -> tuple[Tokenizer, dict[str, Any]]:
    """A Hugging Face tokenizer, and the id of each of its special tokens by role."""
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
    except Exception as error:  # the hub, the network and each file format raise their own types
        reason = str(error).strip().splitlines()[0]
        raise ShardwrightError(f"data.tokenizer: cannot load '{name}': {reason}") from None
    special = {role: getattr(loaded, f"{role}_token_id") for role in _SPECIAL}
    if missing := [role for role, token in special.items() if token is None]:
        raise ShardwrightError(
            f"data.tokenizer: '{name}' does not fit BERT: it has no {', '.join(missing)} token"
        )
    if tokenizer.get_vocab_size() <= len(special):
        raise ShardwrightError(f"data.tokenizer: '{name}' has no vocabulary")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # a "[MASK]" in the text is just text
    return tokenizer, special


def _write(
    tokenizer: Tokenizer, source: Iterator[tuple[bool, str]], train_paragraphs: int, folder: Path
) -> tuple[int, int]:
    """Write the .bin files. Returns the token counts of the training paragraphs, and of all."""
    position = train_tokens = index = 0
    with ExitStack() as stack:
        tokens_file, paragraphs_file, documents_file = (
            stack.enter_context((folder / f"{name}.bin").open("wb"))
            for name in ("tokens", "paragraphs", "documents")
        )
        while batch := list(islice(source, _PARAGRAPHS_AT_ONCE)):
            encoded = tokenizer.encode_batch_fast(
                [text for _, text in batch], add_special_tokens=False
            )
            for (starts_document, _), encoding in zip(batch, encoded, strict=True):
                offset = position.to_bytes(8, "little")
                paragraphs_file.write(offset)
                # No document lies across the evaluation split.
                if starts_document or index == train_paragraphs:
                    documents_file.write(offset)
                tokens_file.write(np.array(encoding.ids, "<i4").tobytes())
                position += len(encoding)
                index += 1
                if index <= train_paragraphs:
                    train_tokens = position
        for file in (paragraphs_file, documents_file):
            file.write(position.to_bytes(8, "little"))
    return train_tokens, position


def _build(request: dict[str, Any], files: list[Path], queue: FileTaskQueue) -> None:
    def tokenize_all() -> None:
        tokenize(request, files, queue.output)
        for file in queue.output.iterdir():
            queue.writes(file)

    queue.once("all", tokenize_all)


if __name__ == "__main__":
    serve(_build)
