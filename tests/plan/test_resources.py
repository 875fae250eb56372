from stagewise.config.schema.settings import Resources
from stagewise.plan import resources

ASKED = Resources(gpus=4, nodes=2, threads=16, runtime="2h", mem_mb=36, gpu_model="a100", slurm_partition="gpu")


def test_training_takes_the_gpus_of_each_node():
    request = resources.for_training(ASKED)
    assert (request.threads, request.resources["gres"], request.resources["nodes"]) == (16, "gpu:a100:4", 2)


def test_evaluation_takes_one_gpu_and_conversion_none():
    common = {"runtime": 120, "mem_mb": 9}
    assert resources.for_evaluation(ASKED) == resources.ResourceRequest(
        4, {**common, "gres": "gpu:a100:1", "slurm_partition": "gpu"}, gpus=1
    )
    assert resources.for_conversion(ASKED) == resources.ResourceRequest(1, common)


def test_small_jobs_take_no_whole_node_and_conversion_no_gpu_qos():
    asked = Resources(gpus=8, qos="gpu", slurm_extra="--exclusive --mail-type=END")
    assert resources.for_training(asked).resources["slurm_extra"] == "--exclusive --mail-type=END"
    assert resources.for_evaluation(asked).resources == {
        "gres": "gpu:1",
        "qos": "gpu",
        "slurm_extra": "--mail-type=END",
    }
    assert resources.for_conversion(asked).resources == {}
    assert resources.for_conversion(Resources(qos="long", slurm_extra="--exclusive=user")).resources == {"qos": "long"}
