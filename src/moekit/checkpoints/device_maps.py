"""`device_map`: a model's layers on several GPUs, which accelerate plans and joins."""

from collections.abc import Mapping
from typing import Any

import torch

from moekit.checkpoints.layers import Device, as_device
from moekit.errors import MoEError

DeviceMap = str | Mapping[str, Device]

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def split_device_map(
    device: Device | None, device_map: Device | DeviceMap | None
) -> tuple[torch.device, DeviceMap | None]:
    """The one device of the whole model, or else the CPU to load on and the map to follow."""
    if device_map is None:
        return as_device(device), None
    if device is not None:
        raise MoEError("device and device_map were both given; expected at most one")
    if isinstance(device_map, Mapping):
        if list(device_map) == [""]:
            return as_device(device_map[""]), None
    elif not isinstance(device_map, str) or device_map not in _STRATEGIES:
        return as_device(device_map), None
    elif torch.cuda.device_count() < 2:
        return as_device("cuda" if torch.cuda.is_available() else "cpu"), None
    return torch.device("cpu"), device_map


def plan_devices(host: Any, device_map: DeviceMap, sizes: Mapping[str, int]) -> dict[str, Device]:
    """Each module's device. `sizes` are the bytes of the layers still to come, by their path."""
    accelerate = _import_accelerate()
    if isinstance(device_map, str):
        for path, size in sizes.items():
            room = torch.empty(size, dtype=torch.uint8, device="meta")
            host.get_submodule(path).register_buffer("_room", room)
        unsplit = {"no_split_module_classes": list(host._no_split_modules)}
        memory = None
        if device_map != "sequential":
            low = device_map == "balanced_low_0"
            memory = accelerate.utils.get_balanced_memory(host, low_zero=low, **unsplit)
        device_map = accelerate.infer_auto_device_map(host, memory, **unsplit)
        for path in sizes:
            del host.get_submodule(path)._room
    places = set(map(str, device_map.values()))
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise MoEError(
            f"device_map offloads part of the model ({', '.join(sorted(places))}), which moekit's "
            "layers do not support; use quantize, or gpu_experts with one device"
        )
    for name in (*sizes, *host.state_dict()):
        device_of(device_map, name)
    return dict(device_map)


def device_of(devices: Mapping[str, Device], name: str) -> torch.device:
    path = name
    while path not in devices:
        if not path:
            raise MoEError(f"device_map gives no device for {name}")
        path = path.rpartition(".")[0]
    return as_device(devices[path])


def dispatch(host: Any, devices: dict[str, Device]) -> None:
    try:
        _import_accelerate().dispatch_model(
            host, devices, skip_keys=host._skip_keys_device_placement
        )
    except ValueError as error:
        raise MoEError(f"cannot follow device_map: {error}") from error


def _import_accelerate() -> Any:
    try:
        import accelerate
    except ImportError:
        raise MoEError("a device_map of several devices needs: pip install accelerate") from None
    return accelerate
