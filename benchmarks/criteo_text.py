"""Generated text in Criteo's format: skewed ids from tables of Kaggle's sizes, and gaps."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from shardwright.conf.compose import load_config
from shardwright.trainer.data.click.synthetic import SyntheticClicks

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_criteo(path: Path, rows: int, first: int = 0) -> None:
    """Compressed, if the name ends in .gz."""
    data = SyntheticClicks(load_config(["data=synthetic_kaggle"]).data, seed=0)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with pa.output_stream(path) as file:
        for start in range(first, first + rows, 2**16):
            taken = data.take(np.arange(start, min(start + 2**16, first + rows)))
            count, random = len(taken.labels), np.random.default_rng(start)
            columns = [pa.array(taken.labels[:, 0].astype(np.int8))]
            for values in np.exp(2 + 2 * taken.numeric.T).astype(np.int32):
                columns.append(pa.array(values, mask=random.random(count) < 0.2))
            for ids in taken.ids.reshape(-1, count).astype(np.uint32) * np.uint32(2654435761):
                digits = _DIGITS[ids[:, None] >> np.arange(28, -4, -4, dtype=np.uint32) & 15]
                words = pa.array(digits.view("S8")[:, 0], mask=random.random(count) < 0.05)
                columns.append(words.cast(pa.string()))
            pyarrow.csv.write_csv(pa.table(columns, list(map(str, range(40)))), file, options)
