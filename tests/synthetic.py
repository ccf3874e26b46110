"""Features with known labels: Gaussian classes under shift, and handwritten digits as pixels."""

from functools import cache

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits


class GaussianClasses:
    """Isotropic Gaussian classes, which can be sampled under a shift of a given size."""

    def __init__(self, seed=0, class_count=10, width=96, separation=7.0, center=0.0):
        """A nonzero `center` gives all rows a common direction, as a backbone's features have."""
        self.center = center
        self.rng = np.random.default_rng(seed)
        self.class_count, self.separation = class_count, separation
        self.means = self.rng.normal(size=(class_count, width)) * separation / np.sqrt(2 * width)
        self.offset = self.rng.normal(size=class_count) @ self.means / np.sqrt(class_count)
        self.offset += self.rng.normal(size=width) * separation / np.sqrt(width)

    def sample(self, per_class, shift=0.0):
        """Return features and labels. `per_class` is one row count, or one for each class."""
        labels = np.repeat(np.arange(self.class_count), per_class)
        noise = self.rng.normal(size=(len(labels), self.means.shape[1]))
        rows = (1 - 0.3 * shift) * self.means[labels] + shift * self.offset + self.center + noise
        return rows.astype(np.float32), labels


@cache
def load_pixel_digits():
    """Return a labelled source, four versions of other writers' digits, and their labels."""
    digits = load_digits()
    images = digits.images[800:]
    versions = {
        "clean": images,
        "blurred": ndimage.gaussian_filter(images, (0, 1.2, 1.2)),
        "moved": ndimage.shift(images, (0, 0.5, 0.7), order=1),
        "hazy": 0.4 * images + np.random.default_rng(0).uniform(0, 8, (8, 8)),
    }
    targets = {name: version.reshape(-1, 64) for name, version in versions.items()}
    return (digits.data[:800], digits.target[:800]), targets, digits.target[800:]
