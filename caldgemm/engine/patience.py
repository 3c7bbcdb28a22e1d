"""The steps of set-up that one call waits for, and those that it leaves to the background."""

from collections.abc import Callable

from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import DeviceSet
from caldgemm.engine.set_up import DEVICES, EMULATION, SOLVERS, SetUp, Step, expected_seconds

# In the order in which they are taken, as a report names them.
_STEPS = {DEVICES: "any device", SOLVERS: "the solvers' kernels", EMULATION: "the emulating kernel"}


class Patience:
    def __init__(self, device_set: DeviceSet, background: SetUp, log: CallLog) -> None:
        self._device_set, self._background, self._log = device_set, background, log
        self._is_endless = background.is_awaited
        self._put_off: dict[Step, Callable[[], object]] = {}

    @property
    def has_put_off(self) -> bool:
        """Whether a later call may get a better plan."""
        return bool(self._put_off)

    @property
    def is_setting_up(self) -> bool:
        return self._background.is_running

    def must_wait(self) -> bool:
        return self._is_endless or self._device_set.must_be_awaited()

    def waits_for(self, seconds_to_win: Callable[[], float], *steps: Step) -> bool:
        return self.must_wait() or seconds_to_win() > sum(map(expected_seconds, steps))

    def has_devices(self, seconds_to_win: Callable[[], float], *later: Step) -> bool:
        """Tell whether the devices are ready, or are worth the wait for them and these steps."""
        device_set = self._device_set
        if self._is_endless or device_set.is_ready():
            return True
        step = EMULATION if device_set.is_measuring else DEVICES
        # Asking opens the devices that a filter names, and it may name none.
        if self.waits_for(seconds_to_win, step, *later) or device_set.is_ready():
            return True
        self.put_off(DEVICES, device_set.prepare_beside)
        return False

    def put_off(self, step: Step, job: Callable[[], object]) -> None:
        self._put_off[step] = job
        self._log.notes.append(f"the call did not wait for {_STEPS[step]} to be set up")

    def start_put_off(self) -> None:
        if self._put_off:
            jobs = self._put_off
            self._background.start({step: jobs[step] for step in _STEPS if step in jobs})
