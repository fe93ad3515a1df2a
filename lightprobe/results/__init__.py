"""What a run leaves: assembling, storing, reading and showing results."""
