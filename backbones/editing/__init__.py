"""Running a language model on with an edit at one of its layers."""
