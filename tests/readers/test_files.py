"""Arrays with named axes, and problems in NumPy and MATLAB files."""

import itertools
import runpy
import struct
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = "state", "action", "next_state"
ORDERS = list(itertools.permutations(range(3)))

RANDOM = np.random.default_rng(0)
MODEL, IDEAL_MODEL = RANDOM.dirichlet(np.ones(3), (2, 3, 2))
RULE, LOSS = RANDOM.dirichlet(np.ones(2), 3), RANDOM.normal(size=(3, 2, 3))
SQUARE, SQUARE_LOSS = RANDOM.dirichlet(np.ones(3), (3, 3)), RANDOM.normal(size=(3, 3))


@pytest.fixture
def read(tmp_path):
    """Saves variables in a file and reads it."""

    def save_and_read(suffix, variables, **options):
        path = tmp_path / f"problem{suffix}"
        if suffix == ".mat":
            scipy.io.savemat(path, variables)
        else:
            np.savez(path, **variables)
        return dfpd.read_problem(path, **options)

    return save_and_read


def cells(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def by_action(table, kind=np.asarray):
    return cells([kind(table[:, action]) for action in range(table.shape[1])])


def dense(model):
    return (np.eye(3)[model.successors] * np.asarray(model.probabilities)[..., None]).sum(2)


@pytest.mark.parametrize("order", ORDERS)
def test_named_axes_are_put_in_order(order):
    names = [NAMES[axis] for axis in order]
    assert_array_equal(dfpd.from_axes(SQUARE.transpose(order), names), SQUARE)
    history = np.stack([MODEL.transpose(order), IDEAL_MODEL.transpose(order)], axis=-1)
    assert_array_equal(
        dfpd.from_axes(history, ", ".join([*names, "Time"])).values, [MODEL, IDEAL_MODEL]
    )


def test_named_axes_are_differentiated():
    slope = jax.grad(lambda table: (dfpd.from_axes(table, "action state") * RULE).sum())(RULE.T)
    assert_array_equal(slope, RULE.T)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ("state action next", "No axis is called 'next'. The nearest are 'next_state'"),
        ("state action state", "each axis once"),
        ("state action", "cannot have the axes"),
        ("action state next_state", "must have one size"),
    ],
)
def test_names_that_do_not_fit_are_refused(axes, message):
    with pytest.raises(ValueError, match=message):
        dfpd.from_axes(MODEL, axes)


def test_the_forest_has_its_published_values():
    forest = dfpd.read_problem(EXAMPLES / "forest.npz")
    plan = dfpd.solve(forest.true_model, forest.ideal, gamma=0.9)
    assert_allclose(-plan.value, [26.244, 29.484, 33.484])
    assert (forest.state_names, forest.steps) == (("young", "grown", "old"), 100)


@pytest.mark.parametrize("name", ["forest.npz", "machine.mat"])
def test_the_examples_are_what_their_script_writes(name, tmp_path):
    runpy.run_path(EXAMPLES / "write_problems.py")[f"write_{name[:-4]}"](tmp_path / name)
    shipped, written = (dfpd.read_problem(folder / name) for folder in (EXAMPLES, tmp_path))
    jax.tree.map(assert_array_equal, shipped, written)


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
@pytest.mark.parametrize("order", ORDERS)
def test_the_only_possible_axis_order_is_found(read, suffix, order):
    tables = {"M": MODEL, "Mi": IDEAL_MODEL, "REWARD": -LOSS, "design_model": IDEAL_MODEL}
    problem = read(
        suffix, {name: x.transpose(order) for name, x in tables.items()} | {"ri": RULE.T}
    )
    assert_allclose([problem.true_model, problem.ideal.loss], [MODEL, LOSS])
    assert_allclose([problem.design_model, problem.ideal.model], [IDEAL_MODEL] * 2)
    assert_allclose(problem.ideal.rule, RULE)


def test_a_model_that_looks_right_either_way_needs_its_axes_named(read):
    mixing = np.stack([0.8 * np.eye(3) + 0.2 * np.roll(np.eye(3), 1, 1), np.eye(3)], axis=1)
    file = {"m": mixing.T, "ri": RULE.T}
    with pytest.raises(ValueError, match="'state action next_state' or 'next_state action state'"):
        read(".mat", file)
    assert_allclose(read(".mat", file | {"axes": "next_state action state"}).true_model, mixing)
    overridden = read(".mat", file | {"axes": " ".join(NAMES)}, axes=NAMES[::-1])
    assert_allclose(overridden.true_model, mixing)


def test_as_many_actions_as_states_need_their_axes_named(read):
    file = {"P": SQUARE.transpose(1, 0, 2), "R": -SQUARE_LOSS}
    with pytest.raises(ValueError, match="axis order is ambiguous: it could be"):
        read(".npz", file)
    with pytest.raises(ValueError, match=r"reward is square.*next_state; state action'"):
        read(".npz", file, axes="action state next_state")
    problem = read(".npz", file, axes="action state next_state; state action")
    assert_allclose(problem.true_model, SQUARE)
    assert_allclose(problem.ideal.loss, SQUARE_LOSS)
    toolbox = read(".mat", {"P": by_action(SQUARE), "R": -SQUARE_LOSS})
    assert_allclose(toolbox.true_model, SQUARE)
    assert_allclose(toolbox.ideal.loss, SQUARE_LOSS)


@pytest.mark.parametrize(
    "reward",
    [
        -(MODEL * LOSS).sum(-1),
        scipy.sparse.csc_array(-(MODEL * LOSS).sum(-1)),
        -LOSS.transpose(0, 2, 1),
        by_action(-LOSS),
        by_action(-LOSS, scipy.sparse.csc_array),
    ],
)
def test_a_cell_array_of_sparse_matrices_stays_sparse(read, reward):
    problem = read(".mat", {"P": by_action(MODEL, scipy.sparse.csc_array), "R": reward})
    assert_allclose(dense(problem.true_model), MODEL)
    assert_allclose(problem.ideal.loss, (MODEL * LOSS).sum(-1))


def test_one_large_sparse_matrix_is_refused_without_being_made_dense(read):
    with pytest.raises(ValueError, match="one sparse matrix of shape"):
        read(".mat", {"P": scipy.sparse.eye_array(10**6).tocsc(), "R": np.ones((2, 2))})


def test_sparse_matrices_whose_columns_sum_to_one_are_transposed(read):
    problem = read(".mat", {"P": by_action(MODEL.T, scipy.sparse.csc_array), "cost": RULE})
    assert_allclose(dense(problem.true_model), MODEL)


@pytest.mark.parametrize(("suffix", "origin"), [(".npz", 0), (".mat", 1)])
def test_each_format_numbers_its_states_in_its_own_way(read, suffix, origin):
    successors = np.broadcast_to([2, 1, 0], MODEL.shape) + origin
    file = {"successors": successors, "probabilities": MODEL[..., ::-1], "loss": RULE}
    problem = read(suffix, file | {"start": 1.0 + origin, "terminal_states": 2 + origin})
    assert_allclose(dense(problem.true_model)[:2], MODEL[:2])
    assert_array_equal(problem.start, [0, 1, 0])
    assert problem.ideal.terminal_states == (2,)


@pytest.mark.parametrize("names", [cells(["low", "mid", "très"]), ["low ", "mid ", "très"]])
@pytest.mark.parametrize("terminal", ["très", cells(["très"]), [False, False, True], cells([3])])
@pytest.mark.parametrize("start", ["mid", [[0], [1], [0]]])
def test_labels_and_the_ways_to_give_a_state(read, names, terminal, start):
    file = {"state_names": names, "action_names": [5, 7.5], "terminal_states": terminal}
    problem = read(".mat", file | {"m": MODEL, "loss": RULE, "start": start, "Horizon": 30.0})
    assert (problem.state_names, problem.action_names) == (("low", "mid", "très"), ("5", "7.5"))
    assert (problem.ideal.terminal_states, problem.steps) == ((2,), 30)
    assert_array_equal(problem.start, [0, 1, 0])


def test_whole_rewards_are_negated_without_wrapping_round(read):
    file = {"P": MODEL, "R": np.full((3, 2), 200, np.uint8), "final_loss": [[1], [2], [3]]}
    ideal = read(".mat", file | {"arrival_loss": [4, 5, np.inf], "terminal_states": []}).ideal
    assert_array_equal(ideal.loss, np.full((3, 2), -200))
    assert_array_equal([ideal.final_loss, ideal.arrival_loss], [[1, 2, 3], [4, 5, np.inf]])


def test_an_axis_for_time_makes_the_model_vary(read):
    history = np.array([MODEL, IDEAL_MODEL, MODEL, MODEL, MODEL])
    problem = read(".mat", {"m": history.T, "loss": LOSS.T}, axes="next_state action state time")
    assert_allclose(problem.true_model.values, history)
    assert_allclose(problem.ideal.loss, LOSS)
    assert problem.steps == 5


def test_unknown_variables_are_named_and_the_papers_rule_is_no_reward(read):
    with pytest.warns(UserWarning, match="ignored r, terminal_state\\."):
        problem = read(".mat", {"m": MODEL, "ri": RULE, "r": RULE, "terminal_state": 3})
    assert problem.ideal.loss is None


BAD_ROW = np.where(np.arange(6).reshape(3, 2, 1) == 3, [0.45, 0.9, 0.45], MODEL)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"P": None, "Q": MODEL}, "No variable is called model, m or P. The file holds: R, Q"),
        ({"p": 0.1}, "Both P and p give the model"),
        ({"R": None}, "states no aims"),
        ({"loss": RULE}, "both a loss and a reward"),
        ({"successors": MODEL}, "either model, or both"),
        ({"P": BAD_ROW.T}, "'next_state action state', its row at state 1, action 1 sums to 1.8"),
        ({"P": BAD_ROW, "axes": " ".join(NAMES)}, "state 1, action 1 sums to 1.8.* count from 0"),
        ({"P": MODEL[:, 0]}, "needs two axes for states and one for actions"),
        ({"P": cells([np.eye(3), np.eye(2)])}, "one square matrix for each action"),
        ({"P": "text"}, "must hold real numbers"),
        ({"R": [1, 2]}, r"reward has shape \(1, 2\)"),
        ({"action_names": cells(["a"])}, "has 2 actions"),
        ({"R": LOSS.transpose(1, 0, 2)}, "reward has shape .* not 'state action next_state'"),
        ({"R": SQUARE}, "reward is for 3 states and 3 actions"),
        ({"axes": "state action"}, "must put state, action and next_state"),
        ({"start": 0}, "start is .* numbers from 1 to 3"),
        ({"start": 1.5}, "start must hold whole numbers"),
        ({"terminal_states": [0, 0, 1]}, "terminal_states is .* numbers from 1 to 3"),
        ({"terminal_states": [True]}, "logical mask of all the states"),
        ({"state_names": cells(["a", "b"])}, "has 3 states"),
        ({"state_names": cells(["low", "mid", "high"]), "start": "hihg"}, "nearest are 'high'"),
        ({"state_names": cells(["a", 2, "c"])}, "each hold one name, or each one number"),
        ({"R": 1j * RULE}, "complex numbers"),
        (
            {"P": None, "successors": np.ones((3, 2, 3)), "probabilities": MODEL, "R": None}
            | {"loss": LOSS},
            r"loss has shape \(3, 2, 3\).* cannot be 'state action'",
        ),
        ({"steps": [1, 2]}, "steps must be a positive whole number"),
    ],
)
def test_a_bad_variable_is_named_with_its_file(read, changes, message):
    file = {name: x for name, x in ({"P": MODEL, "R": RULE} | changes).items() if x is not None}
    with pytest.raises(ValueError, match=rf"problem\.mat: .*{message}"):
        read(".mat", file)


def test_nothing_is_unpickled(read):
    with pytest.raises(ValueError, match=r"state_names must be .* nothing is unpickled"):
        read(".npz", {"P": MODEL, "R": RULE, "state_names": cells(["a", "b", "c"])})


def test_a_matlab_object_is_ignored_or_refused_with_a_remedy(tmp_path):
    """SciPy cannot write one. It is a matrix (14) of the opaque class (17), with three names."""

    def element(kind, data):
        return struct.pack("=II", kind, len(data)) + data + bytes(-len(data) % 8)

    def read(*variables):
        content = (EXAMPLES / "machine.mat").read_bytes()
        for variable in variables:
            names = b"".join(element(1, name) for name in (variable, b"MCOS", b"string"))
            content += element(14, element(6, struct.pack("=II", 17, 0)) + names + element(14, b""))
        (tmp_path / "text.mat").write_bytes(content)
        return dfpd.read_problem(tmp_path / "text.mat")

    with pytest.warns(UserWarning, match="ignored note, title"):
        assert read(b"note", b"title").size == (4, 3)
    with pytest.raises(ValueError, match=r"terminal_states is .* string array.*cellstr"):
        read(b"terminal_states", b"title")


def test_version_7_3_is_refused_with_a_remedy(tmp_path):
    path = tmp_path / "new.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["m"] = MODEL
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    with pytest.raises(ValueError, match=r"v7\.3 format is not supported.*'-v7'"):
        dfpd.read_problem(path)


@pytest.mark.parametrize("name", ["forest.npz", "machine.mat"])
@pytest.mark.parametrize("kept", [0, 20, 300])
def test_a_file_that_is_cut_short_is_refused(name, kept, tmp_path):
    (tmp_path / name).write_bytes((EXAMPLES / name).read_bytes()[:kept])
    with pytest.raises(ValueError, match="not a whole"):
        dfpd.read_problem(tmp_path / name)


def test_another_kind_of_file_is_refused():
    with pytest.raises(ValueError, match=r"must end in \.npz or \.mat"):
        dfpd.read_problem(EXAMPLES / "write_problems.py")


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_unrelated_variables_may_hold_anything(read, suffix):
    junk = {"poles": 1j * RULE, "notes": {"a": 1}, "grid": np.array([[1, "a"], [2, "b"]], object)}
    with pytest.warns(UserWarning, match="ignored poles, notes, grid"):
        assert_allclose(read(suffix, junk | {"P": MODEL, "loss": RULE}).true_model, MODEL)


def test_a_path_may_start_at_home(monkeypatch):
    monkeypatch.setenv("HOME", str(EXAMPLES))
    assert dfpd.read_problem("~/forest.npz").size == (3, 2)


CHAIN = MODEL[:, 0]


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
@pytest.mark.parametrize("chain", [CHAIN, 0.7 * np.eye(3) + 0.1], ids=["skew", "symmetric"])
def test_a_model_with_one_action(read, suffix, chain):
    for model in (chain, chain.T, chain[:, None], chain[None]):
        for loss in (RULE[:, 0], RULE[:, :1], RULE.T[:1]):
            problem = read(suffix, {"P": model, "loss": loss, "ri": np.ones(3)})
            assert_allclose(problem.true_model, chain[:, None])
            assert_allclose(problem.ideal.loss, RULE[:, :1])


def test_one_action_with_other_tables_by_transition(read):
    problem = read(".mat", {"m": CHAIN.T, "mi": IDEAL_MODEL[:, 0].T, "loss": LOSS[:, 0].T})
    assert_allclose([problem.ideal.model, problem.ideal.loss], [IDEAL_MODEL[:, :1], LOSS[:, :1]])
    problem = read(".mat", {"P": scipy.sparse.csc_array(CHAIN), "loss": LOSS[:, 0]})
    assert_allclose(dense(problem.true_model), MODEL[:, :1])
    assert_allclose(problem.ideal.loss, (MODEL * LOSS).sum(-1)[:, :1])
    file = {"P": MODEL.transpose(0, 2, 1), "loss": RULE[:, 0]}
    problem = read(".mat", file, axes="state next_state time action")
    assert_allclose(problem.true_model.values, MODEL.transpose(1, 0, 2)[:, :, None])
    with pytest.raises(ValueError, match="ambiguous"):
        read(".mat", {"P": np.eye(3), "loss": LOSS[:, 0]})


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
def test_a_reward_by_state_is_earned_in_that_state_even_if_it_is_the_last(read, suffix, shape):
    reward = np.array([-1.0, -2, 10])
    file = {"P": MODEL, "R": reward.reshape(shape)}
    assert_array_equal(read(suffix, file).ideal.loss, -np.c_[reward, reward])
    problem = read(suffix, file | {"terminal_states": [False, False, True]})
    value = reward.copy()
    for _ in range(500):
        value[:2] = reward[:2] + (MODEL[:2] @ value).max(1)
    assert_allclose(-dfpd.solve(problem.true_model, problem.ideal).value[:2], value[:2])


def test_named_axes_give_a_copy():
    assert not np.shares_memory(dfpd.from_axes(MODEL, NAMES), MODEL)


@pytest.mark.parametrize("discount", [0.99, 0.9])
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csc_array])
def test_a_discount_in_the_model_is_refused(read, discount, kind):
    with pytest.raises(ValueError, match="gamma"):
        read(".mat", {"P": by_action(discount * MODEL, kind), "R": RULE})
    assert read(".mat", {"P": by_action(np.full((3, 2, 3), 0.33), kind), "R": RULE}).size == (3, 2)
