"""One file for each cause. Its `check(evidence)` yields findings; `diagnosis.CHECKS` lists the files."""
