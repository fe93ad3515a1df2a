"""Warnings and notes: the built-in `rules`, and how they are applied to a result.

The rules on a test's score, and `Evidence` itself, are in `store/evidence.py`.
"""
