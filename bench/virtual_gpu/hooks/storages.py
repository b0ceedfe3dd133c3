"""Counts the bytes of storages that are still alive."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The calling rank's shard of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_of(tensor: torch.Tensor) -> Any:
    """The bytes under a tensor, or None for one that has none of its own."""
    tensor = local(tensor)
    try:
        found = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage().untyped()
    except RuntimeError:  # sparse, or never given a value
        return None
    return None if found.device.type == "meta" else found


class StorageLedger:
    """Views are free, and a storage that an engine has shrunk to nothing counts as nothing."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[StorageWeakRef, int]] = {}
        self.at_most = 0  # exact just after `recount`; later it still includes what has since been freed

    def see(self, value: Any) -> int | None:
        """Returns the storage's key."""
        storage = storage_of(value) if isinstance(value, torch.Tensor) else None
        if storage is not None:
            reference, before = self._known.get(storage._cdata) or (StorageWeakRef(storage), 0)
            self._known[storage._cdata] = (reference, storage.nbytes())
            self.at_most += storage.nbytes() - before
        return None if storage is None else int(storage._cdata)

    def entries(self, keys: Iterable[int | None] | None = None) -> dict[int, tuple[StorageWeakRef, int]]:
        return dict(self._known) if keys is None else {key: self._known[key] for key in keys if key is not None}

    def recount(self) -> int:
        revive = torch.UntypedStorage._new_with_weak_ptr
        self._known = {
            key: (reference, storage.nbytes())
            for key, (reference, _) in self._known.items()
            if (storage := revive(reference.cdata)) is not None
        }
        self.at_most = sum(size for _, size in self._known.values())
        return self.at_most
