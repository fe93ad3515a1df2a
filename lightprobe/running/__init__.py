"""From checked configs to stored results: plan, extract, train, score."""
