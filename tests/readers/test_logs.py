from pathlib import Path

import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd

PUMP = Path(__file__).parents[2] / "examples" / "pump.csv"
PLAIN = "state,action,next_state\nNA,01,None\nNone,1,žlutá\nžlutá,01,NA\nNA,1,NA\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return dfpd.read_log(path, **options)

    return read


def quoted(text, separator):
    lines = (separator.join(f'"{cell}"' for cell in line.split(",")) for line in text.split())
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        "\n" + PLAIN.replace("\n", "\n\n,,\n  \n"),
        PLAIN.replace(",", " , ").replace("\n", "\xa0\n "),
        PLAIN.replace("\n", ",,\n"),
        quoted(PLAIN, " ; "),
        'State, action; and "more\n\n' + PLAIN,
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace("state,action,next_state", "STATE,Action,Next State"),
        PLAIN.replace("NA,1", "\ufeffState,action,next_state\nNA,1"),
        "".join(f"a,b;{line.replace(',', ';')};\n" for line in PLAIN.split()),
    ],
)
def test_a_log_reads_the_same_however_it_is_saved(read, text):
    log = read(text)
    assert (log.states, log.actions) == (("NA", "None", "žlutá"), ("01", "1"))
    assert log.transitions.tolist() == [[0, 0, 1], [1, 1, 2], [2, 0, 0], [0, 1, 0]]
    assert log.visits.loc["None"].tolist() == [0, 1]
    assert log.unseen == [("None", "01"), ("žlutá", "1")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no header"),
        ("state,action,next_state\n", "no transition"),
        (
            "Pump 7\nstate;act;next_state\na;b;c",
            "Line 2 .* no column 'action', only 'state', 'act'",
        ),
        ("state,action,nxt\na,b,c", "no column 'next_state'.*next_state=None"),
        ("state,action,next_state,State\na,b,c,d", "ambiguous: columns 1 and 4"),
        (PLAIN + "\na, ,b", "Line 7 .* has no action"),
        (PLAIN + "a,b", "Line 6 .* has no next_state"),
        (PLAIN + "a,1,5,b", "Line 6 .* has 4 cells, but the header has 3"),
        (PLAIN + "a;b;c", "Line 6 .* has no next_state"),
        ("state,action,next_state,note\na,b,fine", "Line 2 .* has 3 cells"),
        ('state,action,next_state,note\na,b,c,"oh\na,b,c,d', "Line 2 .* Check its quotes"),
        ('state,action,next_state,note\na,b,c,"two\nlines"\n,b,c,d', "Line 4 .* has no state"),
        ("episode,state,action,next_state\n1,a,b,c\n,c,b,a", "Line 3 .* has no episode"),
        ("state,action,next_state\n0,1,1\n1,NA,0", "Line 3 .* has no action"),
        ("episode,state,action,next_state\n1,a,b,c\nNaN,c,b,a", "Line 3 .* has no episode"),
        (PLAIN.encode("cp1250"), "Save it as CSV in UTF-8"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_the_fault(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_other_column_names_and_encodings(read):
    text = PLAIN.replace("state,action,next_state", "to,do,from").encode("cp1250")
    log = read(text, state="From", action="do", next_state="to", encoding="cp1250")
    assert log.states == ("None", "NA", "žlutá")
    assert log.transitions[0].tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="no column 'run'"):
        read(PLAIN, episode="run")
    with pytest.raises(ValueError, match="given twice"):
        read(PLAIN, next_state="state")


def test_labels_keep_a_given_or_a_categorical_order():
    frame = pandas.DataFrame(
        {"state": ["mid", "low"], "action": "go", "next_state": ["low", "mid"]}
    )
    order = ("low", "mid", "high")
    categorical = frame.astype({"state": pandas.CategoricalDtype(order)})
    for log in (dfpd.read_log(frame, states=order), dfpd.read_log(categorical)):
        assert log.states == order
        assert log.transitions.tolist() == [[1, 0, 0], [0, 0, 1]]
    with pytest.raises(ValueError, match="Row 0 of the data frame has the state 'low'"):
        dfpd.read_log(frame, states=["mid", "high"])
    with pytest.raises(ValueError, match="states must list different names"):
        dfpd.read_log(frame, states={"low", "mid"})


def test_a_shifted_column_of_numbers_names_the_same_states():
    frame = pandas.DataFrame({"state": [7, 3, 7], "action": 0})
    frame["next_state"] = frame.state.shift(-1)
    assert dfpd.read_log(frame.dropna()).states == ("3", "7")
    with pytest.raises(ValueError, match="Row 2 of the data frame has no next_state"):
        dfpd.read_log(frame)


@pytest.mark.parametrize(
    ("one", "other"), [("Good", "good"), ("1", "1.0"), ("a", "a."), ("é", "e\u0301")]
)
def test_labels_that_look_alike_stay_apart_with_a_warning(read, one, other):
    with pytest.warns(UserWarning, match="count as different states"):
        assert read(f"state,action,next_state\n{one},go,{other}").states == (one, other)


def test_no_transition_crosses_from_one_episode_to_the_next(read):
    text = "Episode,state,action\n1,a,x\n1,b,y\n1,end,\n2,b,x\n2,end,\n3,b,y\n3,a,x\n4,a,x\n"
    frame = pandas.DataFrame([line.split(",") for line in text.split()[1:]])
    indexed = frame.set_axis(["episode", "state", "action"], axis=1).set_index("episode")
    for log in (read(text, next_state=None), dfpd.read_log(indexed, next_state=None)):
        assert log.transitions.tolist() == [[0, 0, 1], [1, 1, 2], [1, 0, 2], [1, 1, 0]]
        assert_allclose(log.start, [1 / 3, 2 / 3, 0])
        assert log.never_left == ("end",)
    with pytest.raises(ValueError, match=r"Line 10 .* resumes an earlier episode"):
        read(text + "1,a,x", next_state=None)
    with pytest.raises(ValueError, match=r"Line 3 .* has no action"):
        read(text.replace("1,b,y", "1,b,"), next_state=None)


def test_episodes_start_where_their_label_is_new_or_else_where_the_chain_breaks(read):
    text = "state,action,next_state,run\na,x,b,p\nc,x,a,q\nb,x,c,p\nc,x,b,r"
    assert_allclose(read(text, episode="run").start, np.array([1, 0, 2]) / 3)
    assert read(text).opens.tolist() == [True, True, True, False]


def test_whole_numbers_in_a_log_are_their_own_order():
    frame = pandas.DataFrame(
        {"state": [2, 0, 1, 2], "action": [1, 0, 1, 0], "next_state": [0, 1, 2, 2]}
    )
    log = dfpd.read_log(frame)
    assert [int(x) for x in log.states] == [0, 1, 2]
    assert [int(x) for x in log.actions] == [0, 1]


WRITINGS = {
    "integers": lambda x: x,
    "floats": lambda x: x.astype(float),
    "a shifted column": lambda x: x.astype({"next_state": float}),
    "text": lambda x: x.astype(str),
    "categories": lambda x: x.astype("category"),
    "categories of text": lambda x: x.astype(str).astype("category"),
    "savetxt": lambda x: x.map("{:.18e}".format),
}


@pytest.mark.parametrize("writing", WRITINGS.values(), ids=WRITINGS)
def test_numbers_are_ordered_by_size_however_they_are_written(read, writing):
    rng = np.random.default_rng(0)
    for _ in range(5):
        codes = np.sort(rng.choice(np.arange(-12, 120), 7, replace=False))
        rows = rng.integers([6, 3, 7], size=(80, 3))
        rows[:, 0] += 1  # One state is only ever arrived in.
        frame = writing(pandas.DataFrame(codes[rows], columns=["state", "action", "next_state"]))
        for log in (
            dfpd.read_log(frame),
            read(frame.to_csv()),
            read(frame.to_csv(), states=codes, actions=codes[:3]),
        ):
            assert log.states == tuple(map(str, codes))
            assert log.actions == log.states[:3]
            assert (log.transitions == rows).all()


def test_fractions_and_truths_are_numbers_too_and_words_follow_them(read):
    log = read("state,action,next_state\n10,TRUE,end\n0.5,FALSE,10\n-2,TRUE,09")
    assert (log.states, log.actions) == (("-2", "0.5", "09", "10", "end"), ("FALSE", "TRUE"))
    chosen = pandas.Categorical([0, 2, 1], categories=[2, 0, 1])
    frame = pandas.DataFrame({"state": chosen, "action": "go"})
    assert dfpd.read_log(frame, next_state=None).states == ("2", "0", "1")


@pytest.mark.parametrize("missing", ["NA", "NaN", "<NA>", "#N/A", "None", "-", "-1", "END"])
def test_missing_last_action_as_r_writes_it(read, missing):
    rows = ["episode,state,action", "1,a,go", "1,b,stay", "1,a,NA", "2,b,go", "2,a,go", "2,b,NA"]
    text = "\n".join(rows).replace("NA", missing)
    frame = pandas.DataFrame([x.split(",") for x in text.split()[1:]], columns=rows[0].split(","))
    for log in (
        read(text, next_state=None),
        read(text, next_state=None, actions=["go", "stay"]),
        dfpd.read_log(frame.astype("category"), next_state=None),
    ):
        assert log.actions == ("go", "stay")
        assert log.transitions.tolist() == [[0, 0, 1], [1, 1, 0], [1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("missing", ["NA", "nan", ""])
def test_a_missing_next_state_closes_an_episode_or_is_refused(read, missing):
    text = f"state,action,next_state\na,go,b\nb,{missing},{missing}\na,go,a\na,go,b"
    log = read(text)
    assert (log.states, log.actions) == (("a", "b"), ("go",))
    assert log.opens.tolist() == [True, True, False]
    with pytest.raises(ValueError, match=r"Line 6 .* has no next_state"):
        read(f"{text}\nb,go,{missing}")
    assert len(read("state,action,next_state\na,go,NA", states=["a", "NA"]).transitions) == 1


def walks(seed, episodes):
    """Random walks with every column that can show their order."""
    rng = np.random.default_rng(seed)
    states = rng.integers(4, size=(episodes, 25))
    frame = pandas.DataFrame(
        {
            "episode": np.arange(episodes).repeat(24) + 8,
            "state": states[:, :-1].ravel(),
            "action": rng.choice(["go", "stay"], 24 * episodes),
            "next_state": states[:, 1:].ravel(),
            "Step": np.tile(np.arange(24), episodes),
            "timestamp": pandas.date_range("2023-12-20", periods=24 * episodes, freq="7h"),
        }
    )
    frame["date"] = frame.timestamp.dt.strftime("%d/%m/%Y")
    return frame


@pytest.mark.parametrize(
    "columns",
    [
        "next_state",
        "next_state episode",
        "next_state episode Step timestamp",
        "episode",
        "Step",
        "episode Step",
        "timestamp",
        "date",
    ],
)
def test_a_reversed_log_is_refused_or_reversed_on_request(read, columns):
    options = {} if "next_state" in columns else {"next_state": None}
    for seed in range(5):
        frame = walks(seed, episodes=3)[["state", "action", *columns.split()]]
        for reader in (dfpd.read_log, lambda x, **given: read(x.to_csv(index=False), **given)):
            clean = reader(frame, **options)
            with pytest.raises(ValueError, match="newest rows first"):
                reader(frame[::-1], **options)
            mended = reader(frame[::-1], newest_first=True, **options)
            assert (mended.states, mended.actions) == (clean.states, clean.actions)
            assert (mended.transitions == clean.transitions).all()
            assert (mended.opens == clean.opens).all()
            assert reader(frame[::-1], newest_first=False, **options).size == clean.size


def test_other_signs_of_reversal_are_named(read):
    frame = walks(0, episodes=4)
    with pytest.raises(ValueError, match="start ever earlier in the column 'timestamp'"):
        dfpd.read_log(frame.sort_values(["episode", "Step"], ascending=[False, True]))
    with pytest.raises(ValueError, match="the row above"):
        dfpd.read_log(frame.sort_values(["Step", "episode"])[::-1])
    with pytest.raises(ValueError, match="'time' runs backwards"):
        dfpd.read_log(
            frame[["state", "action"]].set_axis(frame.timestamp.values)[::-1], next_state=None
        )
    with pytest.raises(ValueError, match="lack their first action"):
        read("episode,state,action\nx,b,NA\nx,a,go\ny,a,NA\ny,b,go", next_state=None)


def test_logs_that_are_not_reversed_are_not_taken_for_it():
    for seed in range(30):
        frame = walks(seed, episodes=3)
        shuffled = frame.sample(frac=1, random_state=seed)
        countdown = frame.assign(Step=-frame.Step, episode=-frame.episode)
        interleaved = frame.sort_values(["Step", "episode"])
        for rows in (shuffled[["state", "action", "next_state"]], countdown, interleaved):
            assert len(dfpd.read_log(rows).transitions) == len(frame)


def test_a_log_with_the_newest_row_first(tmp_path):
    pandas.read_csv(PUMP)[::-1].to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match="newest rows first"):
        dfpd.read_log(tmp_path / "log.csv")
    fit = dfpd.fit_log(dfpd.read_log(tmp_path / "log.csv", newest_first=True))
    assert fit.log_predictive == pytest.approx(dfpd.fit_log(dfpd.read_log(PUMP)).log_predictive)


def test_the_packaged_log_is_the_repositorys_and_is_found_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(PUMP.parent))
    assert PUMP.read_bytes() == dfpd.examples.logged.PUMP.read_bytes()
    assert (dfpd.examples.pump_log().transitions == dfpd.read_log("~/pump.csv").transitions).all()


@pytest.mark.parametrize("columns", ["next_state timestamp", "episode Step", "timestamp"])
def test_a_log_that_is_shuffled_or_sorted_by_state_is_refused(read, columns):
    options = {} if "next_state" in columns else {"next_state": None}
    for seed in range(5):
        frame = walks(seed, episodes=3)[["state", "action", *columns.split()]]
        first = ["episode"] * ("episode" in columns)
        for rows in (frame.sample(frac=1, random_state=seed), frame.sort_values("state")):
            rows = rows.sort_values(first, kind="stable")
            for reader in (dfpd.read_log, lambda x, **given: read(x.to_csv(index=False), **given)):
                with pytest.raises(ValueError, match=f"order of the column '{columns.split()[-1]}"):
                    reader(rows, **options)
            assert dfpd.read_log(rows, newest_first=False, **options).size == (4, 2)


@pytest.mark.parametrize("next_state", ["next_state", None])
def test_a_duration_or_a_clock_that_wraps_is_no_sign_of_shuffling(next_state):
    for seed in range(20):
        frame = walks(seed, episodes=3)
        waits = np.random.default_rng(seed).exponential(size=len(frame))
        frame = frame.assign(time=waits, hour=(frame.Step + 20) % 24, day=frame.Step % 7)
        assert dfpd.read_log(frame, next_state=next_state).opens.sum() == 3


def test_na_is_a_name_among_codes_and_among_numbers_only_if_it_is_listed(read):
    text = "state,action,next_state\n{0},go,NA\nNA,go,{0}"
    assert read(text.format("01")).states == ("01", "NA")
    with pytest.raises(ValueError, match=r"Line 3 .* only 'NA'.* list all the states in states="):
        read(text.format("1"))
    assert read(text.format("1"), states=[1, "NA"]).transitions.tolist() == [[0, 0, 1], [1, 0, 0]]
