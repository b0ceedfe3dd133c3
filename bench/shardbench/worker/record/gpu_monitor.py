"""The GPU's counters, from its driver through NVML."""

import os
from typing import Any

from shardbench.worker import nvml

# The bits of NVML's mask that mean the GPU is held back. The others mean idle, or clocks that someone set.
_THROTTLES = {0x4: "power_cap", 0x8: "hw_slowdown", 0x20: "sw_thermal", 0x40: "hw_thermal", 0x80: "power_brake"}
_DIE_SENSOR, _SM_CLOCK = 0, 1  # NVML_TEMPERATURE_GPU, NVML_CLOCK_SM


class GpuMonitor:
    """Reads nothing where NVML or its Python binding is missing. A counter that the GPU lacks is None."""

    def __init__(self, index: int, uuid: str | None) -> None:
        cards = nvml.visible_cards()
        whole = cards and not nvml.is_slice(cards[0])  # a slice's counters are not its GPU's
        by_uuid = nvml.ask("DeviceGetHandleByUUID", uuid) if whole and uuid else None
        self._gpu = by_uuid or (cards[index] if index < len(cards) else None)
        self.missing = ["nvml"] if self._gpu is None else []
        self._energy_mj: int | None = None

    def _ask(self, query: str, *arguments: Any) -> Any:
        return nvml.ask(f"DeviceGet{query}", self._gpu, *arguments)

    def before_step(self) -> None:
        if self._gpu is not None:
            self._energy_mj = self._ask("TotalEnergyConsumption")

    def read(self) -> dict[str, Any]:
        if self._gpu is None:
            return {}
        # A script's steps follow each other with no gap, so one reading ends a step and begins the next.
        earlier_mj, self._energy_mj = self._energy_mj, self._ask("TotalEnergyConsumption")
        energy_mj = self._energy_mj
        memory, rates = self._ask("MemoryInfo"), self._ask("UtilizationRates")
        power_mw, mask = self._ask("PowerUsage"), self._ask("CurrentClocksThrottleReasons")
        processes = self._ask("ComputeRunningProcesses")
        reasons = None if mask is None else [name for bit, name in _THROTTLES.items() if mask & bit]
        return {
            "gpu/memory_used_bytes": memory.used if memory else None,
            "gpu/utilisation_percent": rates.gpu if rates else None,
            "gpu/memory_utilisation_percent": rates.memory if rates else None,
            "gpu/temperature_c": self._ask("Temperature", _DIE_SENSOR),
            "gpu/sm_clock_mhz": self._ask("ClockInfo", _SM_CLOCK),
            "gpu/power_w": None if power_mw is None else power_mw / 1000,
            "gpu/energy_j": None if energy_mj is None or earlier_mj is None else (energy_mj - earlier_mj) / 1000,
            "gpu/throttled": None if reasons is None else int(bool(reasons)),
            "gpu/other_processes": None if processes is None else _others([process.pid for process in processes]),
            "throttle_reasons": reasons,
        }


def _others(pids: list[int]) -> int:
    # In a container NVML gives the host's process ids, so ours may be there under another number.
    return len(set(pids) - {os.getpid()}) if os.getpid() in pids else max(0, len(pids) - 1)
