"""Random tables, written as pandas and spreadsheets write them, are read back whole or refused."""

import csv
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st

from qsweep import QsweepError
from qsweep.table_import.read_table import read_times

LABELS = ["1.1", "1.10", "01", "1", "NA", "null", "#2", "a b", "a,b", "a;b", 'a"b', "é", "€", "1e3"]
NOTES = ["", "fine", "#todo", 'a 5" disk', "one, two; three", "two\nlines", "a|b", "n/a"]
ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "alpha": st.sampled_from([1.125, 2.0, 2.25, 3.0, 12.5]),
            "time": st.sampled_from([np.nan, np.inf, 0.125, 1.234, 62.0, 4000.0, 16000.5, 1e17]),
            "seed": st.sampled_from([0, 1, 7, 2**40 + 1]),
            "label": st.sampled_from(LABELS),
            "note": st.sampled_from(NOTES),
        }
    ),
    min_size=1,
    max_size=8,
)
TEXT = st.fixed_dictionaries(
    {
        "sep": st.sampled_from(",;\t| "),
        "decimal": st.sampled_from(".,"),
        "na_rep": st.sampled_from(["", "NaN", "NA", "#N/A"]),
        "float_format": st.sampled_from([None, "%.3f", "%.9g", "%.8E"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    }
)


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("QSWEEP_TABLES", "300")), phases=[Phase.generate])
@given(
    rows=ROWS,
    columns=st.permutations(["alpha", "time", "seed", "label", "note"]),
    suffix=st.sampled_from(["csv", "csv", "csv", "csv.gz", "xlsx", "parquet"]),
    index=st.booleans(),
    text=TEXT,
)
def test_a_table_is_read_back_whole(rows, columns, suffix, index, text):
    frame = pd.DataFrame(rows)[columns]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"t.{suffix}")
        if suffix == "xlsx":
            frame.to_excel(path, index=index, na_rep=text["na_rep"])
        elif suffix == "parquet":
            frame.to_parquet(path, index=index)
        else:
            frame.to_csv(path, index=index, **text)
        try:
            table = read_times(path, names={}, by=["label"])
        except QsweepError as error:
            # The one refusal that such a table may get, and the flag that it names settles it.
            assert "--decimal" in str(error)
            event("asked for --decimal")
            table = read_times(path, names={}, by=["label"], decimal=text["decimal"])
    assert table["by label"].map(str).tolist() == frame["label"].tolist()
    assert table["seed"].tolist() == frame["seed"].tolist()
    assert np.array_equal(table[["alpha", "time"]], frame[["alpha", "time"]], equal_nan=True)
