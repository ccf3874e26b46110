"""SHOT, source hypothesis transfer (Liang, Hu and Feng, arXiv 2002.08546), on frozen features.

The source classifier is frozen, and the bottleneck before it is trained on the target by
information maximization and by pseudo-labels from class centroids. The paper also fine-tunes the
backbone; here it is frozen, as for every other method.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bnc._utils.arrays import iterate_blocks, normalize_rows, softmax
from bnc.head import Head
from bnc.methods import paper
from bnc.methods.base import AdaptationResult, Method, SourceData, TargetData, Weights
from bnc.nn import entropy


@dataclass(frozen=True)
class ShotMethod(Method[Weights]):
    """The method `shot`. Both phases use the paper's SGD with Nesterov momentum.

    Attributes:
        bottleneck_width: The number of channels between the features and the classifier.
        batch_size: Rows per step.
        source_epoch_count: The number of epochs on the source.
        target_epoch_count: The number of epochs on the target.
        learning_rate: The initial rate. It decays by `(1 + 10 * progress) ** -0.75` in each phase.
        label_smoothing: The label smoothing of the source loss, in [0, 1].
        pseudo_label_weight: The weight of the pseudo-labels' cross-entropy in the target loss.
    """

    bottleneck_width: int = 256
    batch_size: int = 64
    source_epoch_count: int = 100
    target_epoch_count: int = 15
    learning_rate: float = 1e-2
    label_smoothing: float = 0.1
    pseudo_label_weight: float = 0.3

    def train(self, source: SourceData, seed: int) -> Weights:
        """Minimize label-smoothed cross-entropy on the source.

        Args:
            source: The labelled features.
            seed: Seeds the initialization and the batch order.

        Returns:
            The network's state dictionary.
        """
        with paper.seed_torch(seed):
            network = _Network(source.features.shape[1], self.bottleneck_width, source.class_count)
            optimizer = _create_optimizer(network)
            labels = torch.tensor(source.labels, dtype=torch.long)
            epoch_count = self.source_epoch_count
            for epoch in range(epoch_count):
                for batch in self._iterate_batches(optimizer, len(labels), epoch, epoch_count):
                    logits = network(paper.load_batch(source.features, batch))
                    loss = cross_entropy(
                        logits, labels[batch], label_smoothing=self.label_smoothing
                    )
                    paper.step_optimizer(optimizer, loss)
        return paper.get_state(network)

    def adapt(self, state: Weights, target: TargetData, seed: int) -> AdaptationResult:
        """Train the bottleneck on the target, with new pseudo-labels in each epoch.

        Args:
            state: The result of `train`. It is not modified.
            target: The target. Its labels are not used.
            seed: Seeds the batch order.

        Returns:
            The adapted head.
        """
        features, epoch_count = target.features, self.target_epoch_count
        with paper.seed_torch(seed):
            network = _load_network(state)
            network.classifier.requires_grad_(False)
            optimizer = _create_optimizer(network)
            for epoch in range(epoch_count):
                labels = torch.from_numpy(
                    compute_pseudo_labels(_convert_to_head(network), features)
                )
                for batch in self._iterate_batches(optimizer, len(labels), epoch, epoch_count):
                    logits = network(paper.load_batch(features, batch))
                    loss = self.pseudo_label_weight * cross_entropy(logits, labels[batch])
                    paper.step_optimizer(optimizer, loss - compute_mutual_information(logits))
        return AdaptationResult(_convert_to_head(network))

    def build_head(self, state: Weights) -> Head:
        """Convert the trained network to arrays.

        Args:
            state: The result of `train`.

        Returns:
            The unadapted head.
        """
        with paper.seed_torch(0):  # Initialization would advance the caller's random state.
            return _convert_to_head(_load_network(state))

    def _iterate_batches(
        self, optimizer: torch.optim.Optimizer, row_count: int, epoch: int, epoch_count: int
    ) -> Iterator[Tensor]:
        """Yield one epoch's row indices, and set the learning rate for each step."""
        for step, batch in enumerate(torch.randperm(row_count).split(self.batch_size)):
            progress = (epoch + step * self.batch_size / row_count) / epoch_count
            optimizer.param_groups[0]["lr"] = self.learning_rate * (1 + 10 * progress) ** -0.75
            if len(batch) > 1:  # As in the authors' code: one row has no batch statistics.
                yield batch


def compute_mutual_information(logits: Tensor) -> Tensor:
    """Compute the entropy of the mean prediction minus the mean entropy of the predictions.

    Args:
        logits: Shape `(batch_size, class_count)`.

    Returns:
        A scalar, in nats. It is high when the predictions are both confident and diverse.
    """
    # The softmax of these logits is the batch's mean prediction.
    pooled_logits = logits.log_softmax(dim=1).logsumexp(dim=0, keepdim=True)
    return entropy(pooled_logits) - entropy(logits)


def compute_pseudo_labels(head: Head, features: np.ndarray) -> np.ndarray:
    """Assign rows to the nearest centroid by cosine: of the soft labels, then of the hard ones.

    Args:
        head: The bottleneck and the classifier. Centroids lie in the bottleneck's output space.
        features: Shape `(row_count, feature_count)`.

    Returns:
        A class index for each row.
    """
    bottleneck, classifier = head.layers
    embeddings = np.empty((len(features), len(bottleneck.bias)), np.float32)
    centroids = np.zeros((head.output_count, embeddings.shape[1]), np.float32)
    for block in iterate_blocks(len(features)):
        hidden = bottleneck(np.asarray(features[block], np.float32))
        embeddings[block] = normalize_rows(hidden)
        centroids += softmax(classifier(hidden)).T @ embeddings[block]
    classes, assignments = np.unique(_find_nearest(embeddings, centroids), return_inverse=True)
    centroids = np.zeros_like(centroids[classes])
    np.add.at(centroids, assignments, embeddings)
    return classes[_find_nearest(embeddings, centroids)]


class _Network(nn.Sequential):
    def __init__(self, feature_count: int, bottleneck_width: int, class_count: int) -> None:
        super().__init__()
        self.bottleneck = nn.Linear(feature_count, bottleneck_width)
        self.norm = nn.BatchNorm1d(bottleneck_width)
        self.classifier = nn.Linear(bottleneck_width, class_count)
        for layer in (self.bottleneck, self.classifier):
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        nn.utils.parametrizations.weight_norm(self.classifier)


def _load_network(state: Weights) -> _Network:
    bottleneck_width, feature_count = state["bottleneck.weight"].shape
    network = _Network(feature_count, bottleneck_width, len(state["classifier.bias"]))
    paper.load_state(network, state)
    return network


def _convert_to_head(network: _Network) -> Head:
    bottleneck = paper.fold_linear(network.bottleneck, after=network.norm)
    return Head((bottleneck, paper.fold_linear(network.classifier)))


def _create_optimizer(network: _Network) -> torch.optim.SGD:
    return torch.optim.SGD(
        network.parameters(), momentum=0.9, weight_decay=1e-3, nesterov=True, fused=True
    )


def _find_nearest(embeddings: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    directions = normalize_rows(centroids).T
    blocks = iterate_blocks(len(embeddings))
    return np.concatenate([(embeddings[block] @ directions).argmax(axis=1) for block in blocks])
