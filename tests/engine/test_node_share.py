"""Dividing a node among its ranks."""

import os
from dataclasses import replace

import pytest
from support import checked_run, require_device, run_python
from support.mock_platforms import NVIDIA, card, install, platform

from caldgemm import Config, Engine, Placement
from caldgemm.backends.selection import chosen_devices
from caldgemm.engine import node_share
from caldgemm.engine.node_share import launcher_rank, share_of_node
from caldgemm.system import memory, topology

BLAS = Config(devices="none")
SRUN = {"SLURM_LOCALID": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}


@pytest.fixture
def node(monkeypatch, tmp_path):
    """A node of 16 cores, whose control group and topology are files that a test may write."""
    monkeypatch.setattr(topology, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(node_share, "_CPU_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0}, raising=False)

    def bind(cores):
        monkeypatch.setattr(topology, "allowed_cores", lambda: tuple(cores))

    bind(range(16))
    return bind


def shares(config, size):
    return [share_of_node(config, rank, size) for rank in range(size)]


def cores_of(config):
    return topology.usable_cores(config.placement or Placement())


def positions(share, config):
    return [chosen_devices(config).index(device) for device in chosen_devices(share)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, (1, 4)),
        ({"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}, (0, 2)),
        ({"MV2_COMM_WORLD_LOCAL_RANK": "2", "MV2_COMM_WORLD_LOCAL_SIZE": "3"}, (2, 3)),
        ({"PALS_LOCAL_RANKID": "5", "PALS_LOCAL_SIZE": "6"}, (5, 6)),
        (SRUN | {"SLURM_NODEID": "1"}, (2, 4)),
        (SRUN | {"SLURM_NODEID": "2"}, (2, 3)),
        (SRUN | {"SLURM_NODEID": "3"}, None),
        (SRUN | {"SLURM_NODEID": "0", "MPI_LOCALRANKID": "7", "MPI_LOCALNRANKS": "8"}, (7, 8)),
        ({"SLURM_LOCALID": "0", "SLURM_NODEID": "0", "SLURM_TASKS_PER_NODE": "4"}, None),
        ({"MPI_LOCALRANKID": "1"}, None),
        ({"MPI_LOCALRANKID": "2", "MPI_LOCALNRANKS": "2"}, None),
        ({"MPI_LOCALRANKID": "-1", "MPI_LOCALNRANKS": "many"}, None),
    ],
)
def test_launcher_rank(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert launcher_rank() == expected


def test_a_lone_rank_keeps_its_settings():
    assert share_of_node(BLAS, 0, 1) is BLAS


def test_a_rank_must_be_one_of_the_nodes():
    with pytest.raises(ValueError, match="no rank 2 among 2"):
        share_of_node(BLAS, 2, 2)


@pytest.mark.parametrize(
    ("devices", "expected", "budgets"),
    [
        ("cpu:0,1", [[0], [1]], [1200, 1200]),
        ("cpu:2,0,1", [[0], [1, 2]], [1200, 1200]),
        ("cpu:1", [[0]] * 4, [300] * 4),
        ("cpu:0,1", [[0], [0], [1]], [600, 600, 1200]),
    ],
)
def test_devices_and_their_memory_are_divided(devices, expected, budgets):
    config = Config(devices=require_device(devices), device_memory=1200)
    divided = shares(config, len(expected))
    assert [positions(share, config) for share in divided] == expected
    assert [share.device_memory for share in divided] == budgets


def test_ranks_that_share_a_device_fit_in_it_together(device):
    config = Config(devices=device, use_blas=False)
    divided = shares(config, 4)
    memory_bytes = chosen_devices(config)[0].memory_bytes
    assert 0 < sum(share.device_memory for share in divided) < memory_bytes
    with Engine(divided[3]) as engine:
        assert checked_run(engine, 33, 20, 17).peak_device_bytes > 0


def test_the_environments_devices_are_divided_too(monkeypatch):
    monkeypatch.setenv("CALDGEMM_DEVICES", require_device("cpu:1,2"))
    assert [positions(share, Config()) for share in shares(Config(), 2)] == [[0], [1]]


def test_a_devices_placement_goes_with_it(node):
    placement = Placement(feed_cores=(9, 1), merge_cores=(3,), interleave=True)
    first, second = shares(Config(devices=require_device("cpu:0,1"), placement=placement), 2)
    assert (first.placement.feed_cores, first.placement.merge_cores) == ((9,), (3,))
    assert (second.placement.feed_cores, second.placement.merge_cores) == ((1,), ())
    assert cores_of(first) == (*range(8), 9)
    assert second.placement.interleave


@pytest.mark.parametrize("size", [2, 3, 5, 14])
def test_unbound_ranks_split_the_usable_cores(node, size):
    divided = shares(replace(BLAS, placement=Placement(avoid_cores=(0, 7))), size)
    taken = [core for share in divided for core in cores_of(share)]
    assert taken == [core for core in range(16) if core not in (0, 7)]
    assert {share.blas_threads for share in divided} == {None}


def test_more_ranks_than_cores_get_one_each(node):
    assert [cores_of(share) for share in shares(BLAS, 32)] == [(rank // 2,) for rank in range(32)]


def test_a_cores_hardware_threads_stay_together(node, tmp_path):
    for core in range(16):
        (topology := tmp_path / f"cpu{core}" / "topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{core % 8 // 4}\n")
        (topology / "core_id").write_text(f"{core % 4}\n")
    assert cores_of(share_of_node(BLAS, 1, 4)) == (2, 3, 10, 11)


def test_a_rank_bound_to_its_own_cores_keeps_them_all(node):
    node(range(4, 8))
    assert share_of_node(BLAS, 1, 4) == BLAS


def test_ranks_bound_to_one_socket_divide_its_threads(node):
    node(range(8))
    assert share_of_node(BLAS, 2, 4) == replace(BLAS, blas_threads=4, copy_threads=4)
    assert share_of_node(replace(BLAS, blas_threads=7), 2, 4).blas_threads == 7


@pytest.mark.parametrize("shows_its_control_group", [True, False])
def test_a_containers_cores_are_not_a_binding(node, tmp_path, monkeypatch, shows_its_control_group):
    if shows_its_control_group:
        (tmp_path / "cpuset.cpus.effective").write_text("2-4,9\n")
    else:
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: {2, 3, 4, 9})
    node([2, 3, 4, 9])
    assert [cores_of(share) for share in shares(BLAS, 2)] == [(2, 3), (4, 9)]


def test_a_cpu_quota_is_divided(node, tmp_path):
    (tmp_path / "cpu.max").write_text("400000 100000\n")
    assert [(share.blas_threads, share.copy_threads) for share in shares(BLAS, 2)] == [(2, 2)] * 2


def test_version_1_control_groups_limit_a_job_from_above(node, tmp_path, monkeypatch):
    job = "slurm/uid_7/job_1"
    controllers = "memory", "cpu,cpuacct", "cpuset"
    files = {
        "membership": "".join(f"1:{names}:/{job}/step_0\n" for names in controllers),
        f"memory/{job}/memory.limit_in_bytes": "5000000",
        f"memory/{job}/step_0/memory.limit_in_bytes": "9223372036854771712",
        f"cpu/{job}/cpu.cfs_quota_us": "400000",
        f"cpu/{job}/cpu.cfs_period_us": "100000",
        "cpuset/cpuset.effective_cpus": "0-15",
        f"cpuset/{job}/cpuset.effective_cpus": "0-7",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(topology, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    node(range(8))
    assert memory.total_bytes() == 5000000
    divided = [(cores_of(share), share.blas_threads) for share in shares(BLAS, 4)]
    assert divided == [((core, core + 1), 1) for core in range(0, 8, 2)]


def test_ranks_tell_their_cards_apart_by_bus_address(monkeypatch):
    def seen_with(bus):
        install(monkeypatch, platform(NVIDIA, card(bus=bus)))
        return node_share.devices_seen(Config())

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert seen_with(1) == seen_with(1) != seen_with(2)


@pytest.mark.parametrize(
    ("variables", "budget"),
    [
        ({"SLURM_GPUS_PER_TASK": "h100:1", "SLURM_GPUS_ON_NODE": "1"}, 800),
        ({"SLURM_GPUS_ON_NODE": "8"}, 800),
        ({"SLURM_GPUS_ON_NODE": "4"}, 400),
        ({"SLURM_GPUS_ON_NODE": "1"}, 100),
        ({}, 100),
    ],
)
def test_a_rank_that_sees_one_of_the_jobs_cards_shares_it_with_few(monkeypatch, variables, budget):
    install(monkeypatch, platform(NVIDIA, card(bus=1)))
    monkeypatch.setattr(os, "environ", variables)
    assert {share.device_memory for share in shares(Config(device_memory=800), 8)} == {budget}


def test_neither_mpi_nor_opencl_is_imported():
    code = """
        import sys, caldgemm.engine.node_share
        caldgemm.engine.node_share.share_of_node(caldgemm.Config(devices="none"), 0, 2)
        print(sorted({"mpi4py", "pyopencl"} & set(sys.modules)))
    """
    assert run_python(code).stdout.strip() == "[]"
