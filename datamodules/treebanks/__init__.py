"""Sentences with tags and trees."""
