"""The best possible: exact for the classic model, and a hindsight bound for fleets."""
