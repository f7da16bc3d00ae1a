"""Looking into a program: profiles, unfinished tasks, races, and the pytest plugin."""
