"""run_dir/tuning/search.json: every trial so far, from which a search resumes."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardwright.documents import read_text, validated
from shardwright.errors import ShardwrightError, later_release_error, listing
from shardwright.trainer.checkpoint.saved_runs import saved_steps
from shardwright.trainer.tasks.search_space import Point

# A trial is shown only those at least this far before it, so this many can run at once. What it
# tries is then the same on any number of cores, and in whichever order trials end.
MOST_AT_ONCE = 4

FILE = "tuning/search.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Trial:
    number: int
    point: Point
    overrides: list[str]  # what the point adds to the user's own
    state: Literal["complete", "pruned", "failed", "out of time", "repeated"]
    seconds: float = 0.0  # of building, training and scoring, without preparing the data
    curve: list[float] = field(default_factory=list)  # its cost at each check on the way
    scores: dict[str, float] = field(default_factory=dict)  # on the validation rows, at the end
    error: str | None = None
    metric: str = "loss"  # the score by which trials are compared
    higher_is_better: bool = False

    def cost(self, scores: dict[str, Any] | None = None) -> float:
        """The metric, among its own scores or these, with the sign that makes less better."""
        score = float((scores or self.scores)[self.metric] or 0)
        return -score if self.higher_is_better else score


@dataclass
class Journal:
    format_version: int
    settings: dict[str, Any]  # by dotted key: all that the trials' results depend on
    seconds: float = 0.0  # of the budget that are spent
    trials: list[Trial] = field(default_factory=list)  # by number; a kill may leave gaps
    winner: Trial | None = None  # set once the search has ended

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"


def trials_shown(number: int, starts: int) -> int:
    """Trial `number` is shown the first so many, if it is not among the `starts`."""
    return max(starts, number + 1 - MOST_AT_ONCE)


def ranked(trials: list[Trial]) -> list[Trial]:
    """The complete trials, from the best on."""
    complete = [trial for trial in trials if trial.state == "complete"]
    return sorted(complete, key=lambda trial: (trial.cost(), trial.number))


def from_json(text: str, name: object = FILE) -> Journal:
    complaint = f"run_dir: {name} is malformed"
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise ShardwrightError(f"{complaint}: {error}") from None
    match fields:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise later_release_error(name)
    return validated(Journal, fields, complaint)


def open_journal(run: Path, settings: dict[str, Any]) -> Journal:
    """The run's journal, which must be of the same settings, or else a new one."""
    path = run / FILE
    if not path.exists():
        if saved_steps(run):
            raise ShardwrightError(f"run_dir: {run} holds a run already. Choose a new run_dir.")
        return Journal(FORMAT_VERSION, settings)
    journal = from_json(read_text(str(path), "run_dir"), path)
    before = journal.settings
    changes = [
        f"{key} was {before.get(key)} and is now {settings[key]}"
        for key in settings
        if before.get(key, settings[key]) != settings[key]  # a later release may have more keys
    ]
    if changes:
        raise ShardwrightError(
            f"cannot resume the search in {run}: {listing(changes)}. Undo that, or choose a new "
            "run_dir."
        )
    return journal
