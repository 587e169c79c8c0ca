"""`qsweep fit` on tables as people really write them."""

import json
from pathlib import Path

import pandas as pd
import pytest

ROWS = [(2.25, 0, ""), (2.5, 0, 4000), (3, 0, 1000), (4, 0, 250), (5, 0, 1000 / 9), (6, 0, 62.5)]
CLEAN = "alpha,seed,time\n" + "".join(f"{a},{s},{t}\n" for a, s, t in ROWS)
HEADER, *LINES = CLEAN.splitlines()
FRAME = pd.DataFrame([(a, s, t or None) for a, s, t in ROWS], columns=HEADER.split(","))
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
    "#N/A first": "time,alpha\n" + "".join(f"{t or '#N/A'},{a}\n" for a, _, t in ROWS),
    "comments": "# alpha, seed, time of run 3\n" + CLEAN.replace("\n3,", "\n# rerun\n#7,0,1\n3,"),
    "a label with #": "\n".join([f"run,{HEADER}", *(f"#{k},{x}" for k, x in enumerate(LINES))]),
    "a note of two lines": "\n".join([f"{HEADER},note", *(f'{x},"a, b\nc"' for x in LINES)]),
    "unused n and N": "\n".join([f"{HEADER},n,N", *(f"{line},1,2" for line in LINES)]),
    "spaces and an index": FRAME.to_csv(sep=" "),
    "printed by pandas": FRAME.to_string(float_format=str),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "exponents": CLEAN.replace("4000", "4.0E+03"),
    "parquet": FRAME.to_parquet(),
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
        (b"PK\x03\x04", "not a workbook that can be read"),
        (b"\x00\x01\x00\x00\x00\x00\x81", "is not text"),
        ("time,alpha\n9,3\n#REF!,4", "line 3: time is '#REF!'"),
        ("time,alpha\n9,3\n#N/A,#N/A", "line 3: alpha must be"),
        ('alpha,time,note\n3,9,a\n4,5,"oops\n5,2,b\n', "line 3 opens a quote that is never"),
        ('alpha,time,note\n3,9,"a\n4,5,b\n5,2,c"\n6,1,d', "line 2 opens a quote that runs on"),
        ('note,alpha,time\n"a,3,9\nb",4,5\nc,5,2', "line 2 opens a quote that runs on"),
        ('alpha,time,note\n3,9,"one\ntwo"\n4,slow,', "line 4: time is 'slow'"),
        ("alpha\ttime\n3\t16.000\n4\t4.000\n5\t1.000\n6\t250\n7\t62", "--decimal"),
        ("alpha,time\n3,16.000\n4,4.000\n5,250", "--decimal"),
        ("2.5,4000\nalpha,time\n3,1000", "line 1 looks like data"),
        ("run,alpha,time\na,3,9\n# b,4,5", "line 3: '# b' could start a comment or a row"),
        ("alpha  time  loss\n3      9     1\n4            1", "line 3 has 2 cells"),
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


def test_spreadsheet_errors_are_runs_that_never_recovered(fit):
    rows = "#N/A,2.1 #N/A,2.1 9000,2.1 16000,2.25 4000,2.5 1000,3 250,4 111,5".split()  # noqa: SIM905
    text = "\n".join(["time,alpha", *rows])
    assert fit(text) == fit(text.replace("#N/A", "NaN"))
    assert fit(text)[0]["alpha_c"] == pytest.approx(2, abs=1e-3)


def test_what_a_hash_does_to_a_row_is_said(fit, caplog):
    fit("run,alpha,time\nadam,3,9\n#adam,4,5\n#ff0000,5,2\n# to do: more seeds")
    assert caplog.messages == [
        "Note: rows that start with # are read as data, on line 4",
        "Note: rows that are commented out are skipped, on line 3",
    ]


def labelled(name, *labels):
    """A table whose k-th label has its α_c at 2 + k."""
    rows = [f"{x},{a + k},{t}" for k, x in enumerate(labels) for a, _, t in ROWS]
    return "\n".join([f"{name},alpha,time", *rows])


@pytest.mark.parametrize(
    ("name", "column", "labels"),
    [
        ("version", "version", ["1.1", "1.10"]),
        ("version", "version", ["007", "7"]),
        ("code", "code", ["NA", "null"]),
        ("day", "day", [20240101, 20240102]),
        ("rate", "rate", [0.5, 2]),
        ("theta", "by_theta", [0.1, 0.2]),
        ("status", "by_status", ["new", "old"]),
        ("θ", "by_θ", ["a", "b"]),
        ("seed", "seed", [0, 1]),
        ("n", "n", [8, 16]),
        ("d", "d", [8, 16]),
    ],
)
def test_labels_are_kept_and_fitted_apart(fit, command, name, column, labels):
    records = fit(labelled(name, *labels), "--by", name)
    assert [record[column] for record in records] == labels
    assert [(r["alpha_c"], r["theta"]) for r in records] == [pytest.approx((k, 2)) for k in (2, 3)]
    shown = command("fit", "times.csv", "--by", name).splitlines()[2:]
    assert [line.split("|")[1].strip() for line in shown] == list(map(str, labels))


def test_two_encodings_of_one_letter_are_one_label(fit):
    rows = [f"{line},{['é', 'e' + chr(0x301)][k % 2]}" for k, line in enumerate(LINES)]
    (record,) = fit("\n".join([f"{HEADER},name", *rows]), "--by", "name")
    assert (record["name"], record["points"]) == ("é", fit(CLEAN)[0]["points"])


def test_a_flag_tells_apart_columns_that_differ_in_case(fit):
    table = "\n".join([f"{HEADER},TIME", *(f"{line},1" for line in LINES)])
    assert "--time-column" in fit(table, ok=False)
    assert fit(table, "--time-column", "time") == fit(CLEAN)
    assert "nothing to fit" in fit(CLEAN, "--by", "alpha", ok=False)


def test_durations_count_in_seconds(fit):
    frame = FRAME.assign(time=pd.to_timedelta(FRAME["time"], unit="s"))
    for content in (frame.to_parquet(), frame.to_csv()):
        (record,) = fit(content)
        assert (record["alpha_c"], record["amplitude"]) == pytest.approx((2, 1000))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip", "tar.gz"])
def test_compressed_files(fit, command, suffix):
    FRAME.to_csv(f"t.csv.{suffix}")
    assert json.loads(command("fit", f"t.csv.{suffix}", "--format", "json")) == fit(CLEAN)
    Path(f"t.csv.{suffix}").write_bytes(Path(f"t.csv.{suffix}").read_bytes()[:60])
    assert "cannot read" in command("fit", f"t.csv.{suffix}", ok=False)


def test_workbooks(command, caplog):
    def alpha_c(*flags):
        return json.loads(command("fit", "t.xlsx", "--format", "json", *flags))[0]["alpha_c"]

    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame().to_excel(book, sheet_name="blank")
        pd.DataFrame({"about": ["my runs"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="a", startrow=2, startcol=1, na_rep="#N/A")
    assert alpha_c() == pytest.approx(2)
    assert caplog.messages == [
        "Note: a time that is empty or an error counts as never recovered, on line 4"
    ]
    with pd.ExcelWriter("t.xlsx", mode="a") as book:
        later = FRAME.assign(alpha=FRAME["alpha"] + 1, method="x")
        later.set_index(["method", "alpha"]).to_excel(book, sheet_name="b")
    assert "a, b each hold a table" in command("fit", "t.xlsx", ok=False)
    assert "no sheet 'c'" in command("fit", "t.xlsx", "--sheet", "c", ok=False)
    assert alpha_c("--sheet", "b") == pytest.approx(3)
    assert "merged" in command("fit", "t.xlsx", "--sheet", "b", "--by", "method", ok=False)


def test_too_many_values_of_alpha_are_refused(fit):
    rows = "".join(f"{2 + k / 1000},{k % 2},{k}\n" for k in range(1, 1002))
    assert "1,001 distinct α" in fit(f"{HEADER}\n{rows}", ok=False)
