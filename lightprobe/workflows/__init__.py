"""Uses of tasks and probes other than a study: checking, exporting, probing ready vectors."""
