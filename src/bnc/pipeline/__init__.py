"""The jobs that the library, the command, the benchmark and the review server share.

Start reading at `adaptation.adapt_model`.
"""
