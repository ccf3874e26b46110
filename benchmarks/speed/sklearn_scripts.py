"""Short scikit-learn scripts: the baselines of whole commands. Each imports only what it needs."""

import pickle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.speed.process import Timing, time_call

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


def train_model(source_file: str, model_file: str) -> None:
    """Fit a logistic regression."""
    source = np.load(source_file)
    _fit_and_save(source["X"], source["y"], model_file)


def self_train_model(model_file: str, target_file: str, output: str, label_count: int = 0) -> None:
    """Refit on 5,000 pseudo-labels, of which the first `label_count` are true labels."""
    target = np.load(target_file)
    features = target["X"][:5000]
    labels = _load_model(model_file).predict(features)
    labels[:label_count] = target["y"][:label_count]
    _fit_and_save(features, labels, output)


def write_predictions(model_file: str, target_file: str, output: str) -> None:
    """Write each row's class and confidence as CSV."""
    model = _load_model(model_file)
    probabilities = model.predict_proba(np.load(target_file)["X"])
    columns = np.c_[model.classes_[probabilities.argmax(1)], probabilities.max(1)]
    np.savetxt(output, columns, "%g", ",")


def score_model(model_file: str, target_file: str) -> float:
    """Return the accuracy."""
    target = np.load(target_file)
    return _load_model(model_file).score(target["X"], target["y"])


def select_least_confident(model_file: str, target_file: str) -> list[int]:
    """Return the 20 least confident rows."""
    probabilities = _load_model(model_file).predict_proba(np.load(target_file)["X"])
    return probabilities.max(axis=1).argsort()[:20].tolist()


def plot_tsne(model_file: str, target_file: str, output: str) -> None:
    """Plot a t-SNE of 1,000 rows, coloured by prediction, with the accuracy as its title."""
    from matplotlib.figure import Figure
    from sklearn.manifold import TSNE

    target, figure = np.load(target_file), Figure()
    features, axes = target["X"], figure.subplots()
    predicted = _load_model(model_file).predict(features)
    axes.scatter(*TSNE().fit_transform(features[:1000]).T, c=predicted[:1000])
    axes.set_title(f"{np.mean(predicted == target['y']):.1%}")
    figure.savefig(output)


def time_logistic_regression(method_name: str, source_file: str, target_file: str) -> Timing:
    """Call `fit` or `predict_proba`."""
    from sklearn.linear_model import LogisticRegression

    return time_estimator(LogisticRegression(), method_name, source_file, target_file)


def time_estimator(
    estimator: BaseEstimator, method_name: str, source_file: str, target_file: str
) -> Timing:
    """Time `fit` on the source or another method on the target, after one untimed `fit`."""
    source, labels = np.load(source_file)["X"], np.load(source_file)["y"]
    target = np.load(target_file)["X"]
    estimator.fit(source, labels)
    arguments = (source, labels) if method_name == "fit" else (target,)
    return time_call(lambda: getattr(estimator, method_name)(*arguments), repeat_count=2), ""


def _fit_and_save(features: np.ndarray, labels: np.ndarray, model_file: str) -> None:
    from sklearn.linear_model import LogisticRegression

    Path(model_file).write_bytes(pickle.dumps(LogisticRegression().fit(features, labels)))


def _load_model(model_file: str) -> BaseEstimator:
    return pickle.loads(Path(model_file).read_bytes())
