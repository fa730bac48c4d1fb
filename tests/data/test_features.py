"""Feature vectors and their labels, as users hold them."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_weights
from hypothesis import given, settings
from hypothesis import strategies as st

import pyvil
from pyvil.data.indexing import arrays
from pyvil.data.splits import split_sources

X = np.random.default_rng(0).normal(size=(36, 8)).astype(np.float32)
Y, D = np.arange(36) % 3, np.repeat(["a", "b", "c"], 12)
FRAME = pd.DataFrame(X, columns=[f"f{i}" for i in range(8)])


def assert_whole(data):
    assert np.array_equal([example.content() for example in data.examples], X)
    assert data.table["label"].tolist() == [str(label) for label in Y]
    assert data.table["domain"].tolist() == list(D)


@pytest.mark.parametrize(
    "labels",
    [
        Y[:, None],
        np.eye(3)[Y],
        torch.eye(3)[Y],
        pd.DataFrame({"y": Y}),
        pd.get_dummies(Y)[[2, 0, 1]],
    ],
)
def test_labels_as_a_column_or_one_hot(labels):
    assert_whole(pyvil.load_data(FRAME, labels=labels, domains=pd.DataFrame(D)))
    assert_whole(pyvil.load_data({d: (FRAME[d == D], labels[d == D]) for d in "abc"}))


def test_tables_and_archives_are_data(tmp_path, cli):
    np.savez(tmp_path / "a.npz", X=X, y=Y[:, None], domains=D.astype(bytes))
    FRAME.assign(Label=Y, Domain=D).to_parquet(tmp_path / "wide.parquet")
    nested = pd.DataFrame({"path": "gone.png", "embedding": list(X), "label": Y, "domain": D})
    nested.to_parquet(tmp_path / "nested.parquet")
    for file in tmp_path.iterdir():
        assert_whole(pyvil.load_data(file))
        assert "Problems: none" in cli("data", file).out
    with pytest.warns(pyvil.PyvilWarning, match="not taken as features: patient_id, note"):
        assert_whole(pyvil.load_data(FRAME.assign(label=Y, domain=D, patient_id=Y, note="x")))


def spoilt(value):
    features = X.astype(float)
    features[7, 2] = value
    return features


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (FRAME[:-1], Y, "35 inputs, 36 labels"),
        (spoilt(np.nan), Y, r"row a\[7\]: feature 2 is nan"),
        (pd.DataFrame(spoilt(np.inf)), Y, r"row a\[7\]: feature 2 is inf"),
        (spoilt(1e300), Y, r"row a\[7\]: feature 2"),
        ([*X[:-1], X[0, :5]], Y, r"row c\[35\] has 5"),
        (FRAME.assign(name="x"), Y, "are not: name"),
        (X, np.eye(3)[Y] + np.eye(3)[Y[::-1]], "row 0: .* nor one-hot"),
        (X, np.where(np.arange(36) == 4, np.nan, Y), "row 4 has no label"),
        (X, [*Y[:-1], 0.0], "'0' and '0.0'"),
        (FRAME, pd.Series(Y)[::-1], "different orders"),
    ],
)
def test_faulty_features_are_refused_with_the_row(features, labels, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        pyvil.load_data(features, labels=labels, domains=D)


def test_a_faulty_file_is_named_with_the_cause(tmp_path, monkeypatch):
    def refused(name, cause):
        with pytest.raises(pyvil.PyvilError, match=f"{name}.*{cause}"):
            pyvil.load_data(tmp_path / name)

    np.savez(tmp_path / "a.npz", features=X, labels=Y)
    refused("a.npz", "no array domains")
    np.savez(tmp_path / "a.npz", features=X, labels=Y, domains=D.astype(object))
    refused("a.npz", "Python objects")
    FRAME.assign(label=Y).to_parquet(tmp_path / "a.parquet")
    refused("a.parquet", "no column domain")
    monkeypatch.setattr(arrays, "MAX_TABLE_BYTES", 1000)
    refused("a.npz", "over the limit")
    refused("a.parquet", "over the limit")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    refused("a.parquet", r"\[tables\] extra")


def in_order(order, groups=None):
    groups = None if groups is None else groups[order]
    return pyvil.load_data(X[order], labels=Y[order], domains=D[order], groups=groups)


@settings(max_examples=10)
@given(st.permutations(range(36)), st.sampled_from([None, np.arange(36) % 17]))
def test_the_order_of_rows_does_not_change_the_split(order, groups):
    def split(data):
        parts = split_sources(data, 0.3, 0)
        return [[(row.example.digest, *row[2:]) for row in part.rows] for part in parts]

    assert split(in_order(order, groups)) == split(in_order(np.arange(36), groups))


@pytest.mark.filterwarnings("ignore:.*which is chance")
def test_the_order_of_rows_does_not_change_the_model():
    orders = [np.arange(36), np.random.default_rng(0).permutation(36)]
    assert_same_weights(
        *(pyvil.train(in_order(o), "vil", "c", steps=5, batch_size=12) for o in orders)
    )


@pytest.mark.filterwarnings("ignore:.*(which is chance|unlike every source)")
def test_a_tables_features_are_found_by_name(tmp_path):
    def train(frames):
        data = {d: (frame[d == D], Y[d == D]) for d, frame in zip("abc", frames)}
        return pyvil.train(data, "erm", steps=2, temperature="none")

    turned = FRAME.iloc[:, ::-1]
    run = pyvil.load(train([FRAME, turned, FRAME]).save(tmp_path))
    assert_same_weights(run, train([FRAME] * 3))
    expected = run.predict(X).probs
    for table in (turned, turned.assign(age=Y), pd.DataFrame(X)):
        assert torch.equal(run.predict(table).probs, expected)
    torch.testing.assert_close(run.predict(turned.iloc[0]).probs, expected[:1])
    with pytest.raises(pyvil.PyvilError, match=r"lacks these features.*: f3"):
        run.predict(FRAME.rename(columns={"f3": "age"}))
    with pytest.raises(pyvil.PyvilError, match="two columns called 'f0'"):
        run.predict(FRAME[["f0", *FRAME]])
