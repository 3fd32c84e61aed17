import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd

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
    assert dfpd.read_log(frame.dropna()).states == ("7", "3")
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
