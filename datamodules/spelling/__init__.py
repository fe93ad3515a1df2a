"""Tokens and words out of context, labelled by their spelling."""
