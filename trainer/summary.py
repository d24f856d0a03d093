"""What summary.json says of a finished run's scores, speed and memory."""

from dataclasses import asdict
from typing import Any

from shardwright.conf.schema import Config
from shardwright.planner.plan import Plan
from shardwright.trainer.checkpoint.train_state import TrainState
from shardwright.trainer.monitoring.peak_memory import peak_memory
from shardwright.trainer.monitoring.step_times import step_times
from shardwright.trainer.tasks.protocol import Scores
from shardwright.trainer.trainer import Trainer


def summarise(
    config: Config, state: TrainState, trainer: Trainer, plan: Plan, scores: Scores | None
) -> dict[str, Any]:
    """`scores` are those of the held-out rows. Collective."""
    summary: dict[str, Any] = {
        "steps": state.step,
        "samples_per_second": state.samples / state.train_seconds,
        "loader_rows_per_second": _loader_rate(trainer),
        **peak_memory(plan, trainer.comm),
        "eval": scores or {"rows": 0, "loss": None, "auc": None},
        "best_step": state.best_step,
    }
    seconds, steps = trainer.comm.all_gather_json(trainer.phases.parts())[plan.slowest.rank]
    if steps:  # a run that had ended before it was resumed has taken none
        times = step_times(plan, seconds, steps, syncs_in_backward=trainer.dense_sync.in_backward)
        summary["step_seconds"] = asdict(times)
    if state.scores_before:
        summary["eval_before"] = state.scores_before
    metric = trainer.task.target_metric
    if trainer.validation_rows is not None:
        summary["validation"] = {metric: state.best_score}
    if config.train.target is not None:
        summary["target"] = {
            "metric": metric,
            "value": config.train.target,
            "seconds_to_reach": state.reached_seconds,
        }
    return summary


def _loader_rate(trainer: Trainer) -> float | None:
    """The rows a second that all ranks' loaders can build, or None if they have built none."""
    loader = trainer.loader
    rows, seconds = zip(*trainer.comm.all_gather_json([loader.rows, loader.seconds]), strict=True)
    return float(sum(rows) / max(seconds)) if any(rows) else None
