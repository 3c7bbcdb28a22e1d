"""Cards that the tests cannot have, on which a real engine chooses kernels, measures and plans.

Their rates are estimates from the makers' figures. Nothing can run on them.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

from caldgemm.engine import calibration, device_set, set_up
from caldgemm.families import ozaki
from caldgemm.families.defaults import contenders
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.kernel import Target
from caldgemm.planning.facts import DeviceRates, EmulationRates, HostRates
from caldgemm.system import topology

DESKTOP = HostRates(blas_flops_per_thread=45e9, copy_per_thread=10e9, copy_total=28e9)
THREADS = 16


class Card(NamedTuple):
    capability: tuple[int, int] | None
    units: int
    gibibytes: int
    link_gigabytes: float
    native_teraflops: float
    emulated_teraflops: float


CARDS = {
    "RTX 3090": Card((8, 6), 82, 24, 25, 0.52, 15),
    "RTX 4060": Card((8, 9), 24, 8, 12, 0.22, 6),
    "RTX 4090": Card((8, 9), 128, 24, 25, 1.2, 30),
    "RTX 5090": Card((12, 0), 170, 32, 50, 1.6, 42),
    "T400": Card((7, 5), 6, 4, 12, 0.03, 0.2),
    "A100": Card((8, 0), 108, 80, 25, 17.5, 33),
    "H100": Card((9, 0), 132, 80, 52, 54, 104),
    "B200": Card((10, 0), 148, 178, 55, 34, 70),
    "B300": Card((10, 3), 148, 270, 55, 1.1, 37),
    "RX 6900 XT": Card(None, 40, 16, 25, 1.2, 3.5),
    "RX 7900 XTX": Card(None, 48, 24, 25, 0.9, 2.5),
    "MI250X": Card(None, 110, 64, 25, 15, 5),
    "Ryzen iGPU": Card(None, 1, 16, 10, 0.03, 0.03),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class ImaginedDevice(Device):
    backend = "opencl"
    defect = None
    winner: int  # which of two contending kernels is the faster

    def target(self, selection=(), exclude_cpu=True):
        return Target(context=None, device=self)

    def build(self, plugin, target):
        return contenders(self)[self.winner]

    def link(self, target, serial=False, timed=False):
        return self

    def pinned_doubles(self, count, target=None, interleave=False):
        raise NotImplementedError

    def pin(self, arrays, selection):
        return []

    def pin_covering(self, array):
        return None


def imagined(name, winner=0):
    card = CARDS[name]
    return ImaginedDevice(
        handle=card,
        winner=winner,
        name=name,
        type="gpu",
        platform="nvidia" if card.capability else "amd",
        platform_name="imagined",
        platform_number=0,
        number=0,
        driver="1.0",
        has_fp64=True,
        memory_bytes=card.gibibytes << 30,
        max_allocation_bytes=card.gibibytes << 28,
        compute_units=card.units,
        shares_host_memory="iGPU" in name,
        max_group_items=1024 if card.capability else 256,
        max_group_shape=(1024, 1024),
        local_bytes=48 << 10,
        capability=card.capability,
    )


def forget_the_process(monkeypatch):
    """Leave only what a new process would find."""
    monkeypatch.setattr(calibration, "_known", {})
    monkeypatch.setattr(set_up, "_taken", set())


def install(monkeypatch, cache, *names, winner=0):
    """Put these cards in a desktop. The result lists what is measured, and can slow that down."""
    machine = SimpleNamespace(measured=[], slowdown=1.0)

    def measure_device(device, *_):
        machine.measured.append((device.name, "native"))
        link = device.handle.link_gigabytes * 1e9
        flops = device.handle.native_teraflops * 1e12 / machine.slowdown
        return DeviceRates(flops, link, link, 1.7 * link)

    def measure_emulation(device, *_):
        machine.measured.append((device.name, "emulation"))
        flops = device.handle.emulated_teraflops * 1e12 / machine.slowdown
        return EmulationRates(flops, 650, 0.35e9 * device.compute_units / machine.slowdown)

    devices = [imagined(name, winner) for name in names]
    forget_the_process(monkeypatch)
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(cache))
    monkeypatch.setattr(device_set, "chosen_devices", lambda config: devices)
    monkeypatch.setattr(topology, "thread_budget", lambda cores: THREADS)
    monkeypatch.setattr("caldgemm.cpu.blas.BLAS_THREADS.current", lambda: THREADS)
    monkeypatch.setattr(calibration, "measure_host", lambda *_: DESKTOP)
    monkeypatch.setattr(calibration, "measure_device", measure_device)
    monkeypatch.setattr(calibration, "measure_emulation", measure_emulation)
    for method in ("build", "build_unchecked"):
        monkeypatch.setattr(ozaki.Ozaki, method, lambda variant, *_: variant)
    monkeypatch.setattr("caldgemm.execution.device_state.context_of", lambda target: None)
    kernels = SimpleNamespace(leaf_for=lambda height: None)
    monkeypatch.setattr("caldgemm.execution.device_state.InPlaceKernels", lambda _: kernels)
    return machine
