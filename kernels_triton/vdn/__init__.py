"""VDN's linear branch, and the five stages that are also public operations.

The branch runs `features.py`, `statistics.py`, `inverse.py`, `scan.py` and `readout.py`, in that order. Each of them
holds a step with its backward.
"""
