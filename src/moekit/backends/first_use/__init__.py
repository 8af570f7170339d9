"""The first-use check: code that has not been run on this platform is compared with the reference.

`probes` makes the comparisons, and `verdicts` judges them and remembers the outcome.
"""
