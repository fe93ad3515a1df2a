"""Texts or ready vectors with one label each."""
