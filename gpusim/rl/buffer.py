"""A ring replay buffer, built on rsl_rl's rollout storage."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.runtime import resolve_device
from gpusim.runtime.memory import require_memory

Observations = Mapping[str, Tensor] | TensorDictBase
_TRANSITION_FIELDS = ("observations", "actions", "next_observations", "rewards", "dones", "time_outs")


class TDBatch(NamedTuple):
    """A batch of transitions, whose temporal-difference target is `returns + discounts * value(next_obs)`."""

    obs: TensorDict
    actions: Tensor
    returns: Tensor  # [B, 1] discounted rewards of up to n steps
    next_obs: TensorDict
    discounts: Tensor  # [B, 1] discount of the next value: 0 after a terminal step, but not after a time-out


class ReplayBuffer(RolloutStorage):
    """A replay buffer that holds the last `capacity` time steps of `num_envs` envs, as `[capacity, num_envs, ...]`.

    Omitted fields are stored as zeros. Rows without a reward or a next observation serve `sample` but never
    `sample_td`. A write that raises changes nothing. No method waits on the device or uses the global random stream.

    A subclass can change what learners get by overriding `sample_td`. If it sets `importance_weights` there, learners
    weigh their losses by them, and then call `update_priorities`.
    """

    importance_weights: Tensor | None = None  # [B, 1] weights of the last sample

    def __init__(
        self,
        num_envs: int,
        capacity: int,
        obs: Observations,
        actions_shape: Sequence[int],
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> None:
        if num_envs < 1 or capacity < 1:
            raise GpusimError(f"a buffer needs at least 1 env and 1 step, not {num_envs} and {capacity}")
        example: dict[Any, Any] = dict(_checked_group("obs", obs).items())
        if any(value.shape[:1] != (num_envs,) for value in example.values()):
            raise GpusimError(f"give the buffer an example observation with {num_envs} rows, one per env")
        where = resolve_device(device)
        step_bytes = 2 * sum(value.nbytes for value in example.values()) + num_envs * (4 * math.prod(actions_shape) + 6)
        require_memory(capacity * step_bytes, where, "the replay buffer", "lower buffer.capacity or env.num_envs")

        super().__init__("replay", num_envs, capacity, example, tuple(actions_shape), "meta")  # It allocates nothing.
        self.capacity, self.device, self._keys = capacity, str(where), list(example)
        rows = {f"{prefix}.{key}": value for prefix in ("obs", "next_obs") for key, value in example.items()}
        rows |= {"actions": torch.empty(num_envs, *actions_shape), "rewards": torch.empty(num_envs, 1)}
        rows |= dict.fromkeys(("dones", "time_outs"), torch.empty(num_envs, 1, dtype=torch.bool))
        self._fields = _side_by_side(rows, capacity, where)
        self.observations, self.next_observations = (
            TensorDict({key: self._fields[f"{prefix}.{key}"] for key in example}, (capacity, num_envs), where)
            for prefix in ("obs", "next_obs")
        )
        self.actions, self.rewards = self._fields["actions"], self._fields["rewards"]
        self.dones, self.time_outs = self._fields["dones"], self._fields["time_outs"]
        self.generator = torch.Generator("cpu" if where.type == "meta" else where).manual_seed(seed)
        self._continues = torch.zeros(capacity, dtype=torch.bool, device=where)  # whether the next row is the next step
        self._is_complete = torch.zeros_like(self._continues)  # whether a row has rewards and next observations
        # The cursor and the size have copies on the device, so that a CUDA graph can write and sample.
        self._cursor = torch.zeros(3, dtype=torch.int64, device=where)  # the newest row, the next row and the size
        self._size_is_on_device = where.type != "cpu"
        self._flat = {name: field.flatten(0, 1) for name, field in self._fields.items()}
        self._vectors = {name: field[:, 0] for name, field in self._flat.items() if field.shape[1:] == (1,)}
        self.clear()

    @property
    def size(self) -> int:
        """Return the number of time steps that the buffer holds."""
        return self._size

    def clear(self) -> None:
        self.step = self._size = 0
        self._incomplete_rows: set[int] = set()  # The host keeps these too, so that counting them needs no sync.
        self._newest_may_continue = False
        self._copy_cursor()

    def add_transition(self, transition: RolloutStorage.Transition) -> None:
        """Write one time step for all envs. `transition` may also carry `next_observations` and `time_outs`."""
        complete = transition.rewards is not None and getattr(transition, "next_observations", None) is not None
        self._write(self._row_of(transition), 1, complete, is_next_step=self._newest_may_continue)
        self._newest_may_continue = complete

    add_transitions = add_transition

    @property
    def takes_captured_steps(self) -> bool:
        """Return whether `write_step` and `sample_td` do the same work on the device every time, as a graph needs."""
        return type(self) is ReplayBuffer and self._newest_may_continue and not self._incomplete_rows

    def write_step(self, transition: RolloutStorage.Transition) -> None:
        """Do the device's part of `add_transition`, which a CUDA graph can capture. `count_steps` does the host's."""
        newest, row, size = self._cursor.split(1)
        for name, value in self._row_of(transition).items():
            self._fields[name].index_copy_(0, row, value[None].to(self._fields[name].dtype))
        self._continues.index_fill_(0, newest, True).index_fill_(0, row, False)
        self._is_complete.index_fill_(0, row, True)
        self._cursor.copy_(torch.cat([row, (row + 1) % self.capacity, (size + 1).clamp_max(self.capacity)]))

    def count_steps(self, steps: int) -> None:
        """Move the host's cursor past time steps that have been written."""
        self.step, self._size = (self.step + steps) % self.capacity, min(self._size + steps, self.capacity)

    def add_bulk(
        self,
        obs: Observations,
        actions: Tensor,
        next_obs: Observations | None = None,
        rewards: Tensor | None = None,
        dones: Tensor | None = None,
        *,
        time_outs: Tensor | None = None,
    ) -> None:
        """Append `N` consecutive time steps, shaped `(N, num_envs, ...)`, or `N` consecutive transitions, `(N, ...)`.

        Transitions are cut into one segment for each env. If they do not fill the last one, they repeat from the start.
        An n-step return runs on from the write before if this one starts from that write's last `next_obs`.
        """
        given = self._named(obs, actions, next_obs, rewards, dones, time_outs)
        if self.num_envs > 1 and self._is_flat(given):
            given = self._split_among_envs(given)
        steps = len(given["actions"])
        if steps > self.capacity:
            raise GpusimError(f"{steps} steps do not fit in a buffer of {self.capacity}; raise buffer.capacity")
        if steps:
            checked = {name: self._checked(name, value, (steps,)) for name, value in given.items()}
            self._write(checked, steps, complete=next_obs is not None and rewards is not None)
            self._newest_may_continue = False

    def sample(self, batch_size: int, *, with_time_outs: bool = False) -> tuple[Any, ...]:
        """Sample (obs, actions, rewards [B, 1], next_obs, dones [B, 1] bool) uniformly, with replacement.

        The env sets `dones` at a time-out too. `with_time_outs` appends `time_outs` [B, 1] bool, to tell them apart.
        """
        self._require_rows(batch_size)
        index = self._draw(batch_size, only_complete=False)
        actions, rewards, dones = (self._gather(name, index) for name in ("actions", "rewards", "dones"))
        fields = self._gather_obs("obs", index), actions, rewards, self._gather_obs("next_obs", index), dones
        return (*fields, self._gather("time_outs", index)) if with_time_outs else fields

    def sample_td(self, batch_size: int, discount: float, n_steps: int = 1) -> TDBatch:
        """Sample n-step transitions. They stop at an episode's end, at the cursor and at a gap between two writes."""
        if n_steps < 1:
            raise GpusimError(f"n_steps must be at least 1, not {n_steps}")
        envs, first = self.num_envs, self._draw_complete(batch_size)

        last, returns = first, self._gather("rewards", first)
        weight = torch.full_like(returns, discount)
        for _ in range(n_steps - 1):
            has_ended = self._gather("dones", last) | self._gather("time_outs", last)
            goes_on = self._continues.index_select(0, last // envs)[:, None] & ~has_ended
            last = torch.where(goes_on[:, 0], (last + envs) % (self.capacity * envs), last)
            returns = torch.where(goes_on, returns + weight * self._gather("rewards", last), returns)
            weight = torch.where(goes_on, weight * discount, weight)
        terminal = self._gather("dones", last) & ~self._gather("time_outs", last)
        obs, next_obs = self._gather_obs("obs", first), self._gather_obs("next_obs", last)
        return TDBatch(obs, self._gather("actions", first), returns, next_obs, weight.masked_fill(terminal, 0.0))

    def sample_sequences(self, batch_size: int, length: int) -> TensorDict:
        """Sample consecutive steps of single envs, as a TensorDict [batch_size, length].

        A sequence starts at any transition that `sample_td` could draw, and stops where an n-step return would. `mask`
        [batch_size, length] is true for its steps, and every field is 0 after them. The other keys are `obs`,
        `actions`, `rewards`, `next_obs`, `dones` and `time_outs`, with a step's shapes as in `sample`.
        """
        if length < 1:
            raise GpusimError(f"length must be at least 1, not {length}")
        envs, first = self.num_envs, self._draw_complete(batch_size)
        offsets = torch.arange(length, device=first.device) * envs
        index = ((first[:, None] + offsets) % (self.capacity * envs)).flatten()
        fields = {name: self._gather(name, index).unflatten(0, (batch_size, length)) for name in self._fields}
        is_last = (fields["dones"] | fields["time_outs"])[..., 0]
        is_last |= ~self._continues.index_select(0, index // envs).view_as(is_last)
        mask = is_last.cumsum(1) == is_last  # No earlier step was the last.
        for field in fields.values():
            field.masked_fill_(~mask.view(*mask.shape, *[1] * (field.dim() - 2)), 0)
        groups = {group: {key: fields.pop(f"{group}.{key}") for key in self._keys} for group in ("obs", "next_obs")}
        return TensorDict({**groups, **fields, "mask": mask}, mask.shape, mask.device)

    def update_priorities(self, td_errors: Tensor) -> None:
        """Take the TD errors of the last sample. A uniform buffer ignores them."""

    def follow_schedules(self, progress: float) -> None:
        """Follow the share of the run that is done. Learners call this before they sample."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "capacity": self.capacity,
            "rows": {name: field[: self._size].clone() for name, field in self._stored().items()},
            "step": self.step,
            "incomplete_rows": sorted(self._incomplete_rows),
            "newest_may_continue": self._newest_may_continue,
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        step, size = saved["step"], len(saved["rows"]["actions"])
        fits = step < self.capacity and size in (step, self.capacity)  # Release 0.1.0 did not store the capacity.
        if not fits or saved.get("capacity", self.capacity) != self.capacity:
            raise GpusimError(f"the saved buffer's capacity is not {self.capacity}; build this one with the same")
        if _layout(saved["rows"]) != _layout(self._stored()):
            raise GpusimError(
                "the saved buffer has other envs, keys or shapes, or is of another class; build one alike"
            )
        self.step, self._size = step, size
        self._copy_cursor(is_needed=True)  # `write_step` reads it on any device.
        for name, field in self._stored().items():
            field[: self._size].copy_(saved["rows"][name])
        self._incomplete_rows, self._newest_may_continue = set(saved["incomplete_rows"]), saved["newest_may_continue"]
        self.generator.set_state(saved["generator"])

    def _stored(self) -> dict[str, Tensor]:
        return self._fields | {"continues": self._continues, "is_complete": self._is_complete}

    def _row_of(self, transition: RolloutStorage.Transition) -> dict[str, Tensor]:
        """Return the checked fields of one transition, each as [num_envs, ...]."""
        given = self._named(*(getattr(transition, name, None) for name in _TRANSITION_FIELDS))
        return {name: self._checked(name, value, ()) for name, value in given.items()}

    def _named(
        self, obs: Any, actions: Any, next_obs: Any, rewards: Any, dones: Any, time_outs: Any
    ) -> dict[str, Tensor]:
        """Return the fields that were given as tensors, under the names that they are stored by."""
        if obs is None or actions is None:
            raise GpusimError("a transition needs observations and actions; only its other fields may be left out")
        named = {"actions": actions, "rewards": rewards, "dones": dones, "time_outs": time_outs}
        for prefix, group in (("obs", obs), ("next_obs", next_obs)):
            if group is not None:
                if set(_checked_group(prefix, group).keys()) != set(self._keys):
                    raise GpusimError(f"{prefix} has keys {sorted(group.keys())}; pass exactly {sorted(self._keys)}")
                named |= {f"{prefix}.{key}": group[key] for key in self._keys}
        return {
            name: value.detach() if isinstance(value, Tensor) else torch.as_tensor(value)
            for name, value in named.items()
            if value is not None
        }

    def _is_flat(self, given: dict[str, Tensor]) -> bool:
        """Return whether every field lacks the axis of envs."""
        count = given["actions"].shape[:1]
        shapes = ((value.shape, self._fields[name].shape[2:]) for name, value in given.items())
        return all(shape == (*count, *each) or (each == (1,) and shape == count) for shape, each in shapes)

    def _split_among_envs(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        count, device = len(given["actions"]), self.dones.device
        given = {name: value.to(device) for name, value in given.items()}
        if count % self.num_envs:  # No return may run from the last transition into a repeat of the first.
            no_flags, is_last = self.dones.new_zeros(count), torch.arange(count, device=device) == count - 1
            dones, time_outs = (given.get(name, no_flags).reshape(count).bool() for name in ("dones", "time_outs"))
            given["time_outs"] = time_outs | (is_last & ~dones)
        steps = -(-count // self.num_envs)
        index = torch.arange(steps * self.num_envs, device=device).view(self.num_envs, steps).T % max(count, 1)
        return {name: value[index] for name, value in given.items()}

    def _checked(self, name: str, value: Tensor, steps: tuple[int, ...]) -> Tensor:
        """Return `value` as [*steps, num_envs, ...]. It may lack only axes of length 1, so nothing ever broadcasts."""
        field = self._fields[name]
        each, leading = field.shape[2:], [(*steps, self.num_envs), *[steps] * (self.num_envs == 1)]
        if value.shape != (*leading[0], *each):
            if not any(value.shape == (*lead, *each) or (each == (1,) and value.shape == lead) for lead in leading):
                shape, expected = list(value.shape[len(steps) :]), [self.num_envs, *each]
                raise GpusimError(f"{name} has shape {shape} a step; pass {math.prod(steps)} step(s) of {expected}")
            value = value.reshape(*leading[0], *each)
        return value.to(field.device)

    def _write(self, values: dict[str, Tensor], steps: int, complete: bool, is_next_step: bool = False) -> None:
        """Write at the cursor. `is_next_step` says that these rows are known to follow the newest one."""
        newest = (self.step - 1) % self.capacity
        may_join = complete and self._size > 0 and steps < self.capacity and newest not in self._incomplete_rows
        before_wrap = min(steps, self.capacity - self.step)
        for start, offset, count in ((self.step, 0, before_wrap), (0, before_wrap, steps - before_wrap)):
            if count == 0:
                continue
            for name, field in self._fields.items():
                if name in values:
                    field[start : start + count].copy_(
                        values[name] if count == steps else values[name][offset : offset + count]
                    )
                else:
                    field[start : start + count].zero_()
            self._continues[start : start + count].fill_(True)
            self._is_complete[start : start + count].fill_(complete)
            update = self._incomplete_rows.difference_update if complete else self._incomplete_rows.update
            update(range(start, start + count))
            self._after_write(slice(start, start + count))
        self.count_steps(steps)
        self._continues[self.step - 1].fill_(False)
        if may_join:
            self._continues[newest].fill_(is_next_step or self._leads_to_next_row(newest))
        self._copy_cursor()

    def _leads_to_next_row(self, row: int) -> Tensor:
        """Return whether every env either ended its episode in `row`, or starts the next row where it left off."""
        is_same = torch.ones_like(self.dones[row])
        for key in self._keys:
            left, found = self._fields[f"next_obs.{key}"][row], self._fields[f"obs.{key}"][(row + 1) % self.capacity]
            is_same &= (left == found).reshape(self.num_envs, -1).all(1, keepdim=True)
        return (is_same | self.dones[row] | self.time_outs[row]).all()

    def _copy_cursor(self, is_needed: bool = False) -> None:
        if is_needed or self._size_is_on_device:
            for copy, value in zip(self._cursor, ((self.step - 1) % self.capacity, self.step, self._size), strict=True):
                copy.fill_(value)

    def _after_write(self, rows: slice) -> None:
        """Let a subclass reset what it keeps for these rows, which have just been written."""

    def _require_rows(self, batch_size: int) -> None:
        if self._size == 0:
            raise GpusimError("the buffer is empty; add a transition before sampling")
        if batch_size < 1:
            raise GpusimError(f"batch_size must be at least 1, not {batch_size}")

    def _draw_complete(self, batch_size: int) -> Tensor:
        self._require_rows(batch_size)
        if self._size == len(self._incomplete_rows):
            raise GpusimError("no row in the buffer has both a reward and a next observation; add them to learn values")
        return self._draw(batch_size, only_complete=True)

    def _draw(self, batch_size: int, only_complete: bool) -> Tensor:
        """Draw int64 indices [B] into the flattened [capacity, num_envs]."""
        envs, skipped = self.num_envs, len(self._incomplete_rows) if only_complete else 0
        index = self._cursor.new_empty(batch_size)
        if self._size_is_on_device:  # With 63 random bits, the remainder's bias is negligible.
            index = index.random_(generator=self.generator) % ((self._cursor[2] - skipped) * envs)
        else:
            index.random_((self._size - skipped) * envs, generator=self.generator)
        if not skipped:
            return index
        nth_row = torch.searchsorted(self._is_complete[: self._size].cumsum(0), index // envs + 1)
        return nth_row * envs + index % envs

    def _gather(self, name: str, index: Tensor) -> Tensor:
        if name in self._vectors:  # A vector is indexed several times faster than a column.
            return self._vectors[name].index_select(0, index).unsqueeze(1)
        return self._flat[name].index_select(0, index)

    def _gather_obs(self, prefix: str, index: Tensor) -> TensorDict:
        rows: dict[Any, Any] = {key: self._gather(f"{prefix}.{key}", index) for key in self._keys}
        return TensorDict._new_unsafe(rows, batch_size=index.shape, device=index.device, nested=False)


def _side_by_side(rows: dict[str, Tensor], capacity: int, device: torch.device) -> dict[str, Tensor]:
    """Return `capacity` zeros like each row. Fields of one type share a table, so a sample misses the cache less."""
    fields: dict[str, Tensor] = {}
    for dtype in {each.dtype for each in rows.values()}:
        shapes = {name: (capacity, *each.shape) for name, each in rows.items() if each.dtype == dtype}
        widths = [math.prod(shape[2:]) for shape in shapes.values()]
        table = torch.zeros(capacity, len(rows["actions"]), sum(widths), dtype=dtype, device=device)
        fields |= {name: part.view(shapes[name]) for name, part in zip(shapes, table.split(widths, 2), strict=True)}
    return {name: fields[name] for name in rows}


def _checked_group(name: str, obs: Any) -> Observations:
    if not isinstance(obs, Mapping | TensorDictBase):
        raise GpusimError(
            f"{name} is a {type(obs).__name__}; pass a dict or a TensorDict, such as {{'policy': {name}}}"
        )
    return obs


def _layout(fields: dict[str, Tensor]) -> dict[str, object]:
    return {name: (field.shape[1:], field.dtype) for name, field in fields.items()}
