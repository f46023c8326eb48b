"""`job: episodic`: Neural Episodic Control in a Gymnasium environment."""
