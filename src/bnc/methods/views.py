"""Combine several views of a target: a backbone's pooled output and its inner layers.

Inner layers hold more detail than the pooled output, and also more of the shift. So each view is
weighted by evidence, and only its variation over the target is used, never its mean.
"""

from functools import cached_property

import numpy as np

from bnc._utils import arrays
from bnc._utils.arrays import center_logits, normalize_rows
from bnc._utils.graph import FeatureGraph
from bnc.head import Head, Layer
from bnc.methods.config import AutoConfig
from bnc.methods.self_training import TargetSummary
from bnc.statistics import DomainStatistics


class TargetViews:
    """Target rows with a graph for each view. Features without inner views are one view.

    Args:
        statistics: The source classifier.
        inputs: The result of `statistics.prepare_views`.
        seed: Determines the graphs' samples.
        config: The hyperparameters.
    """

    def __init__(
        self, statistics: DomainStatistics, inputs: np.ndarray, seed: int, config: AutoConfig
    ) -> None:
        self.statistics, self.inputs, self.seed, self.config = statistics, inputs, seed, config
        self.source_inputs = inputs[:, : len(statistics.weight)]  # What `statistics` describes.
        self._views = np.split(inputs, np.cumsum(statistics.view_widths)[:-1], axis=1)

    @cached_property
    def source_graph(self) -> FeatureGraph:
        """The graph of `source_inputs`.

        Returns:
            The first view's, unless the source classifier reads every view.
        """
        if self.source_inputs.shape == self._views[0].shape:
            return self._first_graph
        return self.join_graphs(np.full(len(self._views), 1 / len(self._views)))

    @cached_property
    def embeddings(self) -> list[np.ndarray]:
        """The rows as the labels' kernels compare them.

        Returns:
            For each view, unit principal coordinates averaged with their graph-smoothed copy.
        """
        pairs = ((normalize_rows(graph.coordinates), graph) for graph in self._graphs)
        return [normalize_rows(rows + graph.smooth_values(rows)) for rows, graph in pairs]

    def replace_rows(self, inputs: np.ndarray) -> TargetViews:
        """Switch to other rows.

        Args:
            inputs: The new rows.

        Returns:
            This object if they are the same, since its graphs are the costliest step.
        """
        if inputs is self.inputs or np.array_equal(inputs, self.inputs):
            return self
        return TargetViews(self.statistics, inputs, self.seed, self.config)

    def join_graphs(self, weights: np.ndarray) -> FeatureGraph:
        """Build the graph of all views.

        Args:
            weights: Each view's fraction of the variance.

        Returns:
            A graph of `inputs`.
        """
        if len(self._views) == 1:
            return self._first_graph
        return FeatureGraph.join(self._graphs, weights, self.statistics.class_count, self.seed)

    def summarize(self) -> TargetSummary:
        """Apply the source classifiers of all views, for self-training.

        A view's evidence is the odds that its classifier gives neighboring rows the same class,
        times that classifier's calibrated top logit on the source.

        Returns:
            The first view's summary, with the deviations and the graph of the weighted views.
        """
        statistics = self.statistics
        summary = TargetSummary(statistics, self.source_inputs, self.source_graph)
        if not statistics.inner_weight.size:
            return summary
        offsets = np.cumsum(statistics.view_widths[1:-1])
        weights = [summary.weight, *np.split(center_logits(statistics.inner_weight), offsets)]
        odds, deviations = [], []
        for view, graph, weight in zip(self._views, self._graphs, weights, strict=True):
            predicted = Head((Layer(weight, -graph.center @ weight),)).predict(view)
            kappa = _measure_neighbor_agreement(graph, predicted)
            odds.append(kappa / (1 - kappa))
            deviations.append(self._measure_deviation(view, graph.center, weight))
        log_evidence = np.log(odds * statistics.view_top_logits)
        log_weights = self.config.views.evidence_exponent * log_evidence
        log_weights[0] += np.log(len(weights) - 1)  # A priori, the inner views share one half.
        view_weights = arrays.softmax(log_weights)
        factors = (view_weights / deviations).tolist()
        joint = np.vstack([x * weight for x, weight in zip(factors, weights, strict=True)])
        graph = self.join_graphs(view_weights)
        joint *= deviations[0] / self._measure_deviation(self.inputs, graph.center, joint)
        return summary.replace_deviations(self.inputs, graph, joint, 1 - float(view_weights[0]))

    @cached_property
    def _first_graph(self) -> FeatureGraph:
        return self._build_graph(self._views[0])

    @cached_property
    def _graphs(self) -> list[FeatureGraph]:
        return [self._first_graph, *map(self._build_graph, self._views[1:])]

    def _build_graph(self, view: np.ndarray) -> FeatureGraph:
        return FeatureGraph(view, self.statistics.class_count, self.seed, self.config.graph)

    def _measure_deviation(self, rows: np.ndarray, center: np.ndarray, weight: np.ndarray) -> float:
        """Return the root mean square of the logits about their mean over the target."""
        sample = arrays.sample_evaluation_indices(len(rows), weight.shape[1], self.seed)
        return arrays.compute_rms(arrays.select_rows(rows, sample) @ weight - center @ weight)


def _measure_neighbor_agreement(graph: FeatureGraph, predicted: np.ndarray) -> float:
    """Return Cohen's kappa between each row's class and its neighbors', within [0.01, 0.99]."""
    edges = graph.adjacency.tocoo()
    weights = edges.data / (graph.degree[edges.row, 0] + 1e-20)
    observed = weights @ (predicted[edges.row] == predicted[edges.col]) / (weights.sum() + 1e-9)
    expected = np.square(np.bincount(predicted) / len(predicted)).sum()
    return float(np.clip((observed - expected) / (1 - expected + 1e-9), 0.01, 0.99))
