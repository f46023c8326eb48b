"""Other tools' files and hooks."""
