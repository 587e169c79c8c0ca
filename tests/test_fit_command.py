"""`qsweep fit` on tables as people really write them."""

import json
from pathlib import Path

import pandas as pd
import pytest

ROWS = [(2.25, 0, ""), (2.5, 0, 4000), (3, 0, 1000), (4, 0, 250), (5, 0, 1000 / 9), (6, 0, 62.5)]
CLEAN = "alpha,seed,time\n" + "".join(f"{a},{s},{t}\n" for a, s, t in ROWS)
HEADER, *LINES = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def fit(command):
    def invoke(content, *flags, ok=True):
        Path("times.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        output = command("fit", "times.csv", "--format", "json", *flags, ok=ok)
        return json.loads(output) if ok else output

    return invoke


def test_a_known_law(fit):
    (record,) = fit(CLEAN)
    assert (record["status"], record["points"], record["d"]) == ("ok", 5, None)
    assert (record["alpha_c"], record["theta"]) == pytest.approx((2, 2))


FORMS = {
    "semicolons and decimal commas": GERMAN,
    "thousands with points": GERMAN.replace("4000", "4.000"),
    "thousands with spaces": GERMAN.replace("4000", "4\u202f000"),
    "thousands with commas": CLEAN.replace("4000", '"4,000"'),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned columns": "# " + CLEAN.replace(",\n", ",nan\n").replace(",", "   "),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": f"Durées à d=8\n{GERMAN}".encode("cp1252"),
    "title": f"My times, run 3\nsep=,\n\n{CLEAN}",
    "blank rows": CLEAN.replace("\n", "\n,,\n\n"),
    "header case and spaces": CLEAN.replace(HEADER, " Alpha , SEED,Time "),
    "index column": "\n".join([f",{HEADER}", *(f"{k},{line}" for k, line in enumerate(LINES))]),
    "r row names": "\n".join([HEADER, *(f'"{k}",{line}' for k, line in enumerate(LINES, 1))]),
    "row order": "\n".join([HEADER, *reversed(LINES)]),
    "repeated header": "\n".join([HEADER, *LINES[:2], HEADER, *LINES[2:]]),
    "NaN": CLEAN.replace(",\n", ",NaN\n"),
    "inf": CLEAN.replace(",\n", ",inf\n"),
    "exponents": CLEAN.replace("4000", "4.0E+03"),
    "parquet": pd.DataFrame(
        [(a, s, t or None) for a, s, t in ROWS], columns=HEADER.split(",")
    ).to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_result(fit, form):
    assert fit(FORMS[form]) == fit(CLEAN)


def test_n_and_d_groups_and_flags(fit):
    rows = [f"{d},1,{int(a * d)},{t}" for d in (4, 8) for a, _, t in ROWS]
    records = fit(
        "\n".join(["dim,m*,N,steps", *rows]), "--time-column", "steps", "--d-column", "dim"
    )
    assert [(r["d"], r["m_star"], r["alpha_paper"]) for r in records] == [
        (4, 1, 1.75),
        (8, 1, 1.875),
    ]
    assert [r["alpha_c"] for r in records] == pytest.approx([2, 2])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("alpha,steps\n3,1", "--time-column"),
        ("", "found nothing"),
        ("alpha,time\n", "no rows"),
        ("alpha,time,Time\n3,1,2", "two columns"),
        ("alpha,time\n3,1\n4,slow", "line 3: time is 'slow'"),
        ("alpha,time\n3,1\n,5", "line 3: alpha must be"),
        ("alpha,time\n3,-1", "line 2: time must be"),
        ("alpha,time\n2,5,100\n3,50", "line 2 has 3 cells"),
        ("n,d,time\n9,4.5,1", "d must be a positive whole number"),
        ("alpha;time\n3;1.234\n4;250", "line 2: '1.234' could have"),
        ("alpha;time\n2,5;1.5", "not a number with the decimal mark ','"),
        (b"PAR1 cut short", "times.csv"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_mistakes_are_named(fit, content, words):
    assert words in fit(content, ok=False)


def test_the_decimal_flag_settles_a_doubt(fit):
    table = "alpha;time\n3;14.400\n4;3.600\n5;1.600\n6;900"
    assert fit(table, "--decimal", ",")[0]["amplitude"] == pytest.approx(14400)


def test_too_little_gives_a_reason(fit):
    assert fit("\n".join([HEADER, *LINES[1:4]]))[0]["status"] == "too few points"
    (flat,) = fit("alpha,time\n" + "".join(f"5.{k},100\n" for k in range(5)))
    assert (flat["status"], flat["alpha_c"]) == ("no divergence", None)


def test_users_text_stays_text_in_csv_and_figures(command):
    labels = ["=1+1", r"$\frac{$"]
    rows = [f"{label},{line}" for label in labels for line in LINES]
    Path("t.csv").write_text("\n".join([f"method,{HEADER}", *rows]))
    output = command("fit", "t.csv", "--by", "method", "--format", "csv", "--plot", "p.pdf")
    assert ",'=1+1," in output
    assert Path("p.pdf").read_bytes().startswith(b"%PDF")
    assert "| =1+1" in command("fit", "t.csv", "--by", "method")
