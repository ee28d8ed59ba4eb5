"""`micro_batch: auto`: the sizes that it may take, the one that it takes, and running out of memory."""

from unittest import mock

import pytest

from megatron_ext.config.micro_batch import MicroBatchOptions, allowed_sizes
from megatron_ext.job_specs import MicroBatchTooLarge, TrainJob
from megatron_ext.launch.followers import LaunchedRankPool
from midtrain.cli import open_workspace
from midtrain.graph.memory_budget import ESTIMATE_MARGIN, MEASURED_MARGIN, MemoryBudget, store_budget
from midtrain.graph.nodes.train import train_on
from midtrain.runners.doctor.job import trial_job
from midtrain.runners.slurm_job import record_failure
from recipes.schema.training import StageConfig
from tests.support.in_ranks import Call, Quiet

AUTO = {"micro_batch": None}


@pytest.mark.parametrize(
    ("sequences", "ranks", "parallel", "sizes"),
    [
        (24, 1, {}, [1, 2, 3, 4, 6, 8, 12, 24]),
        (24, 4, {}, [1, 2, 3, 6]),
        (24, 4, {"tensor": 2}, [1, 2, 3, 4, 6, 12]),
        # With 20 micro-batches, two stages are idle for a twentieth of their working time.
        (80, 2, {"pipeline": 2}, [1, 2, 4]),
        (80, 4, {"pipeline": 4}, [1]),
        (80, 2, {"pipeline": 2, "virtual": 2}, [1, 2, 4, 5, 8]),
        # The interleaved schedule takes no 15 micro-batches.
        (60, 2, {"pipeline": 2, "virtual": 2}, [1, 2, 3, 5, 6]),
    ],
    ids=str,
)
def test_a_size_divides_a_ranks_share_and_keeps_the_pipeline_busy(sequences, ranks, parallel, sizes):
    settings = StageConfig(tokens=1, seq_len=8, batch_tokens=8 * sequences, lr={"peak": 0}, parallel=parallel)
    assert allowed_sizes(settings, ranks) == sizes


def test_a_gpu_takes_what_fits_and_a_cpu_a_fixed_number_of_tokens(tmp_path):
    options = MicroBatchOptions({size: 10 + size for size in (1, 2, 3, 4, 6, 12)}, 300, 12, tmp_path / "key")
    assert [options.choose(memory) for memory in (5, 15.9, 16, 1000, None)] == [1, 4, 6, 12, 3]
    options.mark(6).touch()
    (tmp_path / "other-2").touch()
    assert options.choose(1000) == 3


def on_devices(pool, gpu_memory_by_rank=None, most_tokens=None):
    """Makes the pool's training jobs see these GPUs, and run out of memory on a micro-batch of more tokens."""
    real_run = pool.run

    def run(job, reporter):
        if isinstance(job, Call) and isinstance(job.arguments[0], TrainJob):
            job = Call("micro_batch_side:run_on_devices", (gpu_memory_by_rank, most_tokens, *job.arguments))
        return real_run(job, reporter)

    return mock.patch.object(pool, "run", run)


def test_auto_is_the_default_and_no_part_of_a_runs_identity(new_project):
    stated, auto = new_project().change(train={"micro_batch": 4}), new_project().change(train=AUTO)
    assert "micro_batch is" not in stated.run()
    assert "anneal: micro_batch is 4." in auto.run()
    assert auto.curve() == stated.curve() and auto.exported() == stated.exported()
    assert "Nothing to do" in stated.change(train=AUTO).run()


@pytest.mark.slow
def test_all_ranks_take_the_size_of_the_smallest_gpu(project, pools):
    project.change(train={"micro_batch": 2, "batch_tokens": 256}, slurm={"gpus_per_node": 2})
    needed = ESTIMATE_MARGIN * project.json("plan")["steps"][0]["estimate"]["memory_per_gpu"]
    with on_devices(pools[2], [1e12, needed + 1]):
        assert "micro_batch is 2." in project.change(train=AUTO).run(ranks=2)


@pytest.mark.slow
def test_running_out_of_memory_steps_down_and_later_runs_remember(new_project, pools):
    plain, project = new_project(), new_project().change(train=AUTO)
    plain.run()
    with on_devices(pools[1], most_tokens=32):
        output = project.run()
    assert "micro_batch 4 ran out of memory" in output and "micro_batch 2 ran out of memory" in output
    assert project.curve() == plain.curve()
    assert "micro_batch is 1." in project.run("--restart", "anneal")
    assert "micro_batch is 4." in project.change(train={"recompute": True}).run("--restart", "anneal")


@pytest.mark.slow
@pytest.mark.parametrize("train", [{"micro_batch": 2}, AUTO | {"batch_tokens": 32}], ids=str)
def test_a_stated_size_and_the_least_one_fail_as_they_are(project, pools, train):
    with on_devices(pools[1], most_tokens=1), pytest.raises(RuntimeError, match="CUDA out of memory"):
        project.change(train=train).run()
    assert not (project.work / "doctor").exists()


@pytest.mark.exhaustive
def test_one_rank_runs_out_of_memory_while_the_other_waits_in_a_collective(new_project, pools):
    plain, project = new_project(), new_project().change(train=AUTO)
    plain.run(ranks=2)
    real_run = pools[2].run

    def run(job, reporter):
        if isinstance(job, Call) and isinstance(job.arguments[0], TrainJob):
            job = Call("micro_batch_side:train_until_the_last_rank_fails", (32, job.arguments[0]))
        return real_run(job, reporter)

    with mock.patch.object(pools[2], "run", run):
        assert "micro_batch 2 ran out of memory" in project.run(ranks=2)
    assert project.curve() == plain.curve()


def test_ranks_that_slurm_started_leave_the_next_try_to_a_requeue():
    pool = LaunchedRankPool(2)
    attempt = mock.Mock()
    pool.start = mock.Mock()
    pool.run = mock.Mock(side_effect=MicroBatchTooLarge("too large"))
    with pytest.raises(MicroBatchTooLarge) as raised:
        train_on(pool, mock.Mock())
    record_failure(attempt, mock.Mock(), raised.value)
    is_fatal = False
    attempt.fail.assert_called_once_with("too large", is_fatal)


@pytest.mark.slow
def test_a_doctors_trial_chooses_as_the_stage_would_and_the_stage_goes_by_its_memory(project, pools):
    workspace = open_workspace(str(project.change(train=AUTO).path), [])
    job = trial_job(workspace, "anneal", 2, project.folder / "trial", stage_ranks=2)
    result = pools[1].run(job, Quiet())
    assert result["micro_batch"] == 2
    store_budget(
        workspace.layout, MemoryBudget(job.training.architecture, job.training.loader_config.settings, result, 1)
    )
    # By the estimate alone, all four sequences would fit many times over.
    with on_devices(pools[1], [MEASURED_MARGIN * result["peak_memory"]]):
        assert "micro_batch is 2." in project.run()
