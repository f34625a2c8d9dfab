import pytest

from sentmill.workers.cluster.local_cluster import count_gpu_pool_cores


@pytest.mark.parametrize(("gpus", "cores", "expected"), [(0, 8, 0), (1, 2, 2), (1, 8, 4), (1, 32, 8), (4, 12, 8)])
def test_the_gpu_pool_gets_a_fraction_of_the_cores(gpus, cores, expected):
    assert count_gpu_pool_cores(gpus, cores) == expected
