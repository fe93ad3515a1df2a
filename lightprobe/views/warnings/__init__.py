"""Warnings and notes: the built-in `rules`, and `judging`, which applies them to a result.

The rules on a test's score, and `Evidence` itself, are in `store/evidence.py`.
"""
