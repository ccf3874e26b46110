"""Read every supported form of data, labels and class lists, as described in docs/data.md."""

from bnc.inputs.classes import read_classes
from bnc.inputs.dataset import (
    ClassDescription,
    ClassSource,
    Data,
    Dataset,
    DataSource,
    Label,
    LabelSource,
    align_columns,
    set_feature_columns,
    to_data,
)
from bnc.inputs.labels import (
    LabelledDataset,
    attach_labels,
    read_labelled_subset,
    read_labels,
    read_with_corrections,
    read_with_labels,
)
from bnc.inputs.paths import match_rows
from bnc.inputs.reader import read, read_with_any_labels

__all__ = [
    "ClassDescription",
    "ClassSource",
    "Data",
    "DataSource",
    "Dataset",
    "Label",
    "LabelSource",
    "LabelledDataset",
    "align_columns",
    "attach_labels",
    "match_rows",
    "read",
    "read_classes",
    "read_labelled_subset",
    "read_labels",
    "read_with_any_labels",
    "read_with_corrections",
    "read_with_labels",
    "set_feature_columns",
    "to_data",
]
