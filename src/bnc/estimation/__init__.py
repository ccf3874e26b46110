"""Accuracy with and without labels, and the choice of rows to label."""
