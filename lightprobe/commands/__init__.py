"""What each command does. `cli.py` reads its arguments, and then calls its function here."""
