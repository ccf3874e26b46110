import numpy as np

from bnc.inputs.names import match_classes


def test_normalized_label_matches_a_class_only_if_unambiguous():
    classes = np.array(["desk_lamp", "Cat", "CAT", "A"])
    labels = ["Desk lamp", "CAT", "Cat", "cAt", "a", "\uff24esk_lamp"]
    assert match_classes(labels, classes).tolist() == [0, 2, 1, -1, -1, 0]
