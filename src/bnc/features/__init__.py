"""Turn images and texts into features: cached, sampled, and optionally distributed with Ray."""

from bnc.features.feature_set import FeatureSet

__all__ = ["FeatureSet"]
