"""Scripts that fit bnc's constants and measure it. docs/results/README.md says how to run them."""
