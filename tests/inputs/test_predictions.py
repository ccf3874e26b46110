import json
import logging
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from bnc.errors import BncError
from bnc.inputs import Data
from bnc.inputs.predictions import read_predictions
from bnc.outputs.tables import PREDICTION_SUFFIXES, write_predictions


@pytest.fixture(autouse=True)
def predicted_images(create_files):
    create_files("a.jpg", "b.jpg", "c.jpg")


@pytest.mark.parametrize("suffix", PREDICTION_SUFFIXES)
def test_written_predictions_round_trip_without_unreadable_images(suffix):
    probabilities = np.array([[0.7, 0.2, 0.1], [np.nan] * 3, [0.1, 0.3, 0.6]])
    paths = ["a.jpg", "b.jpg", "c.jpg"]
    write_predictions(f"table{suffix}", paths, probabilities, ["cat", "dog", "fox"], top_k=2)
    table = read_predictions(f"table{suffix}")
    assert (table.images, table.classes) == (["a.jpg", "c.jpg"], ["cat", "dog", "fox"])
    assert table.compute_probabilities() == pytest.approx(probabilities[[0, 2]])


@pytest.mark.parametrize(
    "text",
    [
        "path,cat,dog\na.jpg,0.9,0.1\nb.jpg,0.1,0.9\n",
        ",file name,cat,dog\n0,a.jpg,90,10\n1,b.jpg,10,90\n",
        "path;cat;dog\na.jpg;0,9;0,1\nb.jpg;0,1;0,9\n",
        "path,width,label,p_cat,p_dog\na.jpg,640,dog,0.9,0.1\nb.jpg,480,dog,0.1,0.9\n",
        "path,label\na.jpg,cat\nb.jpg,dog\n",
        "a.jpg,cat\nb.jpg,dog\n",
        "image,prediction,score\na.jpg,cat,90%\nb.jpg,dog,90%\n",
        "path,label,width,height\na.jpg,cat,640,480\nb.jpg,dog,640,480\n",
        "a.jpg,cat,0.9\nb.jpg,dog,0.9\n",
        "path,cat,dog\na.jpg,0.9,0.1\nb.jpg,0.1,0.9\nTotal,1.0,1.0\n",
        "path,cat,dog\na.jpg,0.9,0.1\nb.jpg,0.1,0.9\na.jpg,0.9,0.1\n,1.0,1.0\n",
        "path,label,confidence\na.jpg,cat,0.9\nb.jpg,dog,0.9\nAverage,,0.9\nTotal,2,1.8\n",
        "path,cat,dog\na.jpg,#DIV/0!,0.1\nb.jpg,\uff10.1,0.9\n",
        "path,prob_1,prob_0,label_1,label_0\na.jpg,0.1,0.9,dog,cat\nb.jpg,0.1,0.9,cat,dog\n",
        "path,cat,dog\na.jpg,0.9,0.1\nb.jpg,0.1,0.9\nSumme,1,1\n",
        "path,label,confidence\nTotal,2,1.8\na.jpg,cat,0.9\nb.jpg,dog,0.9\n",
        "path,cat,dog,entropy,max\na.jpg,0.9,0.1,0.05,0.9\nb.jpg,0.1,0.9,0.05,0.9\n",
        "path,cat,dog,entropy\na.jpg,0.9,0.1,0.05\nb.jpg,0.1,0.9,0.05\n",
        "path,label,P(cat),P(dog)\na.jpg,cat,0.9,0.1\nb.jpg,dog,0.1,0.9\n",
        "path,label,cat,dog\na.jpg,0,0.9,0.1\nb.jpg,1,0.1,0.9\n",
        "path,true_label,label\na.jpg,dog,cat\nb.jpg,cat,dog\n",
        "path,pred,lat,lon\na.jpg,cat,-0.2,0.8\nb.jpg,dog,0.7,0.3\n",
        "path,cat,dog\na.jpg,NA,0.1\nb.jpg,0.1,0.9\n",
        "path,cat,dog\na.jpg,1.09861229,-1.09861229\nb.jpg,-0.09861229,2.09861229\n",
        "path,logit_cat,logit_dog,depth\na.jpg,3.1972246,1,7\nb.jpg,1,3.1972246,8\n",
        "path,cat_prob,dog_prob,depth\na.jpg,0.9,0.1,0.5\nb.jpg,0.1,0.9,0.7\n",
        "path,label,confidence,cat,dog\na.jpg,cat,0.9,0.9,0.1\nb.jpg,dog,0.9,0.1,0.9\n",
        "path,label,confidence,x,y\na.jpg,cat,0.9,0.4,0.6\nb.jpg,dog,0.9,0.4,0.6\n",
        "path,label,y_pred\na.jpg,dog,cat\nb.jpg,cat,dog\n",
        "path,target,pred_idx,pred_label\na.jpg,dog,0,cat\nb.jpg,cat,1,dog\n",
        "path,label_0,label_1,prob_0,prob_1\na.jpg,cat,dog,0.9,0.1\nb.jpg,dog,cat,0.9,0.1\n",
        "path,top1,top1_prob,top2,top2_prob\na.jpg,cat,0.9,dog,0.1\nb.jpg,dog,0.9,cat,0.1\n",
        "path,label,score\na.jpg,dog,0.1\nb.jpg,dog,0.9\na.jpg,cat,0.9\nb.jpg,cat,0.1\n",
        "path,label,score\na.jpg,cat,0.1\nb.jpg,dog,0.9\n",
    ],
)
def test_every_layout_gives_the_same_probabilities(write_table, text):
    table = read_predictions(write_table(text, "table.csv"))
    assert table.classes == ["cat", "dog"]
    assert table.compute_probabilities() == pytest.approx(np.array([[0.9, 0.1], [0.1, 0.9]]))


@pytest.mark.parametrize(
    "header",
    [
        *("P. red,P. green,blue", "P. red,P. green,P. blue", "p_value,p_level,other"),
        *("accepted,rework,rejected", "index,score,target", "LABEL_0,LABEL_1,LABEL_2"),
    ],
)
def test_no_class_column_is_dropped_or_renamed(write_table, header):
    text = f"path,{header}\na.jpg,0.98,0.01,0.01\nb.jpg,0.01,0.98,0.01\n"
    assert read_predictions(write_table(text, "table.csv")).classes == header.split(",")


def test_malformed_logit_omits_its_row_and_not_its_class(write_table, caplog):
    text = "path,a,b,c\na.jpg,ca. 3.1,-1.5,0.5\nb.jpg,3.1,-1.5,0.5\n"
    table = read_predictions(write_table(text, "table.csv"))
    assert (table.images, table.classes) == (["b.jpg"], ["a", "b", "c"])
    assert "ca. 3.1 in a of a.jpg" in caplog.text


def test_fractional_labels_beside_confidences_are_classes(write_table):
    text = "path,label,confidence\na.jpg,0.33,0.7\nb.jpg,0.67,0.8\n"
    assert read_predictions(write_table(text, "table.csv")).classes == ["0.33", "0.67"]


@pytest.mark.parametrize(
    "header",
    [
        "label_0,label_1,prob_0,prob_1",
        "label,label_2,confidence,confidence_2",
        "class_1,class_2,score_1,score_2",
        "index_0,index_1,prob_0,prob_1",
    ],
)
def test_numeric_ranked_labels_are_not_class_columns(write_table, header):
    text = f"path,{header}\na.jpg,7,3,0.9,0.1\nb.jpg,5,7,0.8,0.2\n"
    table = read_predictions(write_table(text, "table.csv"))
    assert table.classes == ["3", "5", "7"]
    assert table.compute_probabilities().argmax(axis=1).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("prediction", [0.1, 0.9]),
        ("p_cat", [0.9, 0.1]),
        ("output", [-2.1972246, 2.1972246]),
        ("score", ["10%", "90%"]),
    ],
)
def test_single_score_is_of_the_named_class_or_else_the_second(column, cells):
    table = read_predictions(
        pd.DataFrame({"path": ["a.jpg", "b.jpg"], column: cells}), ["cat", "dog"]
    )
    assert table.compute_probabilities() == pytest.approx(np.array([[0.9, 0.1], [0.1, 0.9]]))


def test_options_resolve_ambiguous_tables(write_table):
    file = write_table("path,cat,dog,depth\na.jpg,3.2,-1.5,7\n", "table.csv")
    assert read_predictions(file, ["dog", "cat"]).classes == ["cat", "dog"]
    file = write_table("path,label,output\na.jpg,cat,dog\nb.jpg,dog,fox\n", "table.csv")
    assert read_predictions(Data(file, label_column="output")).classes == ["dog", "fox"]
    file = write_table("path,label,y_score\na.jpg,cat,0.8\n", "table.csv")
    table = read_predictions(Data(file, label_column="y_score"), ["cat", "dog"])
    assert table.compute_probabilities() == pytest.approx(np.array([[0.2, 0.8]]))


SCORES = {"a.jpg": {"cat": 0.9, "dog": 0.1}, "b.jpg": {"cat": 0.1, "dog": 0.9}}
RANKED = {k: [{"label": c, "score": p} for c, p in x.items()] for k, x in SCORES.items()}


@pytest.mark.parametrize(
    "document",
    [
        SCORES,
        RANKED,
        {"a.jpg": "cat", "b.jpg": "dog"},
        {"model": "v2", "results": [{"file": path, **x} for path, x in SCORES.items()]},
        [{"file": path, "label": "fox", "probabilities": x} for path, x in SCORES.items()],
        [{"file": path, "label": "fox", "predictions": x} for path, x in RANKED.items()],
        [{"file": path, "scores": list(x.values())} for path, x in SCORES.items()],
        [
            {"file": "a.jpg", "labels": ["cat", "dog"], "scores": [0.9, 0.1]},
            {"file": "b.jpg", "labels": ["dog", "cat"], "scores": [0.9, 0.1]},
        ],
        {"path": {"0": "a.jpg", "1": "b.jpg"}, "label": {"0": "cat", "1": "dog"}},
    ],
)
def test_every_json_layout_gives_the_same_probabilities(write_table, document):
    table = read_predictions(write_table(json.dumps(document), "table.json"))
    assert table.images == ["a.jpg", "b.jpg"]
    assert table.classes == (["cat", "dog"] if "cat" in str(document) else ["0", "1"])
    assert table.compute_probabilities() == pytest.approx(np.array([[0.9, 0.1], [0.1, 0.9]]))


def test_columns_classes_and_missing_scores_are_logged(write_table, caplog):
    caplog.set_level(logging.INFO, "bnc")
    read_predictions(write_table("path,p_cat,p_dog\na.jpg,NA,0.1\nb.jpg,0.1,0.9\n", "table.csv"))
    assert "NA in p_cat of a.jpg" in caplog.messages[0]
    assert caplog.messages[1].endswith("2 images from 'p_cat', 'p_dog'; 2 classes: 'cat', 'dog'")


def test_memory_does_not_grow_with_rows_times_classes(write_table):
    read_predictions(write_table("path,label\na.jpg,c\n", "table.csv"))  # Imports SciPy.
    rows = "".join(f"{row}.jpg,c{row},0.9\n" for row in range(3000))
    file = write_table(f"path,label,confidence\na.jpg,c0,0.9\n{rows}", "table.csv")
    tracemalloc.start()
    try:
        assert len(read_predictions(file).classes) == 3000
        assert tracemalloc.get_traced_memory()[1] < 3000 * 3000
    finally:
        tracemalloc.stop()


def test_low_confidence_label_remains_the_most_probable(write_table):
    table = read_predictions(
        write_table("path,label,confidence\na.jpg,dog,0.1\nb.jpg,cat,0\n", "table.csv")
    )
    assert table.compute_probabilities().argmax(axis=1).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,cat,dog\na.jpg,3.2,1.5\n", "sum to 1"),
        ("path,cat,dog\na.jpg,0.9,0.1\nb.jpg,0.9,0.8\n", "sum to 1"),
        ("path,cat,dog,depth\na.jpg,3.2,-1.5,7\n", "--classes selects"),
        ("path,prediction\na.jpg,0.9\n", "single score.*--classes"),
        ("path,label,output\na.jpg,cat,dog\nb.jpg,dog,dog\n", "'label', 'output'.*--label-column"),
        ("path,label,x,y\na.jpg,cat,0.4,0.6\n", "name none.*--label-column"),
        ("path,label,p_0,p_1\na.jpg,cat,0.4,0.6\n", "--classes names numbered"),
        ("path,label,y_score\na.jpg,cat,0.4\n", "contradict 'label', 'y_score'"),
        ("path,label,score\na.jpg,cat,0.2\nb.jpg,cat,0.7\nc.jpg,dog,0.9\n", "contradict"),
        ("path,label,model_a\na.jpg,0,1\nb.jpg,1,0\n", "'label', 'model_a'.*--label-column"),
        ("path,label,lat,lon\na.jpg,0,-0.2,0.8\nb.jpg,1,0.7,0.3\n", "name none"),
        ("path,y_true\na.jpg,cat\n", "--label-column"),
        ("path,label\na.jpg,cat\na.jpg,dog\n", "several predictions for 'a.jpg'"),
        ("path,cat,dog\na.jpg,0.9,0.1\na.jpg,0.1,0.9\n", "several predictions for 'a.jpg'"),
        ("path,label,score\na.jpg,cat,0.9\na.jpg,cat,0.8\n", "several scores of 'cat'"),
        ("path,label\n", "no rows"),
        ("path,label\na.jpg,\n", "holds no predictions"),
        ("path,label,confidence\na.jpg,cat,high\n", "must be numbers"),
        ("path,label\ngone.jpg,cat\n", "no image in .* exists"),
        ("", "is empty"),
    ],
)
def test_invalid_prediction_table_raises(write_table, text, message):
    with pytest.raises(BncError, match=message):
        read_predictions(write_table(text, "table.csv"))
