import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rsl_rl.storage import RolloutStorage
from scipy import stats

from gpusim import GpusimError, ReplayBuffer


def new_buffer(envs=2, capacity=4, **keywords):
    return ReplayBuffer(
        envs, capacity, {"id": torch.zeros(envs, dtype=torch.int64), "x": torch.zeros(envs, 3)}, (1,), **keywords
    )


def obs_of(ids):
    return {"id": ids, "x": ids[..., None].float().expand(*ids.shape, 3)}


def fields_of(ids):
    """Every field follows from the id, so a sample shows at once if its fields come from different rows."""
    return obs_of(ids), ids[..., None] + 0.5, obs_of(-ids), ids * 2.0, ids % 3 == 0, ids % 6 == 0


def transition_of(ids, complete=True):
    step = RolloutStorage.Transition()
    step.observations, step.actions, next_obs, rewards, step.dones, step.time_outs = fields_of(ids)
    if complete:
        step.next_observations, step.rewards = next_obs, rewards
    return step


def expected_td(rows, index, env, discount, n_steps):
    total = 0.0
    for taken in range(1, n_steps + 1):
        row = rows[index + taken - 1]
        number = row["ids"][env]
        total += discount ** (taken - 1) * 2 * number
        following = rows[index + taken : index + taken + 1]
        if number % 3 == 0 or not following or not following[0]["complete"] or following[0]["write"] != row["write"]:
            break
    return total, -number, 0.0 if number % 3 == 0 and number % 6 else discount**taken


def expected_sequence(rows, index, env, length):
    """Each step's id, action, reward, next id, done, time-out and mask."""
    steps = []
    for row in rows[index : index + length]:
        if not row["complete"] or row["write"] != rows[index]["write"]:
            break
        number = row["ids"][env]
        steps.append((number, number + 0.5, 2 * number, -number, number % 3 == 0, number % 6 == 0, True))
        if number % 3 == 0:
            break
    return (*steps, *[(0,) * 7] * (length - len(steps)))


operations = st.one_of(
    st.tuples(st.just("add"), st.just(1), st.sampled_from([True, True, True, False])),
    st.tuples(st.just("bulk"), st.integers(0, 7), st.sampled_from([True, True, False])),
    st.tuples(st.sampled_from(["add", "add", "add", "clear", "reload"]), st.just(1), st.just(True)),
)


@settings(max_examples=100)
@given(st.integers(1, 3), st.integers(1, 6), st.integers(1, 4), st.lists(operations, max_size=20))
def test_matches_a_plain_list(envs, capacity, n_steps, script):
    buffer, rows, next_id = new_buffer(envs, capacity), [], 1
    for turn, (kind, steps, complete) in enumerate(script):
        ids = torch.arange(next_id, next_id + steps * envs).reshape(steps, envs)
        next_id += steps * envs
        obs, actions, next_obs, rewards, dones, time_outs = fields_of(ids)
        if kind == "clear":
            buffer.clear()
            rows = []
        elif kind == "reload":
            saved, buffer = buffer.state_dict(), new_buffer(envs, capacity)
            buffer.load_state_dict(saved)
        elif kind == "add":
            buffer.add_transition(transition_of(ids[0], complete))
            rows.append({"ids": ids[0].tolist(), "complete": complete, "write": "single"})
        elif steps > capacity:
            with pytest.raises(ValueError, match="do not fit"):
                buffer.add_bulk(obs, actions, next_obs, rewards, dones)
        else:
            buffer.add_bulk(
                obs, actions, *((next_obs, rewards) if complete else (None, None)), dones, time_outs=time_outs
            )
            rows += [{"ids": row, "complete": complete, "write": turn} for row in ids.tolist()]
        rows = rows[-capacity:]
        assert buffer.size == len(rows)

        held = {number: (index, env) for index, row in enumerate(rows) for env, number in enumerate(row["ids"])}
        usable = {number: place for number, place in held.items() if rows[place[0]]["complete"]}
        if held:
            obs, actions, rewards, next_obs, dones = buffer.sample(400)
            got = zip(
                obs["id"].tolist(),
                obs["x"][:, 2].tolist(),
                *(each.flatten().tolist() for each in (actions, rewards, next_obs["id"], dones)),
                strict=True,
            )
            assert set(got) == {(n, n, n + 0.5, 2 * n * (n in usable), -n * (n in usable), n % 3 == 0) for n in held}
        if usable:
            batch = buffer.sample_td(400, 0.5, n_steps)
            got = zip(
                *(
                    each.flatten().tolist()
                    for each in (batch.obs["id"], batch.returns, batch.next_obs["id"], batch.discounts)
                ),
                strict=True,
            )
            assert set(got) == {(n, *expected_td(rows, *place, 0.5, n_steps)) for n, place in usable.items()}
            drawn = buffer.sample_sequences(400, length := 2 * n_steps - 1)
            keys = (("obs", "id"), "actions", "rewards", ("next_obs", "id"), "dones", "time_outs", "mask")
            got = torch.stack([drawn[key].view(400, length).float() for key in keys], -1).unique(dim=0).tolist()
            expected = {expected_sequence(rows, *place, length) for place in usable.values()}
            assert {tuple(map(tuple, each)) for each in got} == expected
            assert drawn.shape == (400, length) and torch.equal(drawn["obs", "x"][..., 1], drawn["obs", "id"].float())
        else:
            with pytest.raises(GpusimError, match=r"empty|no row"):
                buffer.sample_sequences(1, 2)
            with pytest.raises(GpusimError, match=r"empty|no row"):
                buffer.sample_td(1, 0.5)


def test_sampling_is_uniform_typed_and_leaves_the_global_stream_alone(device):
    buffer, before = new_buffer(3, 10, device=device), torch.get_rng_state()
    assert isinstance(buffer, RolloutStorage)
    assert not hasattr(buffer, "values")
    buffer.add_bulk(*fields_of(torch.arange(12).reshape(4, 3))[:5])
    obs, _, rewards, next_obs, dones = buffer.sample(24_000)
    assert stats.chisquare(obs["id"].bincount().cpu()).pvalue > 1e-3
    assert (rewards.shape, dones.shape, dones.dtype, next_obs["id"].dtype) == (
        (24_000, 1),
        (24_000, 1),
        torch.bool,
        torch.int64,
    )
    assert torch.equal(before, torch.get_rng_state())


def test_one_env_may_leave_out_its_axis():
    buffer = new_buffer(1, 5)
    buffer.add_bulk(*fields_of(torch.arange(1, 4))[:5])
    assert buffer.rewards[:3].flatten().tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("position", "wrong"),
    [
        (1, torch.zeros(2, 1, 1)),
        (2, {"id": torch.zeros(2, 2)}),
        (2, obs_of(torch.zeros(2, 1))),
        (3, torch.zeros(2)),
        (4, torch.zeros(1, 2)),
    ],
)
def test_a_refused_write_changes_nothing(position, wrong):
    buffer = new_buffer(2, 2)
    buffer.add_bulk(*fields_of(torch.arange(4).reshape(2, 2))[:5])
    before, arguments = buffer.state_dict(), list(fields_of(torch.arange(10, 14).reshape(2, 2))[:5])
    arguments[position] = wrong
    with pytest.raises(GpusimError):
        buffer.add_bulk(*arguments)
    torch.testing.assert_close(buffer.state_dict(), before)


def test_stored_actions_drop_their_graph():
    buffer, step = new_buffer(), transition_of(torch.arange(2))
    step.actions = torch.ones(2, 1, requires_grad=True) * 2
    buffer.add_transitions(step)
    assert not buffer.sample(1)[1].requires_grad


def test_a_buffer_too_large_says_what_it_needs():
    with pytest.raises(GpusimError, match=r"needs 93,132\.3 GiB"):
        new_buffer(1000, 2 * 10**9)  # 50 bytes a transition


def test_a_time_out_ends_a_return_even_without_done():
    buffer, x = ReplayBuffer(1, 8, {"x": torch.zeros(1, 1)}, (1,)), torch.tensor([[1.0], [2.0], [100.0], [200.0]])
    buffer.add_bulk({"x": x}, x, {"x": x}, x, torch.zeros(4, dtype=torch.bool), time_outs=x[:, 0] == 2)
    batch = buffer.sample_td(200, discount=0.5, n_steps=3)
    from_first = batch.obs["x"] == 1
    assert (batch.returns[from_first].unique().tolist(), batch.discounts[from_first].unique().tolist()) == ([2], [0.25])


@given(st.integers(2, 5), st.integers(1, 20))
def test_flat_data_loads_into_many_envs_and_no_return_jumps(envs, count):
    buffer, ids = new_buffer(envs, 10), torch.arange(1, count + 1)
    buffer.add_bulk(obs_of(ids), ids[:, None].float(), obs_of(ids + 1), torch.ones(count))
    batch = buffer.sample_td(1000, discount=1.0, n_steps=4)
    assert batch.obs["id"].unique().tolist() == ids.tolist()
    assert torch.equal(batch.next_obs["id"] - batch.obs["id"], batch.returns[:, 0].long())


@pytest.mark.parametrize("shape", [(2, 8), (2, 3), (3, 4)])
def test_a_saved_buffer_of_another_shape_is_refused(shape):
    saved = new_buffer(2, 4)
    for step in range(6):
        saved.add_transition(transition_of(torch.tensor([step, step])))
    with pytest.raises(GpusimError, match="saved buffer"):
        new_buffer(*shape).load_state_dict(saved.state_dict())


def test_a_bare_tensor_is_no_observation():
    with pytest.raises(GpusimError, match="pass a dict"):
        ReplayBuffer(2, 4, torch.zeros(2, 3), (1,))
    with pytest.raises(GpusimError, match="pass a dict"):
        new_buffer().add_bulk(torch.zeros(1, 2, 3), torch.zeros(1, 2, 1))
