"""The CPU backend: native workers that run compiled chunk loops."""
