import os
import time

import pytest

from bnc._utils import runtime


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({}, []),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, []),
        (
            {
                "proc/self/cgroup": "0::/pod/job",
                "sys/fs/cgroup/pod/cpu.max": "150000 100000",
                "sys/fs/cgroup/pod/job/cpu.max": "400000 100000",
            },
            [4, 1.5],
        ),
        (
            {
                "proc/self/cgroup": "3:memory:/box\n2:cpu,cpuacct:/box",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            [2],
        ),
    ],
)
def test_quotas_are_read_from_cgroups_v1_and_v2(tmp_path, files, quotas):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(runtime._read_cgroup_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "expected"), [([], 6), ([8, 2.5], 3), ([0.2], 1)])
def test_core_count_is_the_minimum_of_affinity_and_quota(monkeypatch, quotas, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 6)
    monkeypatch.setattr(runtime, "_read_cgroup_quotas", lambda _: quotas)
    assert runtime.count_available_cores() == expected


def test_thread_map_preserves_order_and_bounds_read_ahead():
    def echo_with_delay(number):
        time.sleep(number % 3 / 500)
        return number

    items = iter(range(1000))
    with runtime.open_thread_pool(3) as pool:
        results = pool.map(echo_with_delay, items, buffersize=5)
        assert [next(results) for _ in range(20)] == list(range(20))
    assert next(items) <= 25


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_thread_pool_cancels_queued_tasks_when_the_consumer_fails(error):
    started = []

    def record_call(number):
        started.append(number)
        time.sleep(0.05)

    with pytest.raises(error), runtime.open_thread_pool(1) as pool:
        results = pool.map(record_call, range(1000), buffersize=100)
        next(results)
        raise error
    assert len(started) < 50


def test_thread_map_raises_a_task_error_after_the_earlier_results():
    results = []
    with pytest.raises(ZeroDivisionError), runtime.open_thread_pool(2) as pool:
        results.extend(pool.map(lambda number: 6 // number, [3, 2, 0, 1], buffersize=4))
    assert results == [2, 3]
