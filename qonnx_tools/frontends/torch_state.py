"""What a PyTorch module keeps from one call to the next."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

_REGISTRIES = ("_buffers", "_parameters")
_CONTAINERS = (dict, list, deque)
_MANY_CALLS = 1_000_003
"""A prime, so that a counter which is read modulo some period lands elsewhere in it."""
_WATCHED_METHODS = (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "floordiv", "mod", "and"),
    *("bool", "eq", "ne", "lt", "le", "gt", "ge"),
)


class Slot(NamedTuple):
    """An attribute of a module, or of one of its parts."""

    name: str
    table: dict[str, Any]
    key: str

    @property
    def value(self) -> Any:
        return self.table.get(self.key)


def _slots(module: Any) -> Iterator[Slot]:
    for path, part in module.named_modules():
        own = vars(part)
        for table in (*(own[name] for name in _REGISTRIES), own):
            if isinstance(table, dict):  # TorchScript has tables of its own kind.
                yield from (
                    Slot(f"{path}.{key}".removeprefix("."), table, key) for key in table if key not in _REGISTRIES
                )


class Snapshot:
    """The attributes of a module and its parts, and the values of their tensors. Not every module can be copied."""

    def __init__(self, module: Any) -> None:
        import torch

        self._module = module
        tables = [vars(part) for part in module.modules()]
        held = [value for table in tables for value in table.values() if isinstance(value, _CONTAINERS)]
        self._containers: list[tuple[Any, Any]] = [(container, copy.copy(container)) for container in (*tables, *held)]
        self._slots = {slot.name: (slot.value, _version(slot.value)) for slot in _slots(module)}
        items = [item for each, _ in self._containers for item in _items(each)]
        tensors = {id(item): item for item in items if torch.is_tensor(item) and not torch.nn.parameter.is_lazy(item)}
        self._tensors = [(tensor, tensor.data, tensor.data.clone()) for tensor in tensors.values()]

    def restore(self) -> None:
        import torch

        for container, content in self._containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for tensor, storage, values in self._tensors:
            if storage.layout == torch.strided and not torch.equal(storage, values):
                storage.copy_(values)
            tensor.data = storage

    def changes(self) -> list[Slot]:
        """What has been assigned, or written in place."""
        changed = []
        for slot in _slots(self._module):
            before, version = self._slots.get(slot.name, (None, None))
            is_same = slot.value is before or (isinstance(before, int | float) and slot.value == before)
            if not is_same or _version(slot.value) != version:
                changed.append(slot)
        return changed


def _version(value: Any) -> object:
    """Changes when the value is written in place. PyTorch counts the writes to a tensor, through any view of it."""
    import torch

    if isinstance(value, _CONTAINERS):
        return [(id(item), torch.is_tensor(item) and _version(item)) for item in _items(value)]
    return value._version if torch.is_tensor(value) and not value.is_inference() else None


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


@contextmanager
def restored(module: Any) -> Iterator[None]:
    snapshot = Snapshot(module)
    try:
        yield
    finally:
        snapshot.restore()


def writes_in_the_open() -> Any:
    """A context in which `tensor.data` is `tensor.detach()`. PyTorch neither counts nor traces writes through it."""
    import torch

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func == torch.Tensor.data.__get__:
                return args[0].detach()
            if func == torch.Tensor.data.__set__ and args[0].shape == args[1].shape:
                args[0].detach().copy_(args[1])
                return None
            return func(*args, **(kwargs or {}))

    return Mode()


def changing_slots(module: Any, call: Callable[[], Any]) -> list[Slot]:
    """Those that every call changes. What only the first call sets is a cache."""
    with restored(module), writes_in_the_open():
        call()
        snapshot = Snapshot(module)
        call()
        return snapshot.changes()


def hidden_state(
    module: Any, state: Sequence[Slot], earlier: Callable[[], Any], call: Callable[[], Any]
) -> list[str] | None:
    """If a call depends on earlier ones by more than `state`, the attributes that may carry that, and else None."""
    import torch

    with restored(module):
        first = call()
    with restored(module):
        start = Snapshot(module)
        initial = [slot.value.detach().clone() for slot in state]
        earlier()
        counters = [slot for slot in changing_slots(module, earlier) if type(slot.value) in (int, float)]
        state_names = {slot.name for slot in state}
        changed = [slot.name for slot in start.changes() if slot.name not in state_names]
        for slot, values in zip(state, initial, strict=True):
            slot.table[slot.key] = values
        tested: list[str] = []
        for slot in counters:
            slot.table[slot.key] = _watched(slot.value + _MANY_CALLS, partial(tested.append, slot.name))
        pairs = zip(first, call(), strict=True)
        is_same = all(a.shape == b.shape and torch.allclose(a, b, 1e-6, 1e-9, equal_nan=True) for a, b in pairs)
    if tested:  # A branch that is taken once in many calls shows in no few of them.
        return sorted(set(tested))
    return None if is_same else changed


def _watched(number: float, on_test: Callable[[], None]) -> float:
    """The number, but calling `on_test` when it is compared or taken as a condition, or a result of it is."""
    kind = type(number)

    def method(name: str) -> Callable[..., Any]:
        def apply(_: Any, *operands: Any) -> Any:
            result = getattr(kind, name)(number, *operands)
            if isinstance(result, bool):
                on_test()
            return _watched(result, on_test) if type(result) in (int, float) else result

        return apply

    methods = {f"__{name}__": method(f"__{name}__") for name in _WATCHED_METHODS if hasattr(kind, f"__{name}__")}
    watched: float = type("Watched", (kind,), methods | {"__hash__": kind.__hash__})(number)
    return watched


def with_explicit_state(module: Any, state: Sequence[Slot], call: Callable[[Sequence[Any]], list[Any]]) -> Any:
    """A module that takes the state after the inputs of `call`, and gives the next state after its outputs."""
    import torch

    class Step(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *tensors: Any) -> list[Any]:
            # The tracer puts tables of its own in the place of the module's.
            slots = {slot.name: slot for slot in _slots(module)}
            held = [slots[slot.name] for slot in state]
            before = [slot.value for slot in held]
            for slot, tensor in zip(held, tensors[-len(state) :], strict=True):
                slot.table[slot.key] = tensor.clone()
            with writes_in_the_open():
                results = call(tensors[: -len(state)])
            results += [slot.value.clone() for slot in held]
            for slot, value in zip(held, before, strict=True):
                slot.table[slot.key] = value
            return results

    return Step()
