"""Times optim8 beside its peers: `scripts/bench --peers`."""
