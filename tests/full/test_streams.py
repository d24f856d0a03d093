"""`train.streams` with the Triton router and kernels, on the pretend device."""

from tests.trainer.on_device import DLRM, train_on_streams


def test_tritons_router_runs_beside_the_main_stream_and_does_not_race(device_pool):
    overrides = [*DLRM, "kernel=triton", "train.streams=true", "planner.sharding=row_wise"]
    overrides += ["data.rows=20", "data.eval_fraction=0.2", "train.batch_size=4"]
    for _, _, races, side_files in device_pool.run(2, train_on_streams, overrides):
        assert races == {}
        assert any("triton" in file for file in side_files)
