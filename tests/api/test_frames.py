from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sparcel as sp
from sparcel.frames import as_arrays

COLUMNS = {"user": [2, 0, 1, 2, 1], "tags": [[1], [], [0, 2], [2], [1, 1]], "y": [1.0, 2.0, 0.5, 4.0, 3.0]}
ARRAYS = {"user": np.array(COLUMNS["user"]), "tags": sp.Ragged.from_lists(COLUMNS["tags"]), "y": np.array(COLUMNS["y"])}
FRAMES = {
    "pandas": lambda columns: pd.DataFrame(columns).rename(index=lambda k: 9 - k),
    "pandas, nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars, lazy": pl.LazyFrame,
    "arrow": lambda columns: pa.concat_tables([pa.table(columns)[:2], pa.table(columns)[2:]]),
    "arrow batch": pa.record_batch,
    "series": lambda columns: {name: pd.Series(column) for name, column in columns.items()},
}


def predict(p, batch):
    return p[batch["user"]] + sp.nn.bag(p, batch["tags"])


def trained(data):
    with sp.Trainer(lambda p, b: np.mean((predict(p, b) - b["y"]) ** 2), np.zeros(3), sp.optim.SGD(0.1)) as trainer:
        history = trainer.fit(data, batch_size=3, epochs=2, validation=data)
        losses = [*history.loss, *history.validation, trainer.step(data), *trainer.fit(lambda _: [data]).loss]
        return losses, trainer.predict(predict, data, batch_size=2)


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_trains_as_its_arrays_do(frame):
    np.testing.assert_equal(trained(FRAMES[frame](COLUMNS)), trained(ARRAYS))


@pytest.mark.parametrize("frame", [frame for frame in FRAMES if frame not in ("pandas", "series")])
def test_a_missing_id_is_refused_and_a_missing_float_is_nan(frame):
    with pytest.raises(sp.TraceError, match="'user' has 1 missing"):
        as_arrays(FRAMES[frame]({"user": [1, None, 2]}))
    np.testing.assert_array_equal(as_arrays(FRAMES[frame]({"x": [0.5, None, 2]}))["x"], [0.5, np.nan, 2])


@pytest.mark.parametrize("frame", FRAMES)
def test_text_is_refused_with_the_way_out(frame):
    with pytest.raises(sp.TraceError, match=r"'city'.*Vocabulary"):
        as_arrays(FRAMES[frame]({"n": [1, 2, 3], "city": ["a", "b", "c"]}))


@pytest.mark.parametrize("frame", [pa.table, pl.DataFrame])
def test_vectors_and_structs(frame):
    vectors = pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2))
    found = as_arrays(frame({"x": vectors, "s": pa.array([{"a": 1}, {"a": 2}, {"a": 3}])})[1:])
    assert (found["x"].tolist(), found["x"].dtype, found["s"]["a"].tolist()) == ([[3, 4], [5, 6]], "f4", [2, 3])


def test_decimals_and_categories_give_their_values():
    table = pa.table({"price": [Decimal("1.5")], "kind": pa.array([7]).dictionary_encode()})
    assert as_arrays(table) == {"price": 1.5, "kind": 7}
    assert as_arrays(pd.Series([7], dtype="category")) == 7
