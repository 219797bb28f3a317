"""Wire formats. Each translates to requests and from events, and decides nothing else."""
