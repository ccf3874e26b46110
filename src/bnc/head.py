"""A classifier on features as plain arrays, so that prediction needs only NumPy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bnc._utils.arrays import compute_norms, iterate_blocks, softmax

type Activation = Literal["identity", "leaky_relu", "unit_length"]

LEAKY_SLOPE = 0.2


@dataclass(frozen=True)
class Layer:
    """The function `activation(inputs) @ weight + bias`.

    Attributes:
        weight: Shape `(input_count, output_count)`.
        bias: Shape `(output_count,)`.
        activation: Applied to the layer's input.
    """

    weight: np.ndarray
    bias: np.ndarray
    activation: Activation = "identity"

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Apply the layer.

        Args:
            inputs: Shape `(row_count, input_count)`.

        Returns:
            Shape `(row_count, output_count)`.
        """
        if self.activation == "leaky_relu":
            inputs = np.maximum(inputs, LEAKY_SLOPE * inputs)
        elif self.activation == "unit_length":
            # Dividing the product avoids a copy of the inputs.
            return inputs @ self.weight / compute_norms(inputs) + self.bias
        return inputs @ self.weight + self.bias

    def pad_inputs(self, input_count: int) -> Layer:
        """Add trailing inputs with zero weights.

        Args:
            input_count: The width of the result's input.

        Returns:
            The widened layer.
        """
        padding = (0, input_count - len(self.weight)), (0, 0)
        return replace(self, weight=np.pad(self.weight, padding)) if padding[0][1] else self


@dataclass(frozen=True)
class Head:
    """Layers from features to logits. Each row's output depends on that row alone.

    Attributes:
        layers: Applied in order.
    """

    layers: tuple[Layer, ...]

    @property
    def feature_count(self) -> int:
        """The width of the input."""
        return self.layers[0].weight.shape[0]

    @property
    def output_count(self) -> int:
        """The number of logits."""
        return self.layers[-1].weight.shape[1]

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        """Apply the layers.

        Args:
            features: Shape `(row_count, feature_count)`.

        Returns:
            Shape `(row_count, output_count)`, in float32.
        """
        logits = np.empty((len(features), self.output_count), np.float32)
        for block, values in self._iterate_logits(features):
            logits[block] = values
        return logits

    def compute_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Apply the layers and a softmax.

        Args:
            features: Shape `(row_count, feature_count)`.

        Returns:
            Shape `(row_count, output_count)`, in float32.
        """
        probabilities = np.empty((len(features), self.output_count), np.float32)
        for block, logits in self._iterate_logits(features):
            probabilities[block] = softmax(logits)
        return probabilities

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Classify rows without holding all their logits in memory.

        Args:
            features: Shape `(row_count, feature_count)`.

        Returns:
            The index of each row's largest output.
        """
        return self.predict_with_logit(features)[0]

    def predict_with_logit(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Classify rows, and keep the winning logit.

        Args:
            features: Shape `(row_count, feature_count)`.

        Returns:
            The index of each row's largest output, and its logit.
        """
        return _find_maxima(logits for _, logits in self._iterate_logits(features))

    def predict_with_confidence(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Classify rows, and keep the winning probability.

        Args:
            features: Shape `(row_count, feature_count)`.

        Returns:
            The index of each row's largest output, and its probability.
        """
        return _find_maxima(softmax(logits) for _, logits in self._iterate_logits(features))

    def compute_margins(self, features: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Score rows for some classes. A class is predicted where its margin is positive.

        Args:
            features: Shape `(row_count, feature_count)`.
            outputs: The indices of the classes.

        Returns:
            Each one's logit minus the largest other logit; shape `(row_count, len(outputs))`.
        """
        margins = np.empty((len(features), len(outputs)), np.float32)
        for block, logits in self._iterate_logits(features):
            second, first = np.partition(logits, -2, axis=1)[:, -2:].T[..., None]
            selected = logits[:, outputs]
            margins[block] = selected - np.where(selected == first, second, first)
        return margins

    def shift_output(self, index: int, offset: float) -> Head:
        """Add a constant to one logit.

        Args:
            index: The output.
            offset: The constant.

        Returns:
            The shifted head.
        """
        last = self.layers[-1]
        bias = last.bias.copy()
        bias[index] += offset
        return self._replace_last(last.weight, bias)

    def insert_outputs(self, indices: range, logit: float = -1e4) -> Head:
        """Add constant outputs, for classes that the head has not learnt.

        Args:
            indices: The indices of the new outputs in the result.
            logit: Their value for every row. With the default, they are never predicted.

        Returns:
            The extended head.
        """
        if not indices:
            return self
        last, positions = self.layers[-1], [indices.start] * len(indices)
        weight = np.insert(last.weight, positions, 0, axis=1)
        return self._replace_last(weight, np.insert(last.bias, positions, logit))

    def select_outputs(self, indices: np.ndarray) -> Head:
        """Drop outputs.

        Args:
            indices: The outputs to keep, in order.

        Returns:
            The reduced head.
        """
        last = self.layers[-1]
        return self._replace_last(last.weight[:, indices], last.bias[indices])

    def _replace_last(self, weight: np.ndarray, bias: np.ndarray) -> Head:
        *first, last = self.layers
        return Head((*first, replace(last, weight=weight, bias=bias)))

    def _iterate_logits(self, features: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        for block in iterate_blocks(len(features), self.output_count):
            values = np.asarray(features[block], np.float32)
            for layer in self.layers:
                values = layer(values)
            yield block, values.astype(np.float32, copy=False)


def _find_maxima(blocks: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    indices, values = [], []
    for block in blocks:
        indices.append(block.argmax(axis=1))
        values.append(block[np.arange(len(block)), indices[-1]])
    return np.concatenate(indices), np.concatenate(values)
