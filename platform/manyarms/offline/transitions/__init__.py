"""Readers of logged transitions. Each reader yields chunks (`Piece`), which are checked and joined."""
