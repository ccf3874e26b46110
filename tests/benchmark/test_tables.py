import csv
import json
from itertools import permutations
from statistics import fmean

import pytest

from bnc.benchmark import Result, format_tables, tables, write_results


def make_result(
    source="amazon", target="webcam", method="bnc", scenario="full", seed=0, accuracy=0.5
):
    return Result(
        source=source,
        target=target,
        method=method,
        scenario=scenario,
        seed=seed,
        draw=0,
        n=10,
        accuracy=accuracy,
        calibration_error=0.1,
    )


def parse_rows(text):
    lines = (line for line in text.splitlines() if line.startswith("|") and "---" not in line)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_cells_hold_the_mean_and_standard_deviation_over_seeds():
    text = format_tables(
        [
            make_result(seed=0, accuracy=0.8),
            make_result(seed=1, accuracy=0.9),
            make_result("webcam", "amazon", seed=0, accuracy=0.7),
            make_result("webcam", "amazon", seed=1, accuracy=0.6),
        ]
    )
    assert "A = amazon, W = webcam" in text
    assert parse_rows(text) == [
        ["method", "A→W", "W→A", "mean"],
        ["bnc", "85.0 ±7.1", "65.0 ±7.1", "75.0 ±0.0"],
    ]


def test_several_scenarios_end_in_a_summary():
    text = format_tables([make_result(accuracy=0.9), make_result(scenario="tiny", accuracy=0.4)])
    assert parse_rows(text)[-2:] == [["method", "full", "tiny"], ["bnc", "90.0", "40.0"]]


def test_names_with_a_common_prefix_are_not_abbreviated():
    assert parse_rows(format_tables([make_result("camera1", "camera2")]))[0][1] == "camera1→camera2"


def test_office_home_tables_include_the_published_accuracies():
    pairs = list(permutations(["Art", "Clipart", "Product", "Real World"], 2))
    results = [
        make_result(*pair, method=method, accuracy=index / 100)
        for method in ("cotrained", "bnc")
        for index, pair in reversed(list(enumerate(pairs)))
    ]
    with_source, source_free = format_tables(results).split("source-free")
    for text, method, baseline, published in [
        (with_source, "cotrained", "CADA", ["50.1", "53.2", "67.6"]),
        (source_free, "bnc", "SHOT", ["51.3", "53.6", "68.2"]),
    ]:
        header, *body = parse_rows(text)
        columns = [header.index(name) for name in ("Ar→Cl", "Rw→Cl", "mean")]
        table = {row[0]: [row[column] for column in columns] for row in body}
        assert table[f"{method} (published)"] == published
        assert table[method] == ["0.0", "10.0", "5.5"]
        assert table[f"{baseline} (published)"][0] == ""


def test_part_of_office_home_is_not_compared_with_means_over_all_of_it():
    text = format_tables(
        [make_result("Art", name) for name in ("Clipart", "Product", "Real_World")]
    )
    assert "Ar→Rw" in text
    assert "published" not in text


@pytest.mark.parametrize("method", ["cotrained", "bnc"])
def test_the_published_accuracies_match_their_mean(method):
    *accuracies, mean = tables._PUBLISHED_ACCURACIES[method]
    assert fmean(accuracies) == pytest.approx(mean, abs=0.06)


def test_results_are_saved_as_json_or_csv_with_formulas_escaped(tmp_path):
    results = [make_result(source="=1+1")]
    write_results(tmp_path / "out.json", results)
    assert json.loads((tmp_path / "out.json").read_text()) == results
    write_results(tmp_path / "out.csv", results)
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["source"], row["accuracy"]) == ("'=1+1", "0.5")
