from stagewise.config.schema.settings import Resources
from stagewise.plan import resources

ASKED = Resources(gpus=4, nodes=2, threads=16, runtime="2h", mem_mb=9, gpu_model="a100", slurm_partition="gpu")


def test_training_takes_the_gpus_of_each_node():
    request = resources.for_training(ASKED)
    assert (request.threads, request.resources["gres"], request.resources["nodes"]) == (16, "gpu:a100:4", 2)


def test_evaluation_takes_one_gpu_and_conversion_none():
    common = {"runtime": 120, "mem_mb": 9}
    assert resources.for_evaluation(ASKED) == resources.ResourceRequest(
        4, {**common, "gres": "gpu:a100:1", "slurm_partition": "gpu"}
    )
    assert resources.for_conversion(ASKED) == resources.ResourceRequest(1, common)
