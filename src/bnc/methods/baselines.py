"""The methods that do not adapt, against which the others are measured."""

import warnings
from dataclasses import dataclass

import numpy as np

from bnc._utils.arrays import normalize_rows
from bnc.head import Head, Layer
from bnc.methods.base import AdaptationResult, Method, SourceData, State, TargetData, Weights
from bnc.methods.source_classifier import fit_source_classifier
from bnc.statistics import DomainStatistics


class _Baseline[S: State](Method[S]):
    def adapt(self, state: S, target: TargetData, seed: int) -> AdaptationResult:
        """Keep the source classifier.

        Args:
            state: The result of `train`.
            target: Unused.
            seed: Unused.

        Returns:
            The unadapted head.
        """
        return AdaptationResult(self.build_head(state))


class NoAdaptation(_Baseline[DomainStatistics]):
    """The method `none`: the classifier that `auto` starts from.

    Attributes:
        uses_statistics: True, so any model can switch to this method without retraining.
    """

    uses_statistics = True

    def train(self, source: SourceData, seed: int) -> DomainStatistics:
        """Fit `auto`'s source classifier.

        Args:
            source: The labelled features, and any embeddings of the class names.
            seed: Seeds the fit.

        Returns:
            The classifier and the statistics of the source.
        """
        return fit_source_classifier(source, seed)

    def build_head(self, state: DomainStatistics) -> Head:
        """Extract the classifier.

        Args:
            state: The result of `train`.

        Returns:
            A head of one layer.
        """
        return state.build_head()


@dataclass(frozen=True)
class LogisticMethod(_Baseline[Weights]):
    """The method `logistic`: scikit-learn's logistic regression, as a user would write it.

    Attributes:
        alpha: The strength of the L2 penalty.
        max_iterations: The solver's iteration limit.
    """

    alpha: float = 0.01
    max_iterations: int = 1000

    def train(self, source: SourceData, seed: int) -> Weights:
        """Fit the unit-length features, with balanced class weights.

        Args:
            source: The labelled features.
            seed: Unused, since the solver is deterministic.

        Returns:
            `weight`, of shape `(feature_count, class_count)`, and `bias`.
        """
        from sklearn.linear_model import LogisticRegression

        inputs = normalize_rows(np.asarray(source.features, np.float32))
        regression = LogisticRegression(
            alpha=self.alpha, class_weight="balanced", max_iter=self.max_iterations
        )
        with warnings.catch_warnings():
            # One row per class does not indicate a regression problem here.
            warnings.filterwarnings("ignore", "The number of unique classes")
            regression.fit(inputs, source.labels)
        weight, bias = regression.coef_.T, regression.intercept_
        if source.class_count == 2:  # The only logit is that of the second class.
            weight, bias = np.hstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
        return {"weight": np.ascontiguousarray(weight, np.float32), "bias": bias.astype(np.float32)}

    def build_head(self, state: Weights) -> Head:
        """Wrap the weights.

        Args:
            state: The result of `train`.

        Returns:
            A head of one layer, which normalizes its input.
        """
        return Head((Layer(state["weight"], state["bias"], "unit_length"),))
