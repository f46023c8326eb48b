"""What a run leaves on disk: its folder, stored state and report."""
