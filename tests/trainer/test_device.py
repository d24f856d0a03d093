"""The trainer on the pretend accelerator, against its own runs on the CPU."""

import threading
from collections import Counter
from unittest import mock

import pytest
import torch

import shardwright as sw
from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer import loader
from shardwright.trainer.build import build_trainer
from shardwright.trainer.checkpoint.saved_runs import saved_steps
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.inference import scoring
from shardwright.trainer.run import Run
from tests.support import pretend
from tests.support.commands import metrics, summary
from tests.support.marks import slow
from tests.support.pretend import training
from tests.support.reference import assert_same_state, flat_scores
from tests.trainer import bert
from tests.trainer.on_device import DLRM, ON_CPU, on_host
from tests.trainer.training import BF16, assert_same_run, whole_state


def bert_job(corpus, *more):
    return bert.settings(corpus, "watch.tensorboard=false", *more)


def trainer_waits(counts):
    """Without those of lookups, table optimizers and clipping, which have their own tests."""
    ours = ("trainer/", "sharding/comm/", "sharding/optim/lamb", "sharding/optim/split_master")
    waits = Counter()
    for (line, what), count in counts.waits.items():
        if line.startswith(ours) or (line.startswith("sharding/transfer") and what == "upload"):
            waits[line.partition(":")[0], what] += count
    return dict(waits)


def train(rank, size, overrides):
    """The losses, weights and scores after five steps; and the waits of the last three."""
    trainer = training.trainer_of(overrides)
    for step in (1, 2):  # DistributedDataParallel sorts its buckets in the second
        trainer.queue_step(step)
    with pretend.counted() as counts:
        for step in (3, 4, 5):
            trainer.queue_step(step)
    losses = trainer.read_losses()
    results = losses, on_host(sw.full_state_dict(trainer.model)), flat_scores(trainer.evaluate())
    return results, trainer_waits(counts)


@pytest.mark.parametrize(
    "size, case",
    [
        (1, "optim.dense.name=adagrad train.clip_norm=0.02"),
        slow(1, "bert"),
        (2, "planner.sharding=row_wise train.accumulation_steps=2"),
    ],
)
def test_equals_the_cpu_and_never_waits_in_a_step(device_pool, corpus, size, case):
    overrides = bert_job(corpus) if case == "bert" else [*DLRM, *case.split()]
    expected, _ = device_pool.run(size, train, [*overrides, ON_CPU])[0]
    for results, waits in device_pool.run(size, train, overrides):
        assert_same_run(results, expected)
        assert waits == {}


def test_a_run_on_the_cpu_is_not_planned_as_one_on_a_gpu(capsys):
    _, plan = build_trainer(*training.config_and_ranks([*DLRM, ON_CPU]))
    overrides = [*DLRM, ON_CPU, "cluster.hardware=a100_80gb"]
    assert build_trainer(*training.config_and_ranks(overrides))[1] == plan
    assert capsys.readouterr().err.count("cluster.hardware=a100_80gb is ignored") == 1


def loading_threads(rank, size, overrides):
    """The threads that read rows and that pin them, in a step and an evaluation."""
    trainer = training.trainer_of(overrides)
    threads = set()

    def noting(name, function):
        def call(*arguments):
            threads.add((name, threading.current_thread().name))
            return function(*arguments)

        return call

    with (
        mock.patch.object(SyntheticClicks, "take", noting("read", SyntheticClicks.take)),
        mock.patch.object(torch.Tensor, "pin_memory", noting("pin", torch.clone)),
        mock.patch.object(loader, "pins_memory", lambda device: device.type != "cpu"),
    ):
        trainer.step(1)
        trainer.evaluate()
    return threads, trainer.loader.rows


def test_only_an_accelerators_batches_are_built_ahead_and_pinned_by_a_thread(device_pool):
    overrides = [*DLRM, "data.rows=5000", "data.eval_fraction=0.01", "train.batch_size=600"]
    on_device, on_cpu = (
        device_pool.run(1, loading_threads, [*overrides, *more])[0] for more in ([], [ON_CPU])
    )
    assert on_device == ({("read", "loader_0"), ("pin", "loader_0")}, 3 * 600)
    assert on_cpu == ({("read", "MainThread")}, 600)


def failure_of(rank, size, overrides, good_reads=None):
    """The run's error. With `good_reads`, the data fails after so many."""
    job = Run(*training.config_and_ranks(overrides))
    if good_reads:
        data = job._trainer.task._data
        errors = [ShardwrightError("rows.bin is cut short")] * 9
        data.take = mock.Mock(wraps=data.take, side_effect=[mock.DEFAULT] * good_reads + errors)
    with pytest.raises(ShardwrightError) as caught:
        job.train()
    return str(caught.value)


def test_a_loader_error_comes_at_the_step_that_needs_the_rows(device_pool, tmp_path):
    overrides = [*DLRM, "data.rows=9000", "train.batch_size=600", "checkpoint.every_steps=1"]
    (error,) = device_pool.run(1, failure_of, [*overrides, f"run_dir={tmp_path}"], 2)
    assert error == "rows.bin is cut short"
    assert list(saved_steps(tmp_path)) == [1, 2]


def test_a_run_that_diverges_between_two_logs_saves_nothing_after_that(device_pool, tmp_path):
    overrides = [*DLRM, "optim.dense.name=sgd", "optim.dense.eps=null", "optim.dense.lr=1e30"]
    overrides += ["checkpoint.initial=true", "checkpoint.every_steps=4", f"run_dir={tmp_path}"]
    for error in device_pool.run(2, failure_of, overrides):
        assert "at step 2: training diverged" in error
    assert list(saved_steps(tmp_path)) == [0]


def reads_of_a_run(rank, size, overrides):
    job = Run(*training.config_and_ranks(overrides))
    with pretend.counted() as counts:
        job.train()
    return trainer_waits(counts)


def test_a_run_reads_its_losses_when_it_logs(device_pool, tmp_path):
    overrides = [*DLRM, "train.max_steps=6", "train.log_every=3", "checkpoint.keep=0"]
    (waits,) = device_pool.run(1, reads_of_a_run, [*overrides, f"run_dir={tmp_path}/device"])
    in_evaluation = {
        ("trainer/tasks/click/objectives.py", "download"): 2,  # outputs and labels
        ("trainer/metrics/buckets.py", "download"): 2,
    }
    assert waits == {("trainer/trainer.py", "download"): 2} | in_evaluation
    device_pool.run(1, training.run, [*overrides, f"run_dir={tmp_path}/cpu", ON_CPU])
    actual, expected = (
        {line["step"]: line["loss"] for line in metrics(tmp_path / run)}
        for run in ("device", "cpu")
    )
    assert actual == pytest.approx(expected, abs=1e-5) and list(actual) == [3, 6]
    assert summary(tmp_path / "device")["loader_rows_per_second"] > 0


def waits_with_loss_scaling(rank, size):
    return train(rank, size, [*DLRM, "train.precision=fp16"])[1]


def test_loss_scaling_reads_once_a_step(device_pool):
    (waits,) = device_pool.run(1, waits_with_loss_scaling)
    assert waits == {("trainer/trainer.py", "_local_scalar_dense"): 3}


def run_to_the_end(rank, size, overrides):
    """The state that it began with and that it ended with, and the waits of one more step."""
    job = Run(*training.config_and_ranks(overrides))
    first = on_host(whole_state(job._trainer))
    assert job.train() == 0
    last = on_host(whole_state(job._trainer))
    with pretend.counted() as counts:
        job._trainer.queue_step(job._state.step + 1)
    return first, last, trainer_waits(counts)


@pytest.mark.slow
def test_a_resume_with_dropout_repeats_bit_for_bit(device_pool, corpus, tmp_path):
    overrides = bert_job(
        corpus, "model.dropout=0.3", "train.max_steps=2", "checkpoint.every_steps=1"
    )
    overrides += ["checkpoint.background=true", f"run_dir={tmp_path}"]
    _, unbroken, _ = device_pool.run(1, run_to_the_end, overrides)[0]
    saved_steps(tmp_path)[2].rename(tmp_path / "lost")
    at_step_1, resumed, _ = device_pool.run(1, run_to_the_end, overrides)[0]
    assert any(not torch.equal(at_step_1[key], resumed[key]) for key in resumed)
    assert_same_state(resumed, unbroken, atol=0)


@pytest.mark.parametrize("case", ["optim.dense.name=adagrad", slow(BF16)])
def test_a_checkpoint_moves_from_the_cpu_to_the_device_and_back(device_pool, tmp_path, case):
    overrides = [*DLRM, *case.split(), f"run_dir={tmp_path}"]
    saved = device_pool.run(1, run_to_the_end, [*overrides, "train.max_steps=2", ON_CPU])[0][1]
    for size, more in (2, ["train.max_steps=4"]), (1, ["train.max_steps=5", ON_CPU]):
        loaded, last, waits = device_pool.run(size, run_to_the_end, [*overrides, *more])[0]
        assert_same_state(loaded, saved, atol=0)
        assert waits == {}
        saved = last


def draws_after_loading(rank, size, folder):
    model = torch.nn.Linear(2, 2, device=pretend.DEVICE)
    torch.manual_seed(rank)
    sw.save_checkpoint(folder, {"model": model})
    after_saving = torch.rand(3, device=pretend.DEVICE).tolist()
    sw.load_checkpoint(folder, {"model": model})
    return after_saving, torch.rand(3, device=pretend.DEVICE).tolist()


def test_each_rank_gets_its_devices_random_state_back(device_pool, tmp_path):
    first, second = device_pool.run(2, draws_after_loading, tmp_path / "saved")
    assert first[0] == first[1] != second[0] == second[1]


def predict_and_evaluate(rank, size, overrides):
    config, comm = training.config_and_ranks(overrides)
    scoring.predict(config, comm)
    return scoring.restore_trainer(config, comm, "evaluate").evaluate()


@pytest.mark.slow
def test_a_devices_run_is_scored_on_either(device_pool, tmp_path):
    run = f"run_dir={tmp_path}/run"
    device_pool.run(2, training.run, [*DLRM, "train.max_steps=2", run])
    predictions = []
    for name, more in ("device", []), ("cpu", [ON_CPU]):
        scores = device_pool.run(2, predict_and_evaluate, [run, f"to={tmp_path}/{name}", *more])[0]
        expected = flat_scores(summary(tmp_path / "run")["eval"])
        assert flat_scores(scores) == pytest.approx(expected, abs=1e-6)
        predictions.append(list(map(float, (tmp_path / name).read_text().split()[1:])))
    assert len(predictions[0]) == 60 and predictions[0] == pytest.approx(predictions[1], abs=1e-6)


def send_through_shared_memory(rank, size):
    transport = Communicator(torch.device("cpu"))._payloads
    message = torch.ones(2, device=pretend.DEVICE)
    with pytest.raises(AssertionError, match="carries CPU tensors"):
        transport.all_to_all(message, torch.empty(2), [1, 1], [1, 1])
    return Communicator(message.device).all_to_all(message * rank, [1, 1], [1, 1]).tolist()


def test_shared_memory_never_gets_a_devices_address(device_pool):
    assert device_pool.run(2, send_through_shared_memory) == [[0, 1]] * 2


def tf32_flags(rank, size, overrides):
    training.trainer_of(overrides)
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


def test_tf32_is_off_unless_asked_for(device_pool):
    assert device_pool.run(1, tf32_flags, [*DLRM, "train.tf32=true"]) == [(True, True)]
    assert device_pool.run(1, tf32_flags, DLRM) == [(False, False)]


def device_of_local_rank(rank, size, local_rank, overrides):
    environment = {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": "10"}
    with mock.patch.dict("os.environ", environment):
        try:
            return training.devices.choose_device(training.load_config(overrides).cluster).index
        except ShardwrightError as error:
            return str(error)


def test_ranks_share_cards_over_gloo_alone(device_pool):
    overrides = [f"cluster.device={pretend.NAME}"]
    assert "cluster.backend=gloo" in device_pool.run(1, device_of_local_rank, 0, overrides)[0]
    assert device_pool.run(1, device_of_local_rank, 9, [*overrides, "cluster.backend=gloo"]) == [1]
